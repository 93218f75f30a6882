"""Composes the built-in recipe for a model, at build time."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import OptionError
from gpucache.recipes import byte_tokenizer
from gpucache.recipes.byte_tokenizer import ByteTokenizer
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.composed import BuildRecipe, TrainingRecipe, needs_lengths
from gpucache.recipes.encoders.bytes import BytesEncoder
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.seq2seq import Seq2SeqEncoder
from gpucache.recipes.encoders.stock import StockEncoder
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.encoders.text import TextEncoder
from gpucache.recipes.encoders.visualglm import VisualGlmEncoder
from gpucache.recipes.processors import has_images, pad_id_of, tokenizer_of
from gpucache.recipes.registry import FAMILIES
from gpucache.recipes.tasks.pretraining import Pretraining
from gpucache.recipes.tasks.protocol import Task
from gpucache.recipes.tasks.seq2seq import Seq2Seq
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tasks.visualglm import VisualGlmTask
from gpucache.recipes.visions.none import NoVision
from gpucache.recipes.visions.protocol import Vision
from gpucache.recipes.visions.qwen_vl import QwenVl
from gpucache.recipes.visions.stock import StockVision
from gpucache.recipes.visions.visualglm import VisualGlmVision


def default_recipe(processor: Any, config: Mapping[str, Any], schema: str) -> str:
    """The model decides where it can do only one thing, and the data where it can do several."""
    if has_images(processor):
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
    choice: str, processor: Any, options: ChatOptions | None = None, model_type: str | None = None
) -> BuildRecipe:
    """`choice` is one of RECIPE_CHOICES."""
    options = options or ChatOptions()
    if choice == "chat":
        return _chat(processor, options, model_type)
    if given := options.given():
        raise OptionError(f"{given[0]} does not apply to the recipe {choice}; it is an option of chat.")
    return _FROM_TOKENIZER[choice](tokenizer_of(processor))


def compose(name: str, encoder: Encoder, vision: Vision, task: Task) -> BuildRecipe:
    return BuildRecipe(
        encoder, TrainingRecipe(name=name, vision=vision, task=task, encoder_settings=encoder.settings())
    )


def _chat(processor: Any, options: ChatOptions, model_type: str | None) -> BuildRecipe:
    task = Supervised(pad_id=pad_id_of(tokenizer_of(processor)), model_type=model_type)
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

    class_names = {cls.__name__ for cls in type(processor).__mro__}
    for family_class in FAMILIES:
        if class_names.isdisjoint(family_class.processors):
            continue
        if family := family_class.from_processor(processor):
            reserved = family_class.reserved_tokens(processor)
            encoder = TemplateEncoder(processor, options, image_id=family.image_id, reserved=reserved)
            return compose(f"chat/{family.name}", encoder, family, task)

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
    return compose("chat/stock", stock_encoder, stock_vision, task)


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
