"""`Collator`: collation, for a DataLoader of the user's own."""

from collections.abc import Sequence
from typing import Any

from gpucache.loading.accepted import DatasetLike, as_dataset
from gpucache.loading.collation import Collation
from gpucache.loading.items import Item, as_sample
from gpucache.loading.ranks import resolve_ranks


class Collator:
    """Pads a list of a `CachedDataset`'s items. Pass the result to a `Decoder` in the training process."""

    def __init__(self, dataset: DatasetLike) -> None:
        _, world_size = resolve_ranks()
        self._collation = Collation(as_dataset(dataset).source.about, several_ranks=world_size > 1)

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        return self._collation.of_samples([as_sample(item) for item in items])
