"""Coordinates are never rewritten, so a model that reads them in resized pixels deserves a word."""

import re

from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.processors import class_names
from gpucache.sources.example import Example

BOXES_NOTE = (
    "rows seem to hold boxes or points, which stay as written. This model reads them in the pixels of the "
    "resized picture, so they must be scaled for the pixel budget that it is trained with"
)
_NUMBER = r"\s*\d+(?:\.\d+)?\s*"
_BOX = re.compile(
    rf"(?:bbox|point)_2d|<\|box_start\|>|<points? x1?=|[\[(](?:{_NUMBER},){{3}}{_NUMBER}[\])]"
    rf"|\({_NUMBER},{_NUMBER}\),\s*\({_NUMBER},{_NUMBER}\)"
)


def reads_resized_pixels(recipe: BuildRecipe) -> bool:
    """Qwen2-VL, Qwen3-VL and most others count in thousandths of each edge, which no resize changes."""
    is_its_type = recipe.training.settings().get("model_type") == "qwen2_5_vl"
    return is_its_type or "Qwen2_5_VLProcessor" in class_names(recipe.encoder.processor)


def answers_with_boxes(example: Example) -> bool:
    answers = (turn.text for turn in example.turns if turn.role == "assistant")
    return bool(example.images) and any(map(_BOX.search, answers))
