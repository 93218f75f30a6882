"""Supervised fine-tuning of a decoder-only model: one sequence, cut at `max_length`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut, Stretch, Stretches
from gpucache.recipes.tasks.packable import UNKNOWN_MODEL, deciding_type, image_window, require_packable
from gpucache.recipes.tasks.packing import Packer
from gpucache.recipes.tasks.padding import decoder_only_batch, padded_length
from gpucache.recipes.tasks.prompts import Prompts
from gpucache.recipes.tasks.protocol import Packing, Task
from gpucache.recipes.tokens import Sequences
from gpucache.recipes.visions.protocol import Vision

_NO_LIMIT = np.iinfo(np.int64).max


@dataclass(frozen=True, kw_only=True)
class Supervised(Task):
    limits = ("max_length",)

    pad_id: int = 0
    max_length: int | None = None
    model_type: str | None = None  # None if it is not known
    image_window: int | None = None  # the sliding window of a model whose image tokens see ahead

    def for_model(self, config: Mapping[str, Any]) -> "Supervised":
        if not config.get("model_type"):
            return self
        return dataclasses.replace(self, model_type=deciding_type(config), image_window=image_window(config))

    def for_generation(self, *, with_answers: bool) -> Task:
        return Prompts(pad_id=self.pad_id, max_length=self.max_length, with_answers=with_answers)

    def keeps_all(self, safe_length: int | None) -> bool:
        if self.max_length is None:
            return True
        return safe_length is not None and self.max_length >= safe_length

    def cut(self, samples: Expansion) -> Cut:
        return cut_at(samples, self.max_length or _NO_LIMIT)

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        return decoder_only_batch(sequences, padded_length(length, self.max_length), self.pad_id)

    def packing(self, vision: Vision) -> Packing:
        require_packable(self.model_type, vision)
        return Packer(
            vision=vision,
            pad_id=self.pad_id,
            max_length=self.max_length,
            model_type=self.model_type,
            image_window=self.image_window,
        )

    def doubt_about_packing(self) -> str | None:
        return UNKNOWN_MODEL if self.model_type is None else None


def cut_at(samples: Expansion, limit: int) -> Stretches:
    """A sample is left out if the limit falls inside an image, or before its first supervised token."""
    # The first token is never predicted, because nothing comes before it.
    predicted = np.minimum(samples.span_end, limit) - np.maximum(samples.span_start, 1)
    supervised = samples.sum_over_spans(np.maximum(predicted, 0))
    image_start = samples.slot_start - samples.vision.tokens_before_slot
    split_images = samples.sum_over_slots((image_start < limit) & (limit < samples.slot_end))
    return Stretches(
        samples=samples,
        inputs=[Stretch(np.zeros_like(samples.length), np.minimum(samples.length, limit))],
        supervised=supervised,
        kept=(supervised > 0) & (split_images == 0),
    )
