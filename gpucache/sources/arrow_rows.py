"""Arrow files, as `Dataset.save_to_disk` writes them, and what all of Arrow's tables have in common."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpucache.errors import DataError
from gpucache.sources.file_source import FileSource
from gpucache.sources.source import Row

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
_ROWS_CONVERTED_AT_ONCE = 64
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")


class ArrowSource(FileSource):
    most_piece_bytes = 1 << 30  # `save_to_disk` writes files of half of that

    def rows(self) -> Iterator[Row]:
        import pyarrow as pa

        done = 0
        try:
            for batch in self._batches():
                for start in range(0, len(batch), _ROWS_CONVERTED_AT_ONCE):
                    yield from rows_of(batch.slice(start, _ROWS_CONVERTED_AT_ONCE))
                done += len(batch)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DataError(
                f"{self.name}, row {done + 1}: broken Arrow file ({error}). Copy it again."
            ) from None

    def _batches(self) -> Iterator[Any]:
        from pyarrow import ipc

        if self.head().startswith(STREAM_MAGIC):
            with self.binary() as stream:
                yield from ipc.open_stream(stream)
            return
        with self._storage.open(self.location, seekable=True) as stream:
            file = ipc.open_file(stream)
            for number in range(file.num_record_batches):
                yield file.get_batch(number)
                self.progress = (number + 1) / file.num_record_batches


def rows_of(table: Any) -> list[dict[str, Any]]:
    """Of a table or a record batch."""
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        try:
            values = column.to_pylist()
        except (ValueError, OverflowError):  # such as a time that Python's types cannot hold
            values = column.cast("string").to_pylist()
        # Arrow gives every object the keys of all others, and a template would write those that are null.
        if field.name in _TOOL_KEYS or any(key in str(field.type) for key in _TOOL_KEYS):
            values = [_without_nulls(value) for value in values]
        columns.append(values)
    names = table.schema.names
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value
