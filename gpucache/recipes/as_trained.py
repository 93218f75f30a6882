"""The processor that serves a model as it was trained, to be saved with its checkpoints."""

import copy
from collections.abc import Mapping
from typing import Any

from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.processors import has_images, with_overrides
from gpucache.recipes.registry import describe_name


def as_trained(processor: Any, recipe: TrainingRecipe, processor_options: Mapping[str, Any]) -> Any:
    """A copy, if anything differs: the build's options and template, and the loader's pixel budget."""
    kind, family = describe_name(recipe.name)
    if kind != "chat":
        return processor
    if has_images(processor):
        budget = {name: value for name, value in recipe.limits.items() if name in recipe.vision.limits}
        processor = with_overrides(processor, {**processor_options, **budget})
    elif family is None:
        processor = with_overrides(processor, processor_options)
    options = ChatOptions.from_settings(recipe.encoder_settings)
    processor = options.applied_to(processor)
    if options.template_options and isinstance(processor.chat_template, str):
        processor = copy.copy(processor)
        processor.chat_template = options.as_defaults() + processor.chat_template
    return processor
