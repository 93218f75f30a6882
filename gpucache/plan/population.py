"""What the plan needs to know of the samples."""

from dataclasses import dataclass
from typing import Protocol

from gpucache._numbers import Ints
from gpucache.plan.permutation import derive_key, permute
from gpucache.plan.sequences import Costs


@dataclass(frozen=True)
class Shuffle:
    """All of a run's permutations. Each purpose gets one of its own; with no seed, nothing moves."""

    seed: int | None

    def __call__(self, places: Ints, count: int, *purpose: int | str) -> Ints:
        """What this purpose's order of `range(count)` has at `places`."""
        if self.seed is None or count == 0:
            return places
        return permute(places, count, derive_key(self.seed, *purpose))

    def apart(self, *purpose: int | str) -> "Shuffle":
        """Permutations that have nothing in common with these."""
        return self if self.seed is None else Shuffle(derive_key(self.seed, *purpose))

    def each_once(self, epoch: int, places: Ints, count: int) -> Ints:
        """The usual epoch."""
        return self(places, count, "samples", epoch)


IN_ORDER = Shuffle(seed=None)


class Population(Protocol):
    def __len__(self) -> int:
        """How many samples an epoch draws."""

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        """The IDs of the samples at these places of the epoch. It must be a pure function."""

    def costs(self, sample_ids: Ints) -> Costs: ...


@dataclass(frozen=True)
class Listed:
    """A population whose costs are all in memory."""

    all_costs: Costs

    def __len__(self) -> int:
        return len(self.all_costs.length)

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        return shuffle.each_once(epoch, places, len(self))

    def costs(self, sample_ids: Ints) -> Costs:
        return self.all_costs.take(sample_ids)
