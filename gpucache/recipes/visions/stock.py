"""The slow path, for processors whose tokens cannot be learned: the stock processor runs on every batch."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from gpucache._numbers import Ints
from gpucache.errors import ModelError, RowError
from gpucache.recipes.geometry import Geometry, unchanged
from gpucache.recipes.tokens import IGNORE, Segment, Sequences, spans_of
from gpucache.recipes.unsuitable import require_causal
from gpucache.recipes.visions.protocol import BatchProcessor, Vision

_CONTEXT_TOKENS = 3
_USUAL_EDGE, _USUAL_ASPECT_RATIO = 32, 10


@dataclass(frozen=True, kw_only=True)
class StockVision(Vision):
    knows_lengths = False
    needs_processor = True

    processor_class: str
    add_special_tokens: bool
    dummy_prompt: str
    processor: Any = field(default=None, compare=False, repr=False)  # None until training hands it in
    is_building: bool = field(default=False, compare=False)
    is_prompting: bool = field(default=False, compare=False)

    def geometry(self, height: int, width: int) -> Geometry:
        # Processors have limits of their own, which must be met at build time and not in training.
        is_unusual = min(height, width) < max(_USUAL_EDGE, max(height, width) / _USUAL_ASPECT_RATIO)
        if is_unusual and self.is_building:
            try:
                self.processor.image_processor([[Image.new("RGB", (width, height))]])
            except Exception as error:
                raise RowError("refused by the processor", f"{width} x {height}: {error}") from None
        return unchanged(height, width)

    def for_generation(self) -> "StockVision":
        return dataclasses.replace(self, is_prompting=True)

    def with_processor(self, processor: Any) -> "StockVision":
        return dataclasses.replace(self, processor=processor)

    def batch_processor(self, where: str) -> BatchProcessor:
        require_causal({self.processor_class}, config={})  # an earlier release built such caches
        if self.processor is None:
            raise ModelError(
                f"{where} is for {self.processor_class}, which runs at load time. "
                "Pass the model's processor as processor=."
            )
        return self._process_prompts if self.is_prompting else self._process

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        """The processor makes every key, but for a prompt's reference."""
        return {"labels": batch["labels"]} if self.is_prompting and "labels" in batch else {}

    def _process_prompts(
        self, sequences: Sequences, prompts: Sequence[str | None], pictures: Sequence[Sequence[Image.Image]]
    ) -> dict[str, Any]:
        """Without a dummy, which the processor cannot hide from the prompt."""
        own = [
            of_row if len(sequence) == 1 else [] for sequence, of_row in zip(sequences, pictures, strict=True)
        ]
        return dict(self._call(prompts, own, padding_side="left"))

    def _process(
        self, sequences: Sequences, prompts: Sequence[str | None], pictures: Sequence[Sequence[Image.Image]]
    ) -> dict[str, Any]:
        texts = []
        for sequence, prompt in zip(sequences, prompts, strict=True):
            has_dummy = len(sequence) > 1  # nothing is packed here
            texts.append(f"{prompt}{self.dummy_prompt}" if has_dummy else prompt)
        batch = self._call(texts, pictures, padding_side="right")
        all_ids = batch["input_ids"]
        labels = [_labels(ids, sequence[0]) for ids, sequence in zip(all_ids.numpy(), sequences, strict=True)]
        return {**batch, "labels": all_ids.new_tensor(np.stack(labels))}

    def _call(
        self, texts: Sequence[str | None], pictures: Sequence[Sequence[Image.Image]], *, padding_side: str
    ) -> Any:
        return self.processor(
            text=list(texts),
            images=[list(of_sequence) for of_sequence in pictures] if any(pictures) else None,
            padding=True,
            padding_side=padding_side,
            add_special_tokens=self.add_special_tokens,
            return_tensors="pt",
        )


def _labels(ids: Ints, stored: Segment) -> Ints:
    """Find each stored answer in `ids`, from the last back, by its tokens and the few before them."""
    labels = np.full(len(ids), IGNORE)
    searched = ids
    for start, end in reversed(spans_of(stored.labels)):
        found_end = _end_of_last(stored.ids[max(0, start - _CONTEXT_TOKENS) : end], searched)
        found_start = found_end - (end - start)
        labels[found_start:found_end] = ids[found_start:found_end]
        searched = ids[:found_start]
    return labels


def _end_of_last(wanted: Ints, ids: Ints) -> int:
    for end in np.flatnonzero(ids == wanted[-1])[::-1] + 1:
        if np.array_equal(ids[max(0, end - len(wanted)) : end], wanted):
            return int(end)
    raise ModelError(
        "The processor rewrites the answer's tokens, so they cannot be labelled. Write a recipe."
    )
