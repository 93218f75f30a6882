"""The one recipe that makes batches of a mixture's samples. Each part has cut its own already."""

import dataclasses
from collections.abc import Sequence

from gpucache.errors import ModelError, OptionError
from gpucache.loading.samples.protocol import About
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.settings import settings_of
from gpucache.recipes.visions.protocol import Vision
from gpucache.store.settings import Settings, differences


def leading_part(parts: Sequence[About]) -> About:
    """The first with images, or else the first that is not in blocks, or else the first."""
    return max(parts, key=lambda part: (part.has_images, part.recipe.task.block_length is None))


def shared_recipe(parts: Sequence[About]) -> TrainingRecipe:
    lead = leading_part(parts)
    vision, task = lead.recipe.vision, lead.recipe.task
    for part in parts:
        _require_same_model(lead, part)
        _require_same_batches(lead, part)
        if part.has_images and part is not lead:
            vision = vision.serving_too(part.recipe.vision)
    limits = [part.recipe.max_length or 0 for part in parts]
    widest = max(limits) if all(limits) else None
    if widest != lead.recipe.max_length:
        task = dataclasses.replace(task, max_length=widest)  # type: ignore[type-var]
    recipe = dataclasses.replace(lead.recipe, vision=vision, task=task)
    if recipe.max_length != widest:  # a user's recipe keeps its own
        raise OptionError(f"The recipe {recipe.name} needs the same max_length for every part of a mixture.")
    return recipe


def _require_same_model(lead: About, part: About) -> None:
    found = []
    if any(lead.tokenizer.get(key) != part.tokenizer.get(key) for key in ("vocabulary", "encodings")):
        found.append("the tokenizer")
    are_chats = all("train_on" in each.recipe.encoder_settings for each in (lead, part))
    if are_chats and lead.tokenizer.get("template") != part.tokenizer.get("template"):
        found.append("the chat template")
    is_one_path = lead.recipe.vision.knows_lengths == part.recipe.vision.knows_lengths
    if not is_one_path or (part.has_images and lead.recipe.name != part.recipe.name):
        found.append(f"the recipe ({lead.recipe.name} and {part.recipe.name})")
    elif part.has_images:
        found += differences(_fixed_settings(lead.recipe.vision), _fixed_settings(part.recipe.vision), {})
    if found:
        raise ModelError(
            f"{lead.name} and {part.name} were built for different models, differing in {'; '.join(found)}. "
            "Make one anew with `gpucache build CACHE --out OTHER`, and the other's --model and options."
        )


def _fixed_settings(vision: Vision) -> Settings:
    return {name: value for name, value in settings_of(vision).items() if name not in vision.limits}


def _require_same_batches(lead: About, part: About) -> None:
    ours, theirs = lead.recipe.task, part.recipe.task
    if ours.gives != theirs.gives:
        raise OptionError(
            f"{lead.name} gives {ours.gives} and {part.name} gives {theirs.gives}, which cannot share a "
            "batch. Use a loader for each."
        )
    for name in ours.limits:
        if name != "max_length" and getattr(ours, name) != getattr(theirs, name):
            raise OptionError(f"{lead.name} and {part.name} have different {name}. Open them with the same.")
