"""Numbers keys by first appearance, many at a time, in memory that does not grow with them."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Flags, Ints
from gpucache.store.table import Entries

_ENTRIES_IN_MEMORY = 1 << 15
_ABSENT = -1


class Numbered(NamedTuple):
    numbers: Ints
    is_first: Flags  # no earlier key is the same


class Numbering:
    """The keys lie in sorted runs, each over twice as long as the next, so there are few to search."""

    def __init__(self, folder: Path) -> None:
        """Long runs are kept in `folder`, in files that have no name."""
        self._folder = folder
        self._runs: list[Entries] = []
        self.count = 0

    def number(self, keys: NDArray[Any]) -> Numbered:
        distinct, first_places, place_among_distinct = np.unique(keys, return_index=True, return_inverse=True)
        numbers = self._find(distinct)
        is_new = numbers == _ABSENT
        is_first = np.zeros(len(keys), bool)
        is_first[first_places[is_new]] = True
        numbers[is_new] = self.count + is_first.cumsum()[first_places[is_new]] - 1
        if is_new.any():
            self._add(distinct[is_new], numbers[is_new])
        return Numbered(numbers[place_among_distinct], is_first)

    def _find(self, keys: NDArray[Any]) -> Ints:
        numbers = np.full(len(keys), _ABSENT)
        for run in self._runs:
            nearest = run.take(run["key"].searchsorted(keys), mode="clip")
            is_there = nearest["key"] == keys
            numbers[is_there] = nearest["number"][is_there]
        return numbers

    def _add(self, keys: NDArray[Any], numbers: Ints) -> None:
        run = np.empty(len(keys), [("key", keys.dtype), ("number", np.int64)])
        run["key"], run["number"] = keys, numbers
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = self._merged(self._runs.pop(), run)
        self._runs.append(run)
        self.count += len(keys)

    def _merged(self, one: Entries, other: Entries) -> Entries:
        if len(one) + len(other) <= _ENTRIES_IN_MEMORY:
            return _sorted_together(one, other)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for stretches in _matching_stretches(one, other):
                file.write(_sorted_together(*stretches).tobytes())
            file.flush()
            return np.asarray(np.memmap(file, one.dtype, "r"))


def _matching_stretches(one: Entries, other: Entries) -> Iterator[tuple[Entries, Entries]]:
    """Two sorted runs, cut at the same keys into short stretches."""
    step = _ENTRIES_IN_MEMORY
    fences = np.sort(np.concatenate([one["key"][step::step], other["key"][step::step]]))

    def stretches(run: Entries) -> Iterator[Entries]:
        edges = [0, *run["key"].searchsorted(fences).tolist(), len(run)]
        return (run[start:stop] for start, stop in itertools.pairwise(edges))

    return zip(stretches(one), stretches(other), strict=True)


def _sorted_together(one: Entries, other: Entries) -> Entries:
    both = np.concatenate([one, other])
    return both.take(both["key"].argsort(kind="stable"))  # this kind only merges what is sorted already
