"""Composes the recipe that gives LLaMA-Factory's batches."""

from collections.abc import Mapping
from typing import Any

from llamafactory.extras.env import VERSION

from gpucache.errors import OptionError
from gpucache.integrations.llamafactory.encoder import (
    ConversationEncoder,
    DocumentEncoder,
    JoinedDocumentEncoder,
    PairwiseEncoder,
    PromptingEncoder,
)
from gpucache.recipes.compose import compose
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.processors import pad_id_of
from gpucache.recipes.tasks.llamafactory import FactoryPretraining
from gpucache.recipes.tasks.preference import Preference
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.visions.family import Family
from gpucache.recipes.visions.llamafactory import FactoryVision
from gpucache.recipes.visions.llava import Llava
from gpucache.recipes.visions.none import NoVision
from gpucache.recipes.visions.qwen_vl import QwenVl

PAIRS_STAGE = "rm"  # as `stage: dpo` asks for its data
_FAMILY_OF_PLUGIN: dict[str, type[Family]] = {
    "Qwen2VLPlugin": QwenVl,
    "Qwen3VLPlugin": QwenVl,
    "LlavaPlugin": Llava,
}
_TOKEN_OPTIONS = (
    "template", "cutoff_len", "max_samples", "train_on_prompt", "mask_history", "tool_format",
    "default_system", "enable_thinking", "preserve_thinking",
)  # fmt: skip


def recipe_options(stage: str, template: Any, data_args: Any, *, with_prompts: bool) -> dict[str, Any]:
    """All that decides the tokens, besides the tokenizer and the recipe's own settings."""
    slots = {name: repr(value.slots) for name, value in vars(template).items() if hasattr(value, "slots")}
    options = {name: getattr(data_args, name, None) for name in _TOKEN_OPTIONS}
    if with_prompts:
        options["predict_with_generate"] = True
    return {"llamafactory": VERSION, "stage": stage, **options, "slots": slots}


def make_recipe(
    stage: str,
    template: Any,
    tokenizer: Any,
    processor: Any,
    data_args: Any,
    *,
    has_images: bool,
    with_prompts: bool,
    config: Mapping[str, Any],
) -> BuildRecipe:
    if stage == "pt" and data_args.packing:
        pretraining = FactoryPretraining(
            pad_id=pad_id_of(tokenizer),
            first_id=tokenizer.bos_token_id if getattr(tokenizer, "add_bos_token", False) else None,
            unlabelled_id=tokenizer.pad_token_id,
        )
        return compose(
            "llamafactory/text", JoinedDocumentEncoder(tokenizer, data_args), NoVision(), pretraining
        )
    task = Supervised(pad_id=pad_id_of(tokenizer)).for_model(config)
    if stage == "pt":
        return compose(
            "llamafactory/chat", DocumentEncoder(template, tokenizer, processor, data_args), NoVision(), task
        )
    vision = _vision(template, processor, data_args) if has_images else None
    kind = PromptingEncoder if with_prompts else ConversationEncoder
    if stage == PAIRS_STAGE:
        kind, task = PairwiseEncoder, Preference(pad_id=pad_id_of(tokenizer), pairs=True)
    encoder = kind(template, tokenizer, processor, data_args, vision)
    if vision is None:
        return compose("llamafactory/chat", encoder, NoVision(), task)
    return compose(f"llamafactory/{vision.family.name}", encoder, vision, task)


def _vision(template: Any, processor: Any, data_args: Any) -> FactoryVision:
    kind = _FAMILY_OF_PLUGIN.get(type(template.mm_plugin).__name__)
    family = kind.from_processor(processor) if kind and processor else None
    # Its own resizes are bicubic, and a picture has one filter for all of them.
    if family is None or family.filter != "bicubic":
        raise OptionError(
            f"template: {data_args.template} cannot be honoured with images; "
            "those of Qwen-VL and of LLaVA-1.5, such as qwen2_vl, qwen3_vl and llava, can."
        )
    if data_args.train_on_prompt:
        raise OptionError("train_on_prompt cannot be honoured with images: it would train on image tokens.")
    return FactoryVision(family=family, pixel_range=(processor.image_min_pixels, processor.image_max_pixels))
