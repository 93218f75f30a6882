"""Truncation as data: the stretches of each sample that stay. The plan adds them up; the read takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpucache._numbers import Flags, Ints
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.geometry import Geometry
from gpucache.recipes.tokens import IGNORE, Segment, Span, Tokens


class Sizes(NamedTuple):
    """For each sample, after images are expanded and limits applied."""

    length: Ints
    target_length: Ints  # of the labels, where they are a sequence of their own
    supervised: Ints  # the tokens that the loss is a mean over
    cells: Ints  # the vision tower's work
    kept: Flags
    cut: Flags


class Cut(Protocol):
    @property
    def sizes(self) -> Sizes: ...

    def apply(self, samples: Sequence[Tokens]) -> list[Segment]:
        """The segments of the same samples, from their stored tokens."""


class Stretch(NamedTuple):
    """A [start, end) of each sample's expanded tokens."""

    start: Ints
    end: Ints


@dataclass(frozen=True, kw_only=True)
class Stretches:
    """The cut of every built-in task. An image is kept if it begins in the first stretch."""

    samples: Expansion
    inputs: Sequence[Stretch]
    targets: Sequence[Stretch] = ()  # if there are none, the labels are those of the inputs
    supervised: Ints
    kept: Flags

    @property
    def sizes(self) -> Sizes:
        length, target_length = self._total(self.inputs), self._total(self.targets)
        return Sizes(
            length=length,
            target_length=target_length,
            supervised=self.supervised,
            cells=self.samples.sum_over_slots(self.samples.slot_cells * self._slot_is_kept),
            kept=self.kept,
            cut=length + target_length < self.samples.length,
        )

    def apply(self, samples: Sequence[Tokens]) -> list[Segment]:
        all_geometries = self.samples.geometries()
        kept_images = self.samples.sum_over_slots(self._slot_is_kept).tolist()
        inputs, targets = _by_sample(self.inputs), _by_sample(self.targets)
        expands = self.samples.vision.knows_lengths
        segments = []
        first_slot = 0
        for number, tokens in enumerate(samples):
            geometries = all_geometries[first_slot : first_slot + kept_images[number]]
            ids, labels = _with_labels(tokens)
            if expands and tokens.slots:
                ids, labels = _expanded(ids, labels, tokens.slots, geometries)
            labels = _take(ids, targets[number]) if targets else _take(labels, inputs[number])
            segments.append(Segment(_take(ids, inputs[number]), labels, geometries))
            first_slot += len(tokens.slots)
        return segments

    @property
    def _slot_is_kept(self) -> Flags:
        return self.samples.slot_start < self.inputs[0].end[self.samples.slot_owner]

    def _total(self, stretches: Sequence[Stretch]) -> Ints:
        total = np.zeros(len(self.samples), np.int64)
        for stretch in stretches:
            total += stretch.end - stretch.start
        return total


def _by_sample(stretches: Sequence[Stretch]) -> list[tuple[Span, ...]]:
    by_stretch = [zip(stretch.start.tolist(), stretch.end.tolist(), strict=True) for stretch in stretches]
    return list(zip(*by_stretch, strict=True))


def _with_labels(tokens: Tokens) -> tuple[Ints, Ints]:
    ids = np.array(tokens.ids, np.int64)
    labels = np.full(len(ids), IGNORE)
    for start, end in tokens.spans:
        labels[start:end] = ids[start:end]
    return ids, labels


def _expanded(
    ids: Ints, labels: Ints, slots: Sequence[int], geometries: Sequence[Geometry]
) -> tuple[Ints, Ints]:
    """Slots beyond the geometries stay as they are, because they are cut off anyway."""
    id_pieces, label_pieces = [], []
    start = 0
    for slot, geometry in zip(slots, geometries, strict=False):
        image_ids = geometry.ids
        id_pieces += [ids[start:slot], image_ids]
        label_pieces += [labels[start:slot], np.full(len(image_ids), IGNORE)]
        start = slot + 1
    return np.concatenate([*id_pieces, ids[start:]]), np.concatenate([*label_pieces, labels[start:]])


def _take(values: Ints, spans: Sequence[Span]) -> Ints:
    pieces = [values[start:end] for start, end in spans]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
