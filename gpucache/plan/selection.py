"""Which samples take part: the train and validation split, and subsets kept as one bit a sample."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints
from gpucache.plan.permutation import derive_key, scramble

_WORD = 64


def in_validation(groups: Ints, fraction: float, seed: int) -> NDArray[np.bool_]:
    """One group is drawn from each run of 1 / `fraction` groups.

    That makes the share exact even in a small set, and no sample changes sides when rows are added.
    """
    parts = 1 << 24  # whole numbers, so that every machine rounds alike
    share = max(1, round(fraction * parts))
    run = (groups * share + share // 2) // parts
    first, end = (-(-(each * parts - share // 2) // share) for each in (run, run + 1))
    drawn = scramble(run, derive_key("split", seed)) % (end - first).astype(np.uint64)
    return np.asarray(groups == first + drawn.astype(np.int64))


class Selection:
    """The first `count` positions, or those of them that a scan has chosen."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._bits: NDArray[np.uint8] | None = None
        self._chosen_before = np.zeros(0, np.int64)

    @classmethod
    def from_scan(cls, masks: Iterable[NDArray[np.bool_]]) -> "Selection":
        """Every mask but the last must have a multiple of 64 entries."""
        words, counts = [np.zeros((0, _WORD // 8), np.uint8)], [np.zeros(1, np.uint8)]
        for mask in masks:
            padded = np.pad(mask, (0, -len(mask) % _WORD)).reshape(-1, _WORD)
            words.append(np.packbits(padded, axis=1))
            counts.append(padded.sum(axis=1, dtype=np.uint8))
        chosen_before = np.concatenate(counts).cumsum(dtype=np.int64)
        selection = cls(int(chosen_before[-1]))
        selection._bits, selection._chosen_before = np.concatenate(words), chosen_before
        return selection

    def positions(self, numbers: Ints) -> Ints:
        """Where the chosen samples with these numbers are in the cache."""
        if self._bits is None:
            return numbers
        word = np.searchsorted(self._chosen_before, numbers, side="right") - 1
        seen = np.unpackbits(self._bits[word], axis=1).cumsum(axis=1, dtype=np.uint8)
        wanted = (numbers - self._chosen_before[word]).astype(np.uint8)
        return np.asarray(word * _WORD + (seen <= wanted[:, None]).sum(axis=1))
