"""Composes the built-in recipe for a model, at build time."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from gpucache.errors import OptionError
from gpucache.recipes import byte_tokenizer
from gpucache.recipes.byte_tokenizer import ByteTokenizer
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.composed import BuildRecipe, TrainingRecipe, needs_lengths
from gpucache.recipes.encoders.bytes import BytesEncoder
from gpucache.recipes.encoders.pairs import PairEncoder
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.seq2seq import Seq2SeqEncoder
from gpucache.recipes.encoders.stock import StockEncoder
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.encoders.text import TextEncoder
from gpucache.recipes.encoders.turns import ONLY_THE_CHOSEN
from gpucache.recipes.encoders.visualglm import VisualGlmEncoder
from gpucache.recipes.learning.learn import learned_parts
from gpucache.recipes.learning.trial import difference_in_trial
from gpucache.recipes.processors import class_names, has_images, pad_id_of, tokenizer_of
from gpucache.recipes.registry import FAMILIES, LEARNED, SLOW
from gpucache.recipes.settings import from_settings, settings_of
from gpucache.recipes.tasks.preference import Preference
from gpucache.recipes.tasks.pretraining import Pretraining
from gpucache.recipes.tasks.protocol import Task
from gpucache.recipes.tasks.seq2seq import Seq2Seq
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tasks.visualglm import VisualGlmTask
from gpucache.recipes.unsuitable import require_causal
from gpucache.recipes.visions.none import NoVision
from gpucache.recipes.visions.protocol import Vision
from gpucache.recipes.visions.qwen_vl import QwenVl
from gpucache.recipes.visions.stock import StockVision
from gpucache.recipes.visions.visualglm import VisualGlmVision

logger = logging.getLogger("gpucache")


def default_recipe(processor: Any, config: Mapping[str, Any], schema: str) -> str:
    """The model decides where it can do only one thing, and the data where it can do several."""
    if has_images(processor) or schema == "preference":
        return "chat"
    if schema == "text":
        return "text"
    if isinstance(processor, ByteTokenizer):
        return {"visualglm": "visualglm", "pair": "seq2seq"}.get(schema, "chat")
    if "chatglm" in type(processor).__name__.lower() or (schema == "visualglm" and not config):
        return "visualglm"
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    if getattr(processor, "chat_template", None) or config.get("model_type"):
        return "chat"
    return "seq2seq"


def make_recipe(
    choice: str,
    processor: Any,
    options: ChatOptions | None = None,
    config: Mapping[str, Any] | None = None,
    *,
    as_built: str | None = None,
) -> BuildRecipe:
    """`choice` is one of RECIPE_CHOICES. A cache keeps the path that it was built on, named by `as_built`."""
    options = options or ChatOptions()
    if choice == "chat":
        return _chat(processor, options, config or {}, as_built)
    if given := options.given():
        raise OptionError(f"{given[0]} does not apply to the recipe {choice}; it is an option of chat.")
    return _FROM_TOKENIZER[choice](tokenizer_of(processor))


def compose(name: str, encoder: Encoder, vision: Vision, task: Task) -> BuildRecipe:
    return BuildRecipe(
        encoder, TrainingRecipe(name=name, vision=vision, task=task, encoder_settings=encoder.settings())
    )


def for_pairs(recipe: BuildRecipe) -> BuildRecipe:
    """From the recipe `chat`."""
    training = recipe.training
    training.require_lengths("A cache of preference pairs", remedy=ONLY_THE_CHOSEN)
    if training.encoder_settings["train_on"] == "all":
        raise OptionError("train_on='all' does not apply to preference pairs, of which only answers count.")
    task = from_settings(Preference, {**settings_of(training.task), "pairs": True})
    return BuildRecipe(PairEncoder(recipe.encoder), dataclasses.replace(training, task=task), recipe)


def _chat(
    processor: Any, options: ChatOptions, config: Mapping[str, Any], as_built: str | None
) -> BuildRecipe:
    task = Supervised(pad_id=pad_id_of(tokenizer_of(processor))).for_model(config)
    if isinstance(processor, ByteTokenizer):
        if given := list(options.template_settings()):
            raise OptionError(f"{given[0]} does not apply to the model bytes, which has no chat template.")
        vision = QwenVl(
            image_id=byte_tokenizer.IMAGE,
            vision_start_id=byte_tokenizer.VISION_START,
            vision_end_id=byte_tokenizer.VISION_END,
        )
        return compose(f"chat/{vision.name}", BytesEncoder(processor, options.train_on), vision, task)
    if not has_images(processor):
        return compose("chat", TemplateEncoder(processor, options), NoVision(), task)

    require_causal(class_names(processor), config)
    recipe = None
    if as_built not in (LEARNED, SLOW):
        recipe = _of_a_family(processor, options, task)
    if recipe is None and as_built != SLOW:
        recipe = _learned(processor, options, task)
    return recipe or _slow(processor, options, task)


def _of_a_family(processor: Any, options: ChatOptions, task: Supervised) -> BuildRecipe | None:
    for family_class in FAMILIES:
        if class_names(processor).isdisjoint(family_class.processors):
            continue
        if family := family_class.from_processor(processor):
            reserved = family_class.reserved_tokens(processor)
            encoder = TemplateEncoder(
                processor, options, image_id=family.image_id, reserved=reserved, margins=family.margins
            )
            return compose(f"chat/{family.name}", encoder, family, task)
    return None


def _learned(processor: Any, options: ChatOptions, task: Supervised) -> BuildRecipe | None:
    try:
        encoder, vision = learned_parts(processor, options)
        key = difference_in_trial(encoder, vision, task)
        if key is None:
            return compose(LEARNED, encoder, vision, task)
        reason = f"its {key} depends on more than each picture's size"
    except Exception as error:  # a processor is anyone's code
        reason = repr(error)
    logger.info("%s takes the slow path: %s", type(processor).__name__, reason)
    return None


def _slow(processor: Any, options: ChatOptions, task: Supervised) -> BuildRecipe:
    if options.train_on == "all":
        raise needs_lengths("train_on='all'")
    stock_encoder = StockEncoder(processor, options)
    stock_vision = StockVision(
        processor=processor,
        is_building=True,
        processor_class=type(processor).__name__,
        add_special_tokens=stock_encoder.adds_special_tokens,
        dummy_prompt=stock_encoder.dummy_prompt,
    )
    return compose(SLOW, stock_encoder, stock_vision, task)


def _visualglm(tokenizer: Any) -> BuildRecipe:
    encoder = VisualGlmEncoder(tokenizer)
    task = VisualGlmTask(pad_id=tokenizer.pad_token_id, pre_image=encoder.tokens_before_image)
    return compose("visualglm", encoder, VisualGlmVision(pad_id=tokenizer.pad_token_id), task)


def _seq2seq(tokenizer: Any) -> BuildRecipe:
    encoder = Seq2SeqEncoder(tokenizer)
    task = Seq2Seq(
        pad_id=pad_id_of(tokenizer),
        closing_tokens=encoder.count_closing_tokens(),
        added_stop=encoder.added_stop,
    )
    return compose("seq2seq", encoder, NoVision(), task)


def _text(tokenizer: Any) -> BuildRecipe:
    return compose("text", TextEncoder(tokenizer), NoVision(), Pretraining(pad_id=pad_id_of(tokenizer)))


_FROM_TOKENIZER = {"visualglm": _visualglm, "seq2seq": _seq2seq, "text": _text}
RECIPE_CHOICES = ("chat", *_FROM_TOKENIZER)  # what `recipe=` takes
