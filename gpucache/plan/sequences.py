"""A sequence of rows, each one sample or one pack, with their sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpucache._numbers import Ints

# The columns of `Rows.sizes`.
LENGTH, TARGET_LENGTH, SUPERVISED, CELLS = range(4)


@dataclass(frozen=True)
class Rows:
    samples: Ints  # cache positions, row after row
    bounds: Ints  # row i holds samples[bounds[i] : bounds[i + 1]]
    sizes: Ints

    def __len__(self) -> int:
        return len(self.sizes)

    def members(self, row: int) -> Ints:
        return self.samples[self.bounds[row] : self.bounds[row + 1]]

    def between(self, start: int, stop: int) -> "Rows":
        bounds = self.bounds[start : stop + 1]
        return Rows(self.samples[bounds[0] : bounds[-1]], bounds - bounds[0], self.sizes[start:stop])

    @staticmethod
    def join(pieces: Sequence["Rows"]) -> "Rows":
        if len(pieces) == 1:
            return pieces[0]
        counts = np.concatenate([[0], *(np.diff(piece.bounds) for piece in pieces)])
        samples = np.concatenate([piece.samples for piece in pieces])
        return Rows(samples, counts.cumsum(), np.concatenate([piece.sizes for piece in pieces]))
