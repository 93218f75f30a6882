"""A file with a row on each line, which can be read from the middle."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from gpucache._numbers import clamp
from gpucache.errors import RowError
from gpucache.sources.file_source import FileSource, Metered
from gpucache.sources.source import PIECES_WANTED, WHOLE, Bounds, bounds_from
from gpucache.sources.storage import is_url

_PIECE_BYTES = 64 << 10, 2 << 20
_REMOTE_PIECE_BYTES = 32 << 20  # a store is read in blocks of a quarter of this
_BLOCK_BYTES = 1 << 16


class LineError(RowError):
    """It keeps its line's number apart, because a piece does not know how many lines come before it."""

    def __init__(self, kind: str, reason: str, line: int) -> None:
        super().__init__(kind, f"line {line}: {reason}")
        self.reason = reason
        self.line = line


class LineSource(FileSource):
    """Its bounds count bytes, and a piece has the lines that begin within them."""

    def divide(self) -> list[Bounds]:
        piece_bytes = clamp(self.size // PIECES_WANTED, *_PIECE_BYTES)
        if is_url(self.name):
            piece_bytes = _REMOTE_PIECE_BYTES
        if self.size > piece_bytes and self._can_be_entered_anywhere() and self.has_a_row_on_each_line():
            return bounds_from(range(0, self.size, piece_bytes))
        return super().divide()

    def has_a_row_on_each_line(self) -> bool:
        return True

    def counted_lines(self) -> Iterator[str | RowError]:
        """While one is being looked at, `lines_read` is its number."""
        with self.text() if self.bounds == WHOLE else self._text_within_bounds() as text:
            for line in self.lines(text):
                self.lines_read += 1
                yield line

    def _can_be_entered_anywhere(self) -> bool:
        """In UTF-8 a newline's byte is part of no other character. A web server may not serve ranges."""
        return not self.location.startswith("http") and not self.is_compressed() and self.is_utf8()

    @contextlib.contextmanager
    def _text_within_bounds(self) -> Iterator[TextIO]:
        start, stop = self.bounds
        with self.opened() as file:
            begin = _next_line_start(file, start, give_up_at=stop)
            if stop is None:
                end = None
            elif begin >= stop:
                end = begin
            else:
                end = _next_line_start(file, stop, give_up_at=None)
            file.seek(begin)
            stream = io.BufferedReader(Metered(file, self, begin, end), _BLOCK_BYTES)
            yield io.TextIOWrapper(stream, "utf-8" if start else "utf-8-sig", errors="surrogateescape")


def _next_line_start(file: BinaryIO, position: int, give_up_at: int | None) -> int:
    """The first at or after `position`. Failing that, the file's end or a place beyond `give_up_at`."""
    if position == 0:
        return 0
    position -= 1
    file.seek(position)
    while (give_up_at is None or position < give_up_at) and (block := file.read(_BLOCK_BYTES)):
        if (place := block.find(b"\n")) >= 0:
            return position + place + 1
        position += len(block)
    return position
