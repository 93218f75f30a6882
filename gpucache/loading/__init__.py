"""Training time: `CachedDataset`, `Collator` and `Decoder`, and the `GpuCachedLoader` made of them."""
