"""Tokenises with LLaMA-Factory's own templates and truncation, from image sizes in place of pixels."""

import copy
import dataclasses
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from llamafactory.data.processor import PretrainDatasetProcessor, SupervisedDatasetProcessor
from llamafactory.extras.env import VERSION
from PIL import Image

from gpucache.errors import OptionError, RowError
from gpucache.recipes.recipe import IGNORE, Recipe, Tokens, pad_id_of, spans_of
from gpucache.recipes.visions.llamafactory import FactoryChat, FactoryLlava, FactoryQwenVl, FactoryText
from gpucache.sources.example import Example, ImageRef

_FAMILIES: dict[str, type[FactoryQwenVl | FactoryLlava]] = {
    "Qwen2VLPlugin": FactoryQwenVl,
    "Qwen3VLPlugin": FactoryQwenVl,
    "LlavaPlugin": FactoryLlava,
}
_TOKEN_OPTIONS = (
    "template", "cutoff_len", "max_samples", "train_on_prompt", "mask_history", "tool_format",
    "default_system", "enable_thinking", "preserve_thinking",
)  # fmt: skip


def encoder_settings(stage: str, template: Any, data_args: Any) -> dict[str, Any]:
    """All that decides the tokens, besides the tokenizer and the recipe's own settings."""
    slots = {name: repr(value.slots) for name, value in vars(template).items() if hasattr(value, "slots")}
    options = {name: getattr(data_args, name, None) for name in _TOKEN_OPTIONS}
    return {"llamafactory": VERSION, "stage": stage, **options, "slots": slots}


def make_recipe(
    stage: str, template: Any, tokenizer: Any, processor: Any, data_args: Any, *, has_images: bool
) -> Recipe:
    common = {"processor": tokenizer, "pad_id": pad_id_of(tokenizer)}
    if stage == "pt" and data_args.packing:
        return FactoryText(
            **common,
            eos_id=tokenizer.eos_token_id,
            end="<|end_of_text|>" if data_args.template == "llama3" else tokenizer.eos_token,
            first_id=tokenizer.bos_token_id if getattr(tokenizer, "add_bos_token", False) else None,
            unlabelled_id=tokenizer.pad_token_id,
        )
    if stage == "pt":
        documents = PretrainDatasetProcessor(template, tokenizer, processor, data_args)
        return FactoryChat(**common, encoder=functools.partial(_encode_document, documents))
    recipe: FactoryChat | FactoryQwenVl | FactoryLlava = FactoryChat(**common)
    if has_images:
        family = _FAMILIES.get(type(template.mm_plugin).__name__)
        settings = family.image_settings(processor) if family and processor else None
        if family is None or not settings or settings["filter"] != "bicubic":
            raise OptionError(
                f"template: {data_args.template} cannot be honoured with images; "
                "qwen2_vl, qwen3_vl and llava can."
            )
        if data_args.train_on_prompt:
            raise OptionError(
                "train_on_prompt cannot be honoured with images: it would train on image tokens."
            )
        recipe = family(
            **common, **settings, pixel_range=(processor.image_min_pixels, processor.image_max_pixels)
        )
    template = copy.copy(template)
    template.mm_plugin = _SizedPlugin(template.mm_plugin)
    conversations = SupervisedDatasetProcessor(template, tokenizer, processor, data_args)
    return dataclasses.replace(recipe, encoder=functools.partial(_encode_conversation, conversations, recipe))


class _SizedPlugin:
    """Stands in for a template's plugin, and takes each image as its number of tokens."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = copy.copy(plugin)
        self._plugin.expand_mm_tokens = False
        self.process_token_ids = self._plugin.process_token_ids

    def process_messages(self, messages: Any, counts: Sequence[int], *rest: Any) -> Any:
        messages, token, remaining = (
            self._plugin.process_messages(messages, counts, *rest),
            self._plugin.image_token,
            iter(counts),
        )
        for message in messages if counts else ():
            first, *others = message["content"].split(token)
            message["content"] = first + "".join(token * next(remaining, 1) + text for text in others)
        return messages


def _encode_conversation(conversations: Any, recipe: Recipe, example: Example) -> Tokens:
    system, tools, *turns = example.turns
    if not turns or len(turns) % 2:
        raise RowError(
            "malformed row", "its turns must alternate from a prompt to an answer; check its roles"
        )
    messages = [{"role": turn.role, "content": turn.text} for turn in turns]
    counts = [len(recipe.geometry(*_size(image)).ids) for image in example.images]
    encoded = conversations._encode_data_example(
        messages[:-1], messages[-1:], system.text, tools.text, counts, [], []
    )
    ids, labels = map(np.array, encoded)
    if ((labels != IGNORE) & (labels != ids)).any():
        raise RowError(
            "unsupported template", "it labels a turn's first token as another; use llamafactory-cli"
        )
    image_tokens = np.flatnonzero(ids == getattr(recipe, "image_id", -1))
    if len(image_tokens) != sum(counts):
        detail = f"{len(image_tokens)} of its {sum(counts)} image tokens fit"
        raise RowError("cut inside an image", f"{detail}; raise cutoff_len or lower image_max_pixels")
    kept = np.ones(len(ids), bool)
    kept[image_tokens] = False
    kept[image_tokens[np.cumsum([0, *counts])[:-1]]] = True  # each image's first token becomes its slot
    slots = np.flatnonzero(np.isin(np.flatnonzero(kept), image_tokens))
    return Tokens(ids[kept], spans_of(labels[kept]), slots.tolist())


def _encode_document(documents: Any, example: Example) -> Tokens:
    (ids,) = documents.preprocess_dataset({"_prompt": [[{"content": example.turns[2].text}]]})["input_ids"]
    return Tokens(ids, spans_of(np.where(np.array(ids) == documents.tokenizer.pad_token_id, IGNORE, ids)))


def _size(image: ImageRef) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as picture:
            return picture.height, picture.width
    except (OSError, ValueError):
        return 1, 1  # the image's own check rejects the row, with a better reason
