"""LLaMA-Factory, run by `gpucache llamafactory train`. Nothing here is for importing."""
