"""Parquet, a few rows at a time, with images as paths or embedded as the Hugging Face hub stores them."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from gpucache._numbers import ceil_div, clamp
from gpucache.errors import DataError
from gpucache.sources.arrow_rows import rows_of
from gpucache.sources.file_source import FileSource
from gpucache.sources.source import PIECES_WANTED, Bounds, Row, bounds_from
from gpucache.sources.storage import is_url

_BATCH_BYTES = 8 << 20
_MOST_BATCH_ROWS = 1024
_PIECE_ROWS = 256, 16384
_PIECE_BYTES = 32 << 20  # at which no further row group is added
# To begin within a row group, the rows before are decoded: cheap only for small rows, and only a few times.
_SMALL_ROW_BYTES = 4096
_MOST_PIECES_OF_A_GROUP = 16


class ParquetSource(FileSource):
    """Its bounds count rows."""

    most_piece_bytes = 2 << 30

    def rows(self) -> Iterator[Row]:
        start, stop = self.bounds
        with self._parquet_file() as file:
            total = file.metadata.num_rows
            stop = total if stop is None else stop
            edges = _edges_of_groups(file.metadata)
            groups = [
                number
                for number, (first, end) in enumerate(itertools.pairwise(edges))
                if first < stop and start < end
            ]
            if not groups:
                return
            position = edges[groups[0]]
            batch_rows = clamp(_BATCH_BYTES * total // self.size, 1, _MOST_BATCH_ROWS)
            for batch in file.iter_batches(batch_rows, groups, use_threads=False):
                if position + len(batch) > start:
                    yield from rows_of(batch[max(0, start - position) : stop - position])
                position += len(batch)
                self.progress = min(position, stop) / total
                if position >= stop:
                    break

    def divide(self) -> list[Bounds]:
        with self._parquet_file() as file:
            metadata = file.metadata
        piece_rows = clamp(metadata.num_rows // PIECES_WANTED, *_PIECE_ROWS)
        starts: list[int] = []
        piece_bytes = 0
        for number, (first, end) in enumerate(itertools.pairwise(_edges_of_groups(metadata))):
            group_bytes = metadata.row_group(number).total_byte_size
            if group_bytes > self.most_piece_bytes:
                return []
            if not starts or first - starts[-1] >= piece_rows or piece_bytes >= _PIECE_BYTES:
                starts.append(first)
                piece_bytes = 0
            piece_bytes += group_bytes
            if group_bytes <= _SMALL_ROW_BYTES * (end - first) and not is_url(self.name):
                step = max(piece_rows, ceil_div(end - first, _MOST_PIECES_OF_A_GROUP))
                starts += range(first + step, end, step)
        return bounds_from(starts)

    @contextlib.contextmanager
    def _parquet_file(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with self._storage.open(self.location, seekable=True) as stream:
                # With a buffer, pages are read as needed instead of a whole row group at once.
                yield pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DataError(
                f"{self.name}, row {self.rows_read + 1}: broken Parquet ({error}). Copy it again."
            ) from None


def _edges_of_groups(metadata: Any) -> list[int]:
    """The first row of each row group, and the end of the last."""
    lengths = (metadata.row_group(number).num_rows for number in range(metadata.num_row_groups))
    return list(itertools.accumulate(lengths, initial=0))
