"""Truncation as data: the stretches of each sample that stay. The plan adds them up; the read takes them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpucache._numbers import Flags, Ints, in_pieces, places_in, starts_of
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tokens import IGNORE, Segment, StoredIds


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

    def apply(self, stored: Sequence[StoredIds]) -> list[Segment]:
        """The segments of the same samples, from their stored IDs."""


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

    def apply(self, stored: Sequence[StoredIds]) -> list[Segment]:
        """All samples lie end to end meanwhile, so that little Python is spent on each."""
        ids, labels = _joined(self.samples, stored)
        all_ids = self._take(ids, self.inputs)
        all_labels = self._take(ids, self.targets) if self.targets else self._take(labels, self.inputs)
        is_kept = self._slot_is_kept
        kept = list(itertools.compress(self.samples.geometries(), is_kept.tolist()))
        return list(map(Segment, all_ids, all_labels, in_pieces(kept, self.samples.sum_over_slots(is_kept))))

    def _take(self, joined: Ints, stretches: Sequence[Stretch]) -> Iterator[Ints]:
        """Each sample's stretches, as a view of one array."""
        sample_starts = starts_of(self.samples.length)
        starts = np.stack([sample_starts + stretch.start for stretch in stretches], axis=1).ravel()
        lengths = np.stack([stretch.end - stretch.start for stretch in stretches], axis=1).ravel()
        totals = self._total(stretches)
        if not np.array_equal(totals, self.samples.length):
            joined = joined[places_in(starts, lengths)]
        return in_pieces(joined, totals)

    @property
    def _slot_is_kept(self) -> Flags:
        return self.samples.slot_start < self.inputs[0].end[self.samples.slot_owner]

    def _total(self, stretches: Sequence[Stretch]) -> Ints:
        total = np.zeros(len(self.samples), np.int64)
        for stretch in stretches:
            total += stretch.end - stretch.start
        return total


def _joined(samples: Expansion, stored: Sequence[StoredIds]) -> tuple[Ints, Ints]:
    """The IDs and the labels of all samples, with each slot grown to its image's tokens."""
    ids = np.concatenate(stored, dtype=np.int64, casting="unsafe")
    sample_starts = starts_of(samples.length)
    in_images = np.zeros(0, np.int64)
    if len(samples.slot_owner) and samples.vision.knows_lengths:
        image_starts = sample_starts[samples.slot_owner] + samples.slot_start
        image_lengths = samples.slot_end - samples.slot_start
        # Each image has moved all that follows it by one less than its length.
        slots = image_starts - starts_of(image_lengths - 1)
        repeats = np.ones(len(ids), np.int64)
        repeats[slots] = image_lengths
        ids = ids.repeat(repeats)
        in_images = places_in(image_starts, image_lengths)
        ids[in_images] = samples.image_ids()

    span_starts = sample_starts[samples.span_owner] + samples.span_start
    supervised = places_in(span_starts, samples.span_end - samples.span_start)
    labels = np.full(len(ids), IGNORE)
    labels[supervised] = ids[supervised]
    labels[in_images] = IGNORE  # a user's recipe may have put a slot into a span
    return ids, labels
