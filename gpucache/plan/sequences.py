"""Planned sequences, each one sample or one pack, and what each costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucache._numbers import Flags, Ints


class Costs(NamedTuple):
    """For each sample or sequence."""

    length: Ints
    target_length: Ints  # of the labels, where they are a sequence of their own
    supervised: Ints  # the tokens that the loss is a mean over
    cells: Ints  # the vision tower's work

    @property
    def tokens(self) -> Ints:
        return self.length + self.target_length

    def take(self, which: Ints | Flags | slice) -> "Costs":
        return Costs(self.length[which], self.target_length[which], self.supervised[which], self.cells[which])

    def summed_from(self, starts: Ints) -> "Costs":
        """The sums from each of `starts` to the next."""
        return Costs(*(np.add.reduceat(column, starts) for column in self))

    @staticmethod
    def join(pieces: Sequence["Costs"]) -> "Costs":
        return Costs(*(np.concatenate(columns) for columns in zip(*pieces, strict=True)))


@dataclass(frozen=True)
class PlannedSequences:
    sample_ids: Ints  # sequence after sequence
    bounds: Ints  # sequence i holds sample_ids[bounds[i] : bounds[i + 1]]
    costs: Costs

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def members(self, numbers: Ints) -> list[Ints]:
        """The sample IDs of each of these sequences."""
        starts, stops = self.bounds[numbers].tolist(), self.bounds[numbers + 1].tolist()
        return [self.sample_ids[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def between(self, start: int, stop: int) -> "PlannedSequences":
        bounds = self.bounds[start : stop + 1]
        sample_ids = self.sample_ids[bounds[0] : bounds[-1]]
        return PlannedSequences(sample_ids, bounds - bounds[0], self.costs.take(slice(start, stop)))

    @staticmethod
    def join(pieces: Sequence["PlannedSequences"]) -> "PlannedSequences":
        if len(pieces) == 1:
            return pieces[0]
        member_counts = [np.diff(piece.bounds) for piece in pieces]
        return PlannedSequences(
            sample_ids=np.concatenate([piece.sample_ids for piece in pieces]),
            bounds=np.concatenate([[0], *member_counts]).cumsum(),
            costs=Costs.join([piece.costs for piece in pieces]),
        )
