"""All that can stand for a dataset: a cache's folder, one of ours, and torch's views of those."""

import os
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpucache.errors import OptionError
from gpucache.loading.dataset import CachedDataset, dataset_of, whole_numbers
from gpucache.loading.samples.mixed import Mixed
from gpucache.loading.samples.picked import by_position

DatasetLike = str | os.PathLike[str] | CachedDataset | Subset | ConcatDataset  # type: ignore[type-arg]


def as_dataset(given: Any) -> CachedDataset:
    if isinstance(given, CachedDataset):
        return given
    if isinstance(given, str | os.PathLike):
        return CachedDataset(given)
    # Not their subclasses, whose changes to the items would be lost.
    if type(given) is Subset:
        positions = whole_numbers("A Subset's indices", given.indices)
        return dataset_of(by_position(as_dataset(given.dataset).source, positions))
    if type(given) is ConcatDataset:
        return dataset_of(Mixed(tuple(as_dataset(part).source for part in given.datasets)))
    raise OptionError(
        f"A cache's folder or a CachedDataset is needed, not a {type(given).__name__}. Take some of its "
        "samples with filter() or select(), and join several with Mixture([...])."
    )


def is_cached(given: Any) -> bool:
    """Whether it is a dataset of ours, or a view that holds one."""
    if isinstance(given, Subset):
        return is_cached(given.dataset)
    if isinstance(given, ConcatDataset):
        return any(map(is_cached, given.datasets))
    return isinstance(given, CachedDataset)
