"""Rows on their way from the process that read them to the one that builds them.

They are packed one by one, so the coordinator can cut between any two without looking inside.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from gpucache.builder.read.media import ImageFile
from gpucache.errors import RowError
from gpucache.sources.example import Example, Turn, with_details
from gpucache.sources.line_source import LineError
from gpucache.store.records import stored_turns


class FoundRow(NamedTuple):
    """A row that has been read, and whose images have been looked for."""

    number: int  # in its source
    hash: bytes
    example: Example | RowError
    files: list[ImageFile]
    columns: bytes
    original: str  # as JSON, if the self-check may want it


@dataclass(frozen=True)
class Spilled:
    """Bytes that wait in a file. Like those in memory, they can be sliced, and `bytes` reads them."""

    path: Path
    start: int
    stop: int

    def __getitem__(self, stretch: slice) -> "Spilled":
        return Spilled(self.path, self.start + stretch.start, self.start + stretch.stop)

    def __bytes__(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.stop - self.start)


@dataclass(frozen=True, kw_only=True)
class PackedRows:
    """Consecutive rows of one source."""

    source: str
    count: int
    content: bytes | Spilled
    # What the source has before the piece that these were read from.
    rows_before: int = 0
    lines_before: int = 0

    def __iter__(self) -> Iterator[FoundRow]:
        array = msgpack.Packer().pack_array_header(self.count) + bytes(self.content)
        for fields in msgpack.unpackb(array, use_list=False, unicode_errors="surrogatepass"):
            number, row_hash, meaning, error, stored_files, columns, original = fields
            files = [_file_from(stored) for stored in stored_files]
            example = _example_from(meaning, files) if error is None else self._error_from(error)
            yield FoundRow(self.rows_before + number, row_hash, example, files, columns, original)

    def _error_from(self, stored: Any) -> RowError:
        kind, detail, line = stored
        if line is None:
            return RowError(kind, detail)
        return LineError(kind, detail, self.lines_before + line)


class RowPacker:
    def __init__(self) -> None:
        self._packer = msgpack.Packer(default=_stored_error, unicode_errors="surrogatepass")

    def pack(self, row: FoundRow) -> bytes:
        example = row.example
        if isinstance(example, RowError):
            meaning, error = None, example
        else:
            meaning = example.schema, stored_turns(example.turns), example.details(with_any_field=True)
            error = None
        fields = row.number, row.hash, meaning, error, row.files, row.columns, row.original
        packed: bytes = self._packer.pack(fields)
        return packed


def _stored_error(error: RowError) -> tuple[str, str, int | None]:
    if isinstance(error, LineError):
        return error.kind, error.reason, error.line
    return error.kind, error.detail, None


def _file_from(stored: Any) -> ImageFile:
    file = ImageFile(*stored)
    if file.error is None:
        return file
    kind, detail, _ = stored[ImageFile._fields.index("error")]
    return file._replace(error=RowError(kind, detail))


def _example_from(meaning: Any, files: list[ImageFile]) -> Example:
    schema, turns, details = meaning
    images = tuple(file.content or file.location for file in files)  # for an encoder that opens them
    example = Example(tuple(Turn(role, parts) for role, parts in turns), images, schema)
    return with_details(example, details)
