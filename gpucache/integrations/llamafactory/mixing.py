"""LLaMA-Factory's `num_samples` and `mix_strategy`, as the exact counts of a mixture."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpucache.loading.dataset import CachedDataset, dataset_of
from gpucache.loading.samples.mixed import Mixed


class Part(NamedTuple):
    open: Callable[..., CachedDataset]
    rows: int  # that its cache has
    wanted: int  # so many of them, or more with repeats

    def count_in(self, dataset: CachedDataset, rows: float) -> int:
        """The samples that so many rows come to, where those are blocks or one side of a split."""
        return max(1, round(rows * len(dataset) / self.rows))


def needs_a_mixture(listings: Sequence[Any], data_args: Any) -> bool:
    interleaves = len(listings) > 1 and data_args.mix_strategy != "concat"
    return interleaves or any(listing.num_samples for listing in listings)


def for_training(parts: Sequence[Part], data_args: Any, **options: Any) -> CachedDataset:
    datasets = [part.open(**options) for part in parts]
    if len(parts) == 1 and parts[0].wanted == parts[0].rows:
        return datasets[0]
    all_rows = _rows_drawn([part.wanted for part in parts], data_args)
    counts = tuple(
        part.count_in(dataset, rows) if rows else 0
        for part, dataset, rows in zip(parts, datasets, all_rows, strict=True)
    )
    sources = tuple(dataset.source for dataset in datasets)
    return dataset_of(Mixed(sources, counts, sum(counts), in_turn=data_args.mix_strategy == "concat"))


def for_evaluation(parts: Sequence[Part], **options: Any) -> CachedDataset:
    """One part after another, and no sample twice."""
    datasets = []
    for part in parts:
        dataset = part.open(**options)
        if part.wanted < part.rows:
            dataset = part.open(**options, limit=part.count_in(dataset, part.wanted))
        datasets.append(dataset)
    return datasets[0] if len(parts) == 1 else dataset_of(Mixed(tuple(each.source for each in datasets)))


def _rows_drawn(sizes: list[int], data_args: Any) -> Sequence[float]:
    """Interleaving stops when the first part, or the last, has run out. These are its expected counts."""
    stop = {"interleave_under": min, "interleave_over": max}.get(data_args.mix_strategy)
    if stop is None or len(sizes) == 1:
        return sizes
    shares = data_args.interleave_probs or [1] * len(sizes)
    total = stop(size / share for size, share in zip(sizes, shares, strict=True) if share)
    return [total * share for share in shares]
