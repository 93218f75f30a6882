"""Tokenises with LLaMA-Factory's own templates and truncation, from image sizes in place of pixels."""

import copy
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from llamafactory.data.processor import (
    PairwiseDatasetProcessor,
    PretrainDatasetProcessor,
    SupervisedDatasetProcessor,
    UnsupervisedDatasetProcessor,
)
from PIL import Image

from gpucache._numbers import Ints, starts_of
from gpucache.errors import RowError
from gpucache.integrations.llamafactory.examples import Aligned
from gpucache.recipes.chat.prompts import shared_start
from gpucache.recipes.encoders.pairs import joined
from gpucache.recipes.encoders.protocol import Encoder, Encoding
from gpucache.recipes.tokens import IGNORE, Tokens, spans_of
from gpucache.recipes.visions.llamafactory import FactoryVision
from gpucache.recipes.visions.protocol import unexpected_image
from gpucache.sources.example import Example, ImageRef
from gpucache.store.prompts import Prompt
from gpucache.store.settings import Settings

# Its own options say what is supervised, but format 1 has this key for every recipe of conversations.
_CHAT_SETTINGS = {"train_on": "assistant"}


class ConversationEncoder(Encoder):
    """`stage: sft`."""

    def __init__(
        self, template: Any, tokenizer: Any, processor: Any, data_args: Any, vision: FactoryVision | None
    ) -> None:
        template = copy.copy(template)
        template.mm_plugin = _SizedPlugin(template.mm_plugin)
        self.processor = tokenizer
        self._arguments = template, tokenizer, processor, data_args
        self._vision = vision

    def settings(self) -> Settings:
        return _CHAT_SETTINGS

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        image_lengths = self._image_lengths(example)
        ids, labels = self._encoded_by(SupervisedDatasetProcessor, example, image_lengths)
        return self._tokens(ids, labels, image_lengths)

    def _image_lengths(self, example: Example) -> list[int]:
        if self._vision is not None:
            return [self._vision.geometry(*_size(image)).length for image in example.images]
        if example.images:
            raise unexpected_image()
        return []

    def _encoded_by(self, kind: type, example: Example, image_lengths: list[int]) -> Any:
        """`kind` is one of its dataset processors."""
        system, tools, messages = Aligned.from_example(example._replace(turns=example.all_turns))
        prompt_turns = len(messages) - (0 if example.unanswered else len(example.sides()))
        if prompt_turns < 1 or prompt_turns % 2 == 0:
            detail = "its turns must alternate from a prompt to an answer; check its roles"
            raise RowError("malformed row", detail)
        processor = kind(*self._arguments)
        return processor._encode_data_example(  # noqa: SLF001
            messages[:prompt_turns], messages[prompt_turns:], system, tools, image_lengths, [], []
        )

    def _tokens(self, id_list: list[int], label_list: list[int], image_lengths: list[int]) -> Tokens:
        ids, labels = np.array(id_list, np.int64), np.array(label_list, np.int64)
        if ((labels != IGNORE) & (labels != ids)).any():
            detail = "it labels a turn's first token as another; use llamafactory-cli"
            raise RowError("unsupported template", detail)
        if self._vision is None:
            return Tokens(ids, spans_of(labels))
        return _with_slots(ids, labels, self._vision.family.image_id, image_lengths)


class PromptingEncoder(ConversationEncoder):
    """`predict_with_generate`, for which it writes and truncates a conversation in another way."""

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        tokens = self.encode(example, notes)
        prompt, answer = self._prompt_and_answer(example)
        shared = shared_start(list(prompt.ids), list(tokens.ids))
        rest = [int(token) for token in prompt.ids[shared:]]
        return Encoding(tokens, Prompt(shared, rest, prompt.slots, answer))

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        prompt, empty_answer = self._prompt_and_answer(example)
        return Encoding(prompt, Prompt(len(prompt.ids), (), prompt.slots, empty_answer))

    def _prompt_and_answer(self, example: Example) -> tuple[Tokens, list[int]]:
        image_lengths = self._image_lengths(example)
        ids, answer = self._encoded_by(UnsupervisedDatasetProcessor, example, image_lengths)
        return self._tokens(ids, [IGNORE] * len(ids), image_lengths), answer


class PairwiseEncoder(ConversationEncoder):
    """`stage: dpo`."""

    takes_pairs = True

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        image_lengths = self._image_lengths(example)
        chosen_ids, chosen_labels, rejected_ids, rejected_labels = self._encoded_by(
            PairwiseDatasetProcessor, example, image_lengths
        )
        chosen = self._tokens(chosen_ids, chosen_labels, image_lengths)
        return joined(chosen, self._tokens(rejected_ids, rejected_labels, image_lengths))


class DocumentEncoder(Encoder):
    """`stage: pt` without packing, where each document is a sample."""

    def __init__(self, template: Any, tokenizer: Any, processor: Any, data_args: Any) -> None:
        self.processor = tokenizer
        self._documents = PretrainDatasetProcessor(template, tokenizer, processor, data_args)

    def settings(self) -> Settings:
        return _CHAT_SETTINGS

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        if example.images:
            raise unexpected_image()
        examples = {"_prompt": [[{"content": Aligned.from_example(example).document}]]}
        (ids,) = self._documents.preprocess_dataset(examples)["input_ids"]
        labels = np.where(np.array(ids) == self.processor.pad_token_id, IGNORE, ids)
        return Tokens(ids, spans_of(labels))


class JoinedDocumentEncoder(Encoder):
    """`stage: pt` with packing, where documents are cut into blocks."""

    def __init__(self, tokenizer: Any, data_args: Any) -> None:
        self.processor = tokenizer
        self._end = "<|end_of_text|>" if data_args.template == "llama3" else tokenizer.eos_token

    def settings(self) -> Settings:
        return {"eos_id": self.processor.eos_token_id, "end": self._end}

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        ids = self.processor.encode(
            Aligned.from_example(example).document + self._end, add_special_tokens=False
        )
        return Tokens(ids, spans=[(0, len(ids))])


class _SizedPlugin:
    """Stands in for a template's plugin, and takes each image as its number of tokens."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = copy.copy(plugin)
        self._plugin.expand_mm_tokens = False
        self.process_token_ids = self._plugin.process_token_ids

    def process_messages(self, messages: Any, image_lengths: Sequence[int], *rest: Any) -> Any:
        messages = self._plugin.process_messages(messages, image_lengths, *rest)
        if not image_lengths:
            return messages
        token, lengths = self._plugin.image_token, iter(image_lengths)
        for message in messages:
            content, *after_each_image = message["content"].split(token)
            for text in after_each_image:
                content += token * next(lengths, 1) + text
            message["content"] = content
        return messages


def _with_slots(ids: Ints, labels: Ints, image_id: int, image_lengths: list[int]) -> Tokens:
    """Each image's first token becomes its slot, and its others are dropped."""
    is_image = ids == image_id
    image_places = np.flatnonzero(is_image)
    if len(image_places) != sum(image_lengths):
        detail = f"{len(image_places)} of its {sum(image_lengths)} image tokens fit"
        raise RowError("cut inside an image", f"{detail}; raise cutoff_len or lower image_max_pixels")
    kept = ~is_image
    kept[image_places[starts_of(np.array(image_lengths, np.int64))]] = True
    return Tokens(ids[kept], spans_of(labels[kept]), slots=np.flatnonzero(is_image[kept]).tolist())


def _size(image: ImageRef) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image) as picture:
            return picture.height, picture.width
    except (OSError, ValueError):
        return 1, 1  # the image's own check rejects the row, with a better reason
