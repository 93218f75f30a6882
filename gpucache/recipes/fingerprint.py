"""Tells whether a tokenizer or a processor is the one that a cache was built for."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpucache.errors import ModelError
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.compose import make_recipe
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.drift import drift
from gpucache.recipes.processors import (
    config_beside,
    has_images,
    load_processor,
    size_entry,
    tokenizer_of,
    with_overrides,
)
from gpucache.recipes.registry import describe_name, is_built_in, restore_recipe
from gpucache.store.manifest import Manifest
from gpucache.store.settings import differences, digest

_PROBES = ("The quick brown fox, 12345 times!", "  Déjà vu\n\n\tNAÏVE café ", "这张图片里有什么？答：猫 🐈")


def fingerprint(processor: Any, size: int | None = None) -> dict[str, Any]:
    """With `size`, only that many IDs count, so that tokens added since the build change nothing."""
    tokenizer = tokenizer_of(processor)
    if tokenizer is None:
        return {"size": 0}
    vocabulary: Mapping[str, int] = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
    if size is None:
        size = max(vocabulary.values(), default=-1) + 1
    tokens = sorted((token_id, str(token)) for token, token_id in vocabulary.items() if token_id < size)
    encodings = [list(map(int, tokenizer.encode(probe, add_special_tokens=False))) for probe in _PROBES]
    return {
        "size": size,
        "vocabulary": digest(tokens),
        "encodings": digest(encodings),
        "template": digest(getattr(processor, "chat_template", None)),
    }


def tokenizer_differences(built: Mapping[str, Any], processor: Any, *, templated: bool) -> list[str]:
    now = fingerprint(processor, built["size"])
    names = {"vocabulary": "the tokenizer's vocabulary", "encodings": "the tokenizer's way of splitting text"}
    if templated:
        names["template"] = "the chat template"
    return [name for key, name in names.items() if now.get(key) != built.get(key)]


def for_processor(manifest: Manifest, recipe: TrainingRecipe, processor: Any, folder: Path) -> TrainingRecipe:
    """The recipe for training with this processor. One whose batches would not be the cache's is refused."""
    processor = load_processor(processor)
    kind, family = describe_name(manifest.recipe)
    # A vision model's tokenizer has no image settings, and may have another template than its processor.
    is_whole_model = has_images(processor) or family is None
    comparable = is_built_in(manifest.recipe) and kind == "chat" and is_whole_model
    if comparable:
        processor = with_overrides(processor, manifest.policies["processor_options"])
        processor = ChatOptions.from_settings(manifest.settings).applied_to(processor)
    found = tokenizer_differences(manifest.tokenizer, processor, templated=comparable)
    found = found or drift(folder, manifest, processor, templated=comparable)
    if comparable and not found:
        found = _setting_differences(manifest, recipe, processor)
    if found:
        remedy = "Rebuild the cache for this model with --overwrite"
        if len(found) == 1 and found[0].startswith("max_pixels "):
            budget = size_entry(processor.image_processor.size, "longest_edge")
            remedy = f"Pass max_pixels={budget} too, or rebuild the cache with --overwrite"
        raise ModelError(
            f"{folder} was built for {manifest.model}, and the given {type(processor).__name__} differs in "
            f"{'; '.join(found)}. {remedy}."
        )
    if recipe.task.doubt_about_packing():
        recipe = recipe.for_model(config_beside(processor))
    if has_images(processor):
        return dataclasses.replace(recipe, vision=recipe.vision.with_processor(processor))
    return recipe


def _setting_differences(manifest: Manifest, recipe: TrainingRecipe, processor: Any) -> list[str]:
    options = ChatOptions.from_settings(manifest.settings)
    theirs = make_recipe("chat", processor, options, as_built=manifest.recipe).training
    # What counts is what this reader knows of the cache. A limit that the loader changed overrules the
    # processor's.
    built = restore_recipe(manifest)  # whose task is not one that the loader has chosen
    ours = built.limited(recipe.limits).settings()
    overruled = {name for name in recipe.limits if ours.get(name) != manifest.settings.get(name)}
    given = {name: ours[name] if name in overruled else value for name, value in theirs.settings().items()}
    # A stop that the cache lacks is no fault of the processor's. A rerun of the build finds it.
    given["added_stop"] = ours.get("added_stop")
    given["pairs"] = ours.get("pairs")  # which follows from the rows
    return differences(ours, given, built.defaults())
