"""Cuts the stream of rows into chunks. One worker turns a chunk into one pair of shards."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpucache._numbers import clamp
from gpucache.builder.overlap import Overlapper
from gpucache.builder.read.media import MISSING, ImageFile, MediaFinder
from gpucache.builder.scratch import Scratch
from gpucache.errors import DataError, RowError
from gpucache.sources.example import Example
from gpucache.sources.reader import ReadRow
from gpucache.sources.values import simplified
from gpucache.store.columns import ColumnPacker
from gpucache.store.hashes import example_content, numbering_hash, rejection_content, row_hash
from gpucache.store.parts import Lookups, Origin, Part
from gpucache.store.stamps import ImageStamp, Stamps

# A chunk may be this share of all that came before it, within the bounds below. So a small set uses every
# worker, and a huge one has few files.
_GROWTH = 64
_ROWS = 256, 8192
_FILE_BYTES = 32 << 20, 1 << 30
_HELD_BYTES = 8 << 20  # of text and embedded images, which wait in memory
_MISSES_BEFORE_GIVING_UP = 200
_ORIGINALS = 32


@dataclass
class Chunk:
    first_row: int  # among all rows of all sources, from 0
    first_image: int
    examples: list[Example | RowError] = field(default_factory=list)
    image_numbers: list[list[int]] = field(default_factory=list)  # for each row
    new_images: list[ImageFile] = field(default_factory=list)  # those that no earlier row names
    origins: list[Origin] = field(default_factory=list)
    row_hashes: bytearray = field(default_factory=bytearray)
    columns: list[bytes] = field(default_factory=list)  # for each row, packed; if it is rejected, the reason
    lookups: dict[ImageStamp, None] = field(default_factory=dict)  # each once, in order
    working_folder: str | None = None
    # By row, a few as their container gave them. They are for the self-check, and go to no worker.
    originals: dict[int, Mapping[Any, Any]] = field(default_factory=dict)
    earlier: Part | None = None  # of the same rows. Its images hold, and its records may not

    def __len__(self) -> int:
        return len(self.examples)

    def all_lookups(self) -> Lookups:
        return Lookups(Stamps.of(self.lookups), self.working_folder)

    @property
    def numbering(self) -> str:
        return numbering_hash(self.first_image, self.image_numbers)


class Chunker:
    def __init__(self, rows: Iterator[ReadRow], finder: MediaFinder, scratch: Scratch) -> None:
        self._finder = finder
        self._scratch = scratch
        self._rows_with_files = Overlapper().map(self._find_images, rows)
        self._working_folder = os.getcwd()
        self._packer = ColumnPacker(simplified)
        self._file_bytes = 0
        self._misses = 0
        self.rows = 0

    def take(self, rows: int | None = None) -> Chunk:
        """The next chunk, of `rows` rows if that is given and as many are left. Empty at the end."""
        chunk = Chunk(first_row=self.rows, first_image=self._scratch.images)
        most_rows = rows or clamp(self.rows // _GROWTH, *_ROWS)
        most_file_bytes = self._file_bytes + clamp(self._file_bytes // _GROWTH, *_FILE_BYTES)
        held_bytes = 0
        for row, files in self._rows_with_files:
            held_bytes += self._add(chunk, row, files)
            is_heavy = held_bytes >= _HELD_BYTES or self._file_bytes >= most_file_bytes
            if len(chunk) == most_rows or (rows is None and is_heavy):
                break
        self.rows += len(chunk)
        return chunk

    def _find_images(self, row: ReadRow) -> tuple[ReadRow, list[ImageFile]]:
        if isinstance(row.example, RowError):
            return row, []
        return row, [self._finder.find(reference, row.source.base) for reference in row.example.images]

    def _add(self, chunk: Chunk, row: ReadRow, files: list[ImageFile]) -> int:
        """Returns the bytes that the row keeps in memory."""
        example = row.example
        if isinstance(example, RowError):
            content = rejection_content(example.kind)
        else:
            details = example.details()
            content = example_content(example.turns, example.images, details)
            if len(chunk.originals) < (2 * _ORIGINALS if details else _ORIGINALS):
                chunk.originals[len(chunk)] = row.original
            if files:  # for an encoder that opens them
                example = example._replace(images=tuple(file.content or file.location for file in files))
        chunk.examples.append(example)
        chunk.image_numbers.append([self._number(chunk, row, file) for file in files])
        chunk.row_hashes += row_hash(content)
        columns, left_out = self._packer.pack(row.columns)
        chunk.columns.append(ascii(example.detail).encode() if isinstance(example, RowError) else columns)
        for name in left_out:
            row.source.notes[f"rows whose {name!r} is too large to keep as a column"] += 1

        last = chunk.origins[-1] if chunk.origins else None
        if last and last.source == row.source.name and row.number == last.first_row + last.rows:
            chunk.origins[-1] = Origin(last.source, last.first_row, last.rows + 1)
        else:
            chunk.origins.append(Origin(row.source.name, first_row=row.number, rows=1))
        return len(content) + len(columns)

    def _number(self, chunk: Chunk, row: ReadRow, file: ImageFile) -> int:
        number = self._scratch.number(file.key)
        is_new = number == chunk.first_image + len(chunk.new_images)
        if file.missed:
            chunk.lookups[ImageStamp(file.missed, 0, "", hash=None, retry=True)] = None
        if file.is_linked and not is_new:
            chunk.lookups[ImageStamp(file.locations, file.size, file.version, hash=None, retry=False)] = None
        if file.used_working_folder:
            chunk.working_folder = self._working_folder
        if is_new:
            chunk.new_images.append(file)
            self._file_bytes += file.size
            self._stop_if_all_are_missing(row, file, number)
        return number

    def _stop_if_all_are_missing(self, row: ReadRow, file: ImageFile, number: int) -> None:
        if file.error is None or file.error.kind != MISSING or self._misses < number:
            return
        self._misses += 1
        if self._misses == _MISSES_BEFORE_GIVING_UP:
            raise DataError(
                f"{row.source.name}, row {row.number}: all of the first {self._misses} images are missing, "
                f"so --media-dir probably needs to name their folder. The last: {file.error.detail}."
            )
