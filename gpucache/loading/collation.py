"""Samples to a batch whose images are still encoded. CPU only, so it can run in a DataLoader's workers."""

import functools
import io
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpucache._iterators import in_lists
from gpucache._numbers import Bytes
from gpucache.decode.jobs import NO_SAMPLE, EncodedImage
from gpucache.loading.samples.protocol import About, Sample
from gpucache.plan.steps import Step, length_with_dummies
from gpucache.recipes.tokens import IGNORE, Segment

ENCODED = "encoded"


@dataclass(kw_only=True)
class Encoded:
    """What decoding needs. It is opaque, so that trainers that move every tensor leave it alone."""

    sample_ids: list[int]
    num_tokens: int
    loss_weight: float
    images: list[list[EncodedImage]]  # for each sequence
    copies: int  # the batch has the sequences so many times over, each time with other answers
    segments: list[list[Segment]]  # for each row of the batch
    prompts: list[str | None]


class Collation:
    def __init__(self, about: About, *, several_ranks: bool, packed: bool = False) -> None:
        self._recipe = about.recipe
        self._packing = about.recipe.packing() if packed else None
        if packed and (doubt := about.recipe.task.doubt_about_packing()):
            warnings.warn(doubt, stacklevel=4)
        about.recipe.vision.batch_processor(about.name)  # if one is needed and missing, say so now
        # DDP, FSDP and ZeRO-3 hang or raise when one rank skips the vision tower.
        self._adds_dummies = several_ranks and about.has_images

    @property
    def dummy_length(self) -> int | None:
        return len(self._recipe.dummy().ids) if self._adds_dummies else None

    def of_step(self, samples: Sequence[Sample], step: Step) -> dict[str, Any]:
        """`samples` are those of the step's sequences, in their order."""
        sequences = list(in_lists(samples, map(len, step.sequences)))
        # A rank with nothing real keeps its first filler's labels, because a loss over no tokens is NaN.
        labelled = max(1, step.real_sequences)
        if not self._recipe.task.fills_last_step:
            del sequences[labelled:]
        for filler in itertools.chain(*sequences[labelled:]):
            for segment in filler.sides:
                segment.labels[:] = IGNORE
        encoded = self._encoded(sequences, step.real_sequences, step.num_tokens, step.loss_weight)
        if step.needs_dummy:
            self._add_dummy(encoded)
        return self._batch(encoded, step.length, step.target_length)

    def of_samples(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Without a plan, and so padded to this rank's own longest."""
        segments = [segment for sample in samples for segment in sample.sides]
        supervised = sum(self._recipe.task.count_supervised(segment.labels) for segment in segments)
        encoded = self._encoded([[sample] for sample in samples], len(samples), supervised, loss_weight=1.0)
        lengths = np.array([_lengths(encoded)])
        length = int(lengths.max())
        if self._adds_dummies and not any(encoded.images):
            self._add_dummy(encoded)
            length = length_with_dummies(lengths, np.array([True]), len(self._recipe.dummy().ids))
        return self._batch(encoded, length, target_length=max(len(segment.labels) for segment in segments))

    def _encoded(
        self, sequences: list[list[Sample]], real: int, num_tokens: int, loss_weight: float
    ) -> Encoded:
        segments = [[sample.segment for sample in sequence] for sequence in sequences]
        if self._recipe.task.answers > 1:
            segments += [
                [sample.rejected for sample in sequence if sample.rejected] for sequence in sequences
            ]
        return Encoded(
            sample_ids=[sample.sample_id for sequence in sequences[:real] for sample in sequence],
            num_tokens=num_tokens,
            loss_weight=loss_weight,
            images=[[image for sample in sequence for image in sample.images] for sequence in sequences],
            copies=self._recipe.task.answers,
            segments=segments,
            prompts=[sequence[0].prompt for sequence in sequences],
        )

    def _add_dummy(self, encoded: Encoded) -> None:
        lengths = _lengths(encoded)
        shortest = lengths.index(min(lengths))
        height, width = self._recipe.vision.smallest_picture
        geometry = self._recipe.geometry(height, width)
        for row in encoded.segments[shortest :: len(lengths)]:
            row.append(self._recipe.dummy())
        encoded.images[shortest].append(
            EncodedImage(_blank_png(height, width), height, width, 1, geometry, NO_SAMPLE)
        )

    def _batch(self, encoded: Encoded, length: int, target_length: int) -> dict[str, Any]:
        if self._packing is not None:
            arrays = self._packing(encoded.segments, length)
        else:
            arrays = self._recipe.batch(encoded.segments, length, target_length)
        tensors = {
            key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for key, value in arrays.items()
        }
        return {**tensors, ENCODED: encoded}


def _lengths(encoded: Encoded) -> list[int]:
    """Of each sequence's longest row."""
    rows, count = [sum(len(segment.ids) for segment in row) for row in encoded.segments], len(encoded.images)
    return [max(rows[number::count]) for number in range(count)]


@functools.cache
def _blank_png(height: int, width: int) -> Bytes:
    content = io.BytesIO()
    Image.new("RGB", (width, height), "white").save(content, "PNG")
    return np.frombuffer(content.getvalue(), np.uint8)
