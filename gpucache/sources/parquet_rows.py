"""Parquet, a few rows at a time, with images as paths or embedded as the Hugging Face hub stores them."""

from collections.abc import Iterator

from gpucache._numbers import clamp
from gpucache.errors import DataError
from gpucache.sources.arrow_rows import rows_of
from gpucache.sources.file_source import FileSource
from gpucache.sources.source import Row

_BATCH_BYTES = 8 << 20
_MOST_BATCH_ROWS = 1024


class ParquetSource(FileSource):
    def rows(self) -> Iterator[Row]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        done = 0
        try:
            with self._storage.open(self.name, seekable=True) as stream:
                # With a buffer, pages are read as needed instead of a whole row group at once.
                file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                total = file.metadata.num_rows
                batch_rows = clamp(_BATCH_BYTES * total // self.size, 1, _MOST_BATCH_ROWS)
                for batch in file.iter_batches(batch_rows, use_threads=False):
                    yield from rows_of(batch)
                    done += len(batch)
                    self.progress = done / total
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DataError(
                f"{self.name}, row {done + 1}: broken Parquet ({error}). Copy it again."
            ) from None
