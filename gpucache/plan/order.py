"""An epoch's rows, formed in fixed windows of the shuffled order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpucache._numbers import Ints
from gpucache.plan.packing import pack
from gpucache.plan.permutation import derive_key, permute
from gpucache.plan.selection import Selection
from gpucache.plan.sequences import CELLS, LENGTH, TARGET_LENGTH, Rows

# Saved positions count windows, so these sizes are part of the state's version.
WINDOW = 16384
PLAIN_WINDOW = 1024  # with nothing to sort, a small window only starts sooner


@dataclass(frozen=True, kw_only=True)
class Order:
    selection: Selection
    measure: Callable[[Ints], Ints]  # cache positions to their sizes, in the columns of `Rows.sizes`
    shuffle: bool = True
    seed: int = 0
    group_by_length: bool = False
    pack_length: int | None = None

    @property
    def rearranges(self) -> bool:
        return self.group_by_length or self.pack_length is not None

    def window_size(self, group_size: int) -> int:
        if self.pack_length is None and self.group_by_length:
            return max(1, WINDOW // group_size) * group_size  # whole groups, so that no step straddles two
        return WINDOW if self.rearranges else PLAIN_WINDOW

    def windows(self, group_size: int) -> int:
        return -(-self.selection.count // self.window_size(group_size))

    def rows(self, epoch: int, window: int, group_size: int) -> Rows:
        size, count = self.window_size(group_size), self.selection.count
        places = np.arange(window * size, min((window + 1) * size, count))
        samples = self.selection.positions(self._shuffled(places, count, "samples", epoch))
        sizes = self.measure(samples)
        if self.pack_length is not None:
            packs = pack(sizes[:, LENGTH], self.pack_length)
            packs = self._shuffled(packs, int(packs.max()) + 1, "packs", epoch, window)
            order = np.argsort(packs, kind="stable")
            bounds = np.concatenate([[0], np.bincount(packs).cumsum()])
            return Rows(samples[order], bounds, np.add.reduceat(sizes[order], bounds[:-1]))
        if self.group_by_length:
            order = np.lexsort((-sizes[:, CELLS], -sizes[:, LENGTH] - sizes[:, TARGET_LENGTH]))
            groups = len(order) // group_size  # the incomplete one stays last, as the last step
            whole = order[: groups * group_size].reshape(groups, group_size)
            whole[:] = whole[self._shuffled(np.arange(groups), groups, "groups", epoch, window)]
            samples, sizes = samples[order], sizes[order]
        return Rows(samples, np.arange(len(samples) + 1), sizes)

    def count_rows(self, epoch: int) -> int:
        """Packs are counted by forming them all."""
        if self.pack_length is None:
            return self.selection.count
        return sum(len(self.rows(epoch, window, 1)) for window in range(self.windows(1)))

    def _shuffled(self, places: Ints, count: int, *purpose: int | str) -> Ints:
        return permute(places, count, derive_key(self.seed, *purpose)) if self.shuffle and count else places
