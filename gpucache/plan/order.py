"""An epoch's sequences, formed in fixed windows of the samples that it draws."""

from dataclasses import dataclass, field

import numpy as np

from gpucache._numbers import Ints, ceil_div
from gpucache.plan.packing import pack
from gpucache.plan.population import Population, Shuffle
from gpucache.plan.sequences import Costs, PlannedSequences

# Saved positions count windows, so these sizes are part of the state's version.
WINDOW = 16384
PLAIN_WINDOW = 1024  # with nothing to sort, a small window only starts sooner


@dataclass(frozen=True, kw_only=True)
class Order:
    """`group_size` is how many samples of similar length stay together, when grouping by length."""

    population: Population
    shuffle: Shuffle = field(default=Shuffle(seed=0))
    group_by_length: bool = False
    pack_length: int | None = None

    @property
    def rearranges(self) -> bool:
        return self.group_by_length or self.pack_length is not None

    def window_size(self, group_size: int) -> int:
        if self.pack_length is not None:
            return WINDOW
        if self.group_by_length:
            return max(1, WINDOW // group_size) * group_size  # whole groups, so that no step straddles two
        return PLAIN_WINDOW

    def count_windows(self, group_size: int) -> int:
        return ceil_div(len(self.population), self.window_size(group_size))

    def count_sequences(self, epoch: int) -> int:
        """Packs are counted by forming them all."""
        if self.pack_length is None:
            return len(self.population)
        windows = range(self.count_windows(group_size=1))
        return sum(len(self.sequences(epoch, window, group_size=1)) for window in windows)

    def sequences(self, epoch: int, window: int, group_size: int) -> PlannedSequences:
        size = self.window_size(group_size)
        places = np.arange(window * size, min((window + 1) * size, len(self.population)))
        sample_ids = self.population.draw(epoch, places, self.shuffle)
        costs = self.population.costs(sample_ids)
        if self.pack_length is not None:
            packs = pack(costs.length, self.pack_length)
            # They come out with the longest samples first, so they are numbered anew.
            packs = self.shuffle(packs, int(packs.max()) + 1, "packs", epoch, window)
            by_pack = np.argsort(packs, kind="stable")
            bounds = np.concatenate([[0], np.bincount(packs).cumsum()])
            return PlannedSequences(sample_ids[by_pack], bounds, costs.take(by_pack).summed_from(bounds[:-1]))
        if self.group_by_length:
            grouped = self._grouped(costs, epoch, window, group_size)
            sample_ids, costs = sample_ids[grouped], costs.take(grouped)
        return PlannedSequences(sample_ids, np.arange(len(sample_ids) + 1), costs)

    def _grouped(self, costs: Costs, epoch: int, window: int, group_size: int) -> Ints:
        """Sorted, cut into groups, and the groups shuffled. An incomplete one stays as the last step."""
        longest_first = np.lexsort((-costs.cells, -costs.tokens))
        count = len(longest_first) // group_size
        whole, incomplete = np.split(longest_first, [count * group_size])
        shuffled = self.shuffle(np.arange(count), count, "groups", epoch, window)
        return np.concatenate([whole.reshape(count, group_size)[shuffled].ravel(), incomplete])
