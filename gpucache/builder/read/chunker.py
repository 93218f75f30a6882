"""Numbers the images of the bundles, and cuts these into chunks, with no Python for each row."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints, clamp
from gpucache.builder.numbering import Numbering
from gpucache.builder.read.bundles import Bundle
from gpucache.builder.read.checks import Checks
from gpucache.builder.read.chunks import PackedChunk
from gpucache.builder.read.packed_rows import PackedRows
from gpucache.errors import DataError

# A chunk may be this share of all that came before it, within the bounds below. So a small set uses every
# worker, and a huge one has few files.
_GROWTH = 32
_ROWS = 4096, 8192  # fewer rows of text would be too little work for what a chunk costs the coordinator
_FILE_BYTES = 32 << 20, 1 << 30
_MOST_WEIGHT = 8 << 20  # bytes of text and embedded images, which a worker holds in memory
_MISSES_BEFORE_GIVING_UP = 200


class _NumberedBundle:
    """Each `..._before` is a running total, with an entry for each row and one for the end."""

    def __init__(self, bundle: Bundle, numbering: Numbering) -> None:
        self.bundle = bundle
        self.image_numbers, self.is_new = numbering.number(bundle.mentions["key"])
        self.bytes_before = _totals(bundle.rows["size"])
        self.weight_before = _totals(bundle.rows["weight"])
        self.mentions_before = _totals(bundle.rows["images"])
        self.images_before = _totals(self.is_new)[self.mentions_before]
        self.file_bytes_before = _totals(bundle.mentions["size"] * self.is_new)[self.mentions_before]

    def __len__(self) -> int:
        return len(self.bundle.rows)

    def packed(self, start: int, stop: int) -> PackedRows:
        content = self.bundle.packed.content[int(self.bytes_before[start]) : int(self.bytes_before[stop])]
        return dataclasses.replace(self.bundle.packed, count=stop - start, content=content)


class Chunker:
    def __init__(self, bundles: Iterator[Bundle], folder: Path) -> None:
        self._bundles = bundles
        self._numbering = Numbering(folder)
        self._current: _NumberedBundle | None = None
        self._start = 0  # its first row that no chunk has
        self._file_bytes = 0
        self._misses = 0
        self.rows = 0
        self.images = 0

    def take(self, rows: int | None = None) -> PackedChunk:
        """The next chunk, of `rows` rows if that is given and as many are left. Empty at the end."""
        chunk = PackedChunk(first_row=self.rows, first_image=self.images)
        rows_left = rows or clamp(self.rows // _GROWTH, *_ROWS)
        file_bytes_left = clamp(self._file_bytes // _GROWTH, *_FILE_BYTES)
        weight_left = _MOST_WEIGHT
        while rows_left and (current := self._bundle_with_rows_left()):
            start = self._start
            stop = min(len(current), start + rows_left)
            if rows is None:
                stop = min(stop, _end_on_reaching(weight_left, current.weight_before, start))
                stop = min(stop, _end_on_reaching(file_bytes_left, current.file_bytes_before, start))
            self._move_rows(current, stop, chunk)
            rows_left -= stop - start
            weight_left -= _between(current.weight_before, start, stop)
            file_bytes_left -= _between(current.file_bytes_before, start, stop)
            if rows is None and min(weight_left, file_bytes_left) <= 0:
                break
        return chunk

    def _bundle_with_rows_left(self) -> _NumberedBundle | None:
        if self._current is None or self._start == len(self._current):
            bundle = next(self._bundles, None)
            if bundle is None:
                return None
            all_were_missing = self._misses == self._numbering.count
            self._current, self._start = _NumberedBundle(bundle, self._numbering), 0
            if all_were_missing:
                self._stop_if_all_are_missing(self._current)
        return self._current

    def _move_rows(self, current: _NumberedBundle, stop: int, chunk: PackedChunk) -> None:
        start, self._start = self._start, stop
        mentions = slice(current.mentions_before[start], current.mentions_before[stop])
        chunk.packed.append(current.packed(start, stop))
        chunk.image_numbers.append(current.image_numbers[mentions])
        chunk.details |= Checks(int(np.bitwise_or.reduce(current.bundle.rows["checks"][start:stop])))
        self.rows += stop - start
        self.images += _between(current.images_before, start, stop)
        self._file_bytes += _between(current.file_bytes_before, start, stop)

    def _stop_if_all_are_missing(self, current: _NumberedBundle) -> None:
        watched = np.flatnonzero(current.is_new)[: _MISSES_BEFORE_GIVING_UP - self._misses]
        if not current.bundle.mentions["is_missing"][watched].all():
            return
        self._misses += len(watched)
        if self._misses < _MISSES_BEFORE_GIVING_UP:
            return
        place = int(current.mentions_before.searchsorted(watched[-1], side="right")) - 1
        (row,) = current.packed(place, place + 1)
        error = row.files[watched[-1] - current.mentions_before[place]].error
        assert error is not None
        raise DataError(
            f"{current.bundle.packed.source}, row {row.number}: all of the first {self._misses} images are "
            f"missing, so --media-dir probably needs to name their folder. The last: {error.detail}."
        )


def _totals(amounts: NDArray[Any]) -> Ints:
    totals = np.zeros(len(amounts) + 1, np.int64)
    amounts.cumsum(out=totals[1:])
    return totals


def _between(totals: Ints, start: int, stop: int) -> int:
    return int(totals[stop] - totals[start])


def _end_on_reaching(amount: int, totals: Ints, start: int) -> int:
    """The end of the fewest rows from `start` on that add up to `amount`."""
    return int(totals.searchsorted(totals[start] + amount))
