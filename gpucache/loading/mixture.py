"""`Mixture`: several datasets as one."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, NoReturn

from gpucache.errors import OptionError, require_integers
from gpucache.loading.accepted import DatasetLike, as_dataset
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.samples.mixed import Mixed


class Mixture(CachedDataset):
    """Draws an exact count from each part in every epoch, and none twice before all of that part's others.

    Args:
        parts: datasets or caches' folders, built for one model. Their IDs follow one another.
        weights: the parts' shares, on any scale. By default their sizes.
        samples: the size of an epoch. By default the sum of theirs.
    """

    def __init__(
        self,
        parts: Sequence[DatasetLike],
        *,
        weights: Sequence[float] | None = None,
        samples: int | None = None,
    ) -> None:
        if not isinstance(parts, list | tuple) or not parts:
            raise OptionError("A Mixture takes a list of datasets, as in Mixture([a, b]).")
        require_integers(1, samples=samples)
        self.source = Mixed(
            tuple(as_dataset(part).source for part in parts),
            weights=None if weights is None else _checked(list(weights), len(parts)),
            samples=None if samples is None else int(samples),
            in_turn=weights is None,
        )
        self.left_out = self.source.about.left_out

    def filter(self, function: Callable[[dict[Any, Any]], object]) -> NoReturn:
        raise OptionError("A Mixture draws other samples in each epoch. Filter its parts, and mix those.")

    def select(self, sample_ids: Iterable[int]) -> NoReturn:
        raise OptionError(
            "A Mixture draws other samples in each epoch. Select from its parts, and mix those."
        )

    def __repr__(self) -> str:
        return f"Mixture({self.source.about.name!r}, {len(self):,} samples an epoch)"


def _checked(weights: list[Any], parts: int) -> tuple[float, ...]:
    are_numbers = all(isinstance(weight, Real) and math.isfinite(weight) for weight in weights)
    if len(weights) != parts or not are_numbers or min(weights) < 0 or not any(weights):
        raise OptionError(
            f"weights must be {parts} numbers, one for each part, none negative, not all 0; got {weights!r}"
        )
    return tuple(map(float, weights))
