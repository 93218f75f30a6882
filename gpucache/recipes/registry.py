"""Chooses the recipe for a model at build time, and finds it again by name at load time."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from gpucache.errors import CacheError, ModelError, OptionError
from gpucache.recipes import byte_tokenizer
from gpucache.recipes.chat import Chat
from gpucache.recipes.encoders.template import TrainOn, tokenizer_of
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.tasks.pretraining import Text
from gpucache.recipes.tasks.seq2seq import Seq2Seq
from gpucache.recipes.tasks.visualglm import VisualGlm
from gpucache.recipes.visions.llamafactory import FactoryChat, FactoryLlava, FactoryQwenVl, FactoryText
from gpucache.recipes.visions.llava import Llava
from gpucache.recipes.visions.qwen_vl import QwenVl
from gpucache.recipes.visions.smolvlm import SmolVlm
from gpucache.recipes.visions.stock import Stock
from gpucache.store.manifest import Manifest

FAMILIES: tuple[type[Chat], ...] = (QwenVl, SmolVlm, Llava)
_PLAIN: dict[str, type[VisualGlm | Seq2Seq | Text]] = {
    "visualglm": VisualGlm,
    "seq2seq": Seq2Seq,
    "text": Text,
}
_BY_NAME: dict[str, type[Recipe]] = {
    cls.name: cls
    for cls in (
        *FAMILIES,
        *_PLAIN.values(),
        Chat,
        Stock,
        FactoryChat,
        FactoryQwenVl,
        FactoryLlava,
        FactoryText,
    )
}


def default_recipe(processor: Any, config: Mapping[str, Any], schema: str) -> str:
    """The model decides where it can do only one thing, and the data where it can do several."""
    if schema == "text" and not hasattr(processor, "image_processor"):
        return "text"
    if isinstance(processor, byte_tokenizer.ByteTokenizer):
        return {"visualglm": "visualglm", "pair": "seq2seq"}.get(schema, "chat")
    if hasattr(processor, "image_processor"):
        return "chat"
    if "chatglm" in type(processor).__name__.lower() or (schema == "visualglm" and not config):
        return "visualglm"
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    return "chat" if getattr(processor, "chat_template", None) or config.get("model_type") else "seq2seq"


def make_recipe(kind: str, processor: Any, train_on: TrainOn = "assistant") -> Recipe:
    if kind in _PLAIN:
        if train_on != "assistant":
            raise OptionError(f"train_on does not apply to the recipe {kind}; it is an option of chat.")
        return _PLAIN[kind].from_tokenizer(tokenizer_of(processor))
    if isinstance(processor, byte_tokenizer.ByteTokenizer):
        return QwenVl(
            processor=processor,
            encoder=functools.partial(byte_tokenizer.encode_plain_chat, train_on),
            train_on=train_on,
            pad_id=byte_tokenizer.PAD,
            image_id=byte_tokenizer.IMAGE,
            vision_start_id=byte_tokenizer.VISION_START,
            vision_end_id=byte_tokenizer.VISION_END,
        )
    lineage = {cls.__name__ for cls in type(processor).__mro__}
    families = [family for family in FAMILIES if lineage & set(family.processors)]
    fallback = Stock if hasattr(processor, "image_processor") else Chat
    return next(filter(None, (cls.from_processor(processor, train_on) for cls in (*families, fallback))))


def restore_recipe(manifest: Manifest, own: Recipe | None = None) -> Recipe:
    """The recipe that a cache was built with. A user's own must be handed in: a manifest never names code."""
    if own is not None:
        if own.name != manifest.recipe or own.settings() != manifest.settings:
            raise ModelError(
                f"The cache was built with the recipe {manifest.recipe} {manifest.settings}, not with "
                f"{own.name} {own.settings()}. Pass the same recipe, or rebuild."
            )
        return own
    if manifest.recipe not in _BY_NAME:
        raise ModelError(
            f"The cache was built with a recipe of its own, {manifest.recipe}. Pass it as recipe=."
        )
    cls, settings = _BY_NAME[manifest.recipe], manifest.settings
    if manifest.model == "bytes" and cls is QwenVl and not manifest.images:
        # Without images there is no family: a text-only model would choke on Qwen's arguments.
        cls, settings = (
            Chat,
            {each.name: settings[each.name] for each in dataclasses.fields(Chat) if each.compare},
        )
    try:
        return cls(**settings)
    except TypeError as error:
        raise CacheError(
            f"The cache's recipe settings are not understood ({error}). Upgrade gpucache."
        ) from None


def is_built_in(name: str) -> bool:
    return name in _BY_NAME
