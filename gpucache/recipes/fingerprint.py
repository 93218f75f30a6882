"""Tells whether a tokenizer or a processor is the one that a cache was built for."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import ModelError
from gpucache.recipes.encoders.template import tokenizer_of
from gpucache.recipes.processors import load_processor, with_overrides
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.registry import make_recipe
from gpucache.store.manifest import Manifest
from gpucache.store.settings import differences as setting_differences
from gpucache.store.settings import digest

_PROBES = ("The quick brown fox, 12345 times!", "  Déjà vu\n\n\tNAÏVE café ", "这张图片里有什么？答：猫 🐈")


def fingerprint(processor: Any, size: int | None = None) -> dict[str, Any]:
    """With `size`, only that many IDs count, so that tokens added since the build change nothing."""
    tokenizer = tokenizer_of(processor)
    if tokenizer is None:
        return {"size": 0}
    vocabulary: Mapping[str, int] = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
    size = max(vocabulary.values(), default=-1) + 1 if size is None else size
    return {
        "size": size,
        "vocabulary": digest(
            sorted((number, str(token)) for token, number in vocabulary.items() if number < size)
        ),
        "encodings": digest(
            [list(map(int, tokenizer.encode(probe, add_special_tokens=False))) for probe in _PROBES]
        ),
        "template": digest(getattr(processor, "chat_template", None)),
    }


def tokenizer_differences(built: Mapping[str, Any], processor: Any, *, templated: bool) -> list[str]:
    now = fingerprint(processor, built["size"])
    names = {"vocabulary": "the tokenizer's vocabulary", "encodings": "the tokenizer's way of splitting text"}
    if templated:
        names["template"] = "the chat template"
    return [name for key, name in names.items() if now.get(key) != built.get(key)]


def require_same_model(manifest: Manifest, recipe: Recipe, processor: Any, where: str) -> Any:
    """Refuse a processor whose batches would not be the cache's. Returns it with the build's overrides."""
    processor = load_processor(processor)
    whole = hasattr(processor, "image_processor")
    chat = manifest.recipe.partition("/")[0] == "chat"
    # A vision model's tokenizer has no image settings, and may have another template than its processor.
    comparable = chat and (whole or manifest.recipe == "chat")
    if comparable:
        processor = with_overrides(processor, manifest.policies["processor_options"])
    differences = tokenizer_differences(manifest.tokenizer, processor, templated=comparable)
    if comparable and not differences:
        theirs = make_recipe("chat", processor, manifest.settings["train_on"])
        # A limit that the loader was given explicitly overrules the processor's.
        chosen = {
            name: value for name, value in manifest.settings.items() if recipe.settings().get(name) != value
        }
        differences = setting_differences(manifest.settings, {**theirs.settings(), **chosen}, {})
    if differences:
        raise ModelError(
            f"{where} was built for {manifest.model}, and the given {type(processor).__name__} differs in "
            f"{'; '.join(differences)}. Rebuild the cache for this model with --overwrite."
        )
    return processor
