"""Parquet, a few rows at a time, with images as paths or embedded as the Hugging Face hub stores them."""

from collections.abc import Iterator

from gpucache._numbers import clamp
from gpucache.errors import DataError
from gpucache.sources.file_source import FileSource
from gpucache.sources.schemas import is_field, looks_like_row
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
                names, total = file.schema_arrow.names, file.metadata.num_rows
                if looks_like_row(dict.fromkeys(names), self.options):
                    names = [name for name in names if is_field(name, self.options)]
                batch_rows = clamp(_BATCH_BYTES * total // self.size, 1, _MOST_BATCH_ROWS)
                for batch in file.iter_batches(batch_rows, columns=names, use_threads=False):
                    yield from batch.to_pylist()
                    done += len(batch)
                    self.progress = done / total
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DataError(
                f"{self.name}, row {done + 1}: broken Parquet ({error}). Copy it again."
            ) from None
