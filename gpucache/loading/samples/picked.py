"""The samples that a user has picked from a dataset."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from gpucache._numbers import Flags, Ints
from gpucache.errors import OptionError
from gpucache.loading.samples.protocol import About, Row, SampleSource
from gpucache.loading.samples.subset import SubsetOf
from gpucache.plan.population import IN_ORDER, Shuffle
from gpucache.plan.selection import Selection
from gpucache.recipes.composed import Limits
from gpucache.store.index import scan

_ROWS_AT_ONCE = 256


class _Listing(Protocol):
    def ids(self, numbers: Ints) -> Ints:
        """Of the picked samples with these numbers."""


class _Given(NamedTuple):
    sample_ids: Ints

    def ids(self, numbers: Ints) -> Ints:
        return self.sample_ids[numbers]


class _Marked(NamedTuple):
    """A bit for each sample of the source."""

    source: SampleSource
    marks: Selection

    def ids(self, numbers: Ints) -> Ints:
        return self.source.draw(0, self.marks.find(numbers), IN_ORDER)


@dataclass(frozen=True)
class Picked(SubsetOf):
    listing: _Listing
    count: int
    digest: str  # of the IDs in their order
    left_out: int = 0

    @property
    def about(self) -> About:
        about = self.whole.about
        options = {**about.options, "selection": f"{self.count} samples, {self.digest}"}
        return dataclasses.replace(about, left_out=self.left_out, options=options)

    def __len__(self) -> int:
        return self.count

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        return self.listing.ids(shuffle.each_once(epoch, places, len(self)))

    def with_limits(self, limits: Limits) -> "Picked":
        whole = self.whole.with_limits(limits)
        if whole.id_count != self.id_count:
            raise OptionError("Another max_length cuts other blocks. Give it to the CachedDataset instead.")
        kept = _where(self, lambda sample_ids: whole.sizes(sample_ids).kept)
        return dataclasses.replace(kept, whole=whole, left_out=len(self) - len(kept))


def by_row(source: SampleSource, keeps: Callable[[Row], object]) -> Picked:
    """A block of several documents stays only if all of them do, so that no dropped text is learned."""
    partly_kept = 0

    def are_kept(sample_ids: Ints) -> Flags:
        nonlocal partly_kept
        flags = []
        for some in scan(len(sample_ids), _ROWS_AT_ONCE):
            for rows in source.rows(sample_ids[some]):
                verdicts = {_is_kept(row, keeps) for row in rows}
                flags.append(all(verdicts))
                partly_kept += len(verdicts) > 1
        return np.array(flags, bool)

    picked = _where(source, are_kept)
    if partly_kept:
        warnings.warn(
            f"The filter drops {partly_kept:,} blocks of {source.about.name} in which documents that it "
            f"keeps lie beside others, and leaves {len(picked):,}. Build a cache of only the wanted rows "
            "to lose none.",
            stacklevel=3,
        )
    return picked


def by_id(source: SampleSource, sample_ids: Ints) -> Picked:
    """In the given order."""
    wanted = np.unique(sample_ids)
    is_found = np.zeros(len(wanted), bool)
    for held in _ids_in_order(source) if len(wanted) else ():
        nearest = np.searchsorted(wanted, held).clip(max=len(wanted) - 1)
        is_found[nearest[wanted[nearest] == held]] = True
    if not is_found.all():
        raise OptionError(
            f"This dataset of {source.about.name} has no sample with the ID {wanted[~is_found][0]}. It may "
            "be on the other side of the split, or left out. To choose by position, use torch's Subset."
        )
    return _picked(source, _Given(sample_ids), len(sample_ids))


def by_position(source: SampleSource, positions: Ints) -> Picked:
    if len(positions) and not -len(source) <= positions.min() <= positions.max() < len(source):
        raise OptionError(f"The Subset has indices beyond the {len(source):,} samples of its dataset.")
    return _picked(source, _Given(source.draw(0, positions % len(source), IN_ORDER)), len(positions))


def _is_kept(row: Row, keeps: Callable[[Row], object]) -> bool:
    try:
        return bool(keeps(row))
    except KeyError as error:
        raise OptionError(
            f"{row['__source__']}, row {row['__row__']}: the filter asks for {error}, and the cache keeps "
            f"{list(row)[:20]}. Use row.get(...) for a column that only some rows have. A cache of format 1 "
            "keeps none, until it is built again with --overwrite."
        ) from error


def _where(source: SampleSource, are_kept: Callable[[Ints], Flags]) -> Picked:
    marks = Selection.from_scan(map(are_kept, _ids_in_order(source)))
    return _picked(source, _Marked(source, marks), marks.count)


def _picked(source: SampleSource, listing: _Listing, count: int) -> Picked:
    digest = xxhash.xxh3_64()
    for numbers in scan(count):
        digest.update(listing.ids(numbers).astype("<i8").tobytes())
    return Picked(source, listing, count, digest.hexdigest())


def _ids_in_order(source: SampleSource) -> Iterator[Ints]:
    for places in scan(len(source)):
        yield source.draw(0, places, IN_ORDER)
