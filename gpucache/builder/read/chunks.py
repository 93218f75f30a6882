"""Cuts the stream of rows into chunks. A chunk is one worker's task, and becomes one pair of shards."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgpack
import xxhash

from gpucache.builder.overlap import Overlapper
from gpucache.builder.read.media import MISSING, Found, MediaFinder
from gpucache.builder.scratch import Scratch
from gpucache.errors import DataError, RowError
from gpucache.sources.example import Example
from gpucache.sources.reader import Entry

# Chunks grow with the data, so that a small set uses every worker and a huge one has few files.
_GROWTH = 64
_ROWS = 256, 8192
_FILE_BYTES = 32 << 20, 1 << 30
_HELD_BYTES = 8 << 20  # of text and embedded images, which wait in memory
_MISSES_BEFORE_GIVING_UP = 200

Origin = tuple[str, int, int]  # a source's name, a first row in it, and a count


@dataclass
class Chunk:
    first_row: int  # among all rows of all sources, from 0
    first_image: int
    examples: list[Example | RowError] = field(default_factory=list)
    numbers: list[list[int]] = field(default_factory=list)  # of each row's images
    images: list[Found] = field(default_factory=list)  # those that no earlier row names
    origins: list[Origin] = field(default_factory=list)
    row_hashes: bytearray = field(default_factory=bytearray)  # 8 bytes each

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def numbering(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgpack.packb([self.first_image, self.numbers]))


def origin_of(origins: list[Origin], row: int) -> tuple[str, int]:
    """The source, and the row number there, of a chunk's row."""
    for source, first, count in origins:
        if row < count:
            return source, first + row
        row -= count
    raise IndexError(row)


class Chunker:
    def __init__(self, entries: Iterator[Entry], finder: MediaFinder, scratch: Scratch) -> None:
        self._finder = finder
        self._scratch = scratch
        self._overlapper = Overlapper()
        self._entries = self._overlapper.map(self._find_images, entries)
        self._file_bytes = 0
        self._misses = 0
        self.rows = 0

    def take(self, rows: int | None = None) -> Chunk:
        """The next chunk, of `rows` rows if that is given and as many are left. Empty at the end."""
        chunk = Chunk(self.rows, self._scratch.images)
        most_rows = rows or _clamp(self.rows // _GROWTH, *_ROWS)
        most_file_bytes = self._file_bytes + _clamp(self._file_bytes // _GROWTH, *_FILE_BYTES)
        held = 0
        for entry, found in self._entries:
            held += self._add(chunk, entry, found)
            full = rows is None and (held >= _HELD_BYTES or self._file_bytes >= most_file_bytes)
            if full or len(chunk) == most_rows:
                break
        self.rows += len(chunk)
        return chunk

    def _find_images(self, entry: Entry) -> tuple[Entry, list[Found]]:
        references = () if isinstance(entry.example, RowError) else entry.example.images
        return entry, [self._finder.find(reference, entry.source.base) for reference in references]

    def _add(self, chunk: Chunk, entry: Entry, found: list[Found]) -> int:
        """Returns the bytes that the row keeps in memory."""
        example, numbers = entry.example, []
        for image in found:
            numbers.append(self._scratch.number(image.key))
            if numbers[-1] == chunk.first_image + len(chunk.images):
                chunk.images.append(image)
                self._file_bytes += image.size
                self._watch_misses(entry, image, numbers[-1])
        meaning = example.kind if isinstance(example, RowError) else example[:2]
        content = msgpack.packb(meaning, unicode_errors="surrogatepass")
        if found and isinstance(example, Example):
            example = example._replace(
                images=tuple(each.content or "".join(each.locations[:1]) for each in found)
            )
        chunk.examples.append(example)
        chunk.numbers.append(numbers)
        chunk.row_hashes += xxhash.xxh3_64_digest(content)
        if chunk.origins and entry.row > 1:
            source, first, count = chunk.origins[-1]
            chunk.origins[-1] = source, first, count + 1
        else:
            chunk.origins.append((entry.source.name, entry.row, 1))
        return len(content)

    def _watch_misses(self, entry: Entry, image: Found, number: int) -> None:
        if image.error is not None and image.error.kind == MISSING and self._misses == number:
            self._misses += 1
            if self._misses == _MISSES_BEFORE_GIVING_UP:
                raise DataError(
                    f"{entry.source.name}, row {entry.row}: all of the first {self._misses} images are "
                    "missing, so --media-dir probably needs to name their folder. "
                    f"The last: {image.error.detail}."
                )


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
