"""A source that is one file: opened by content, unzipped and decoded as it streams."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from gpucache.errors import DataError, RowError
from gpucache.sources.source import WHOLE, Bounds, ReadOptions, Source, has_more_bytes
from gpucache.sources.storage import Storage, is_url

_HEAD_BYTES = 1 << 18
_MAGIC_BYTES = 8
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Bytes that do not decode become lone surrogates, so that only their rows are lost.
_UNDECODED = re.compile("[\udc80-\udcff]")


class FileSource(Source):
    # A worker reads a piece to its end, and keeps the rows on disk, before any of them is built.
    most_piece_bytes = 64 << 20

    def __init__(self, name: str, options: ReadOptions) -> None:
        self._storage = Storage(options.storage_options)
        self._stat = stat = self._storage.stat(name)
        # A worker may have another working folder.
        self.location = name if is_url(name) else str(Path(name).absolute())
        tidied = name if is_url(name) else os.path.abspath(name)
        stamp = f"{tidied} {stat.size} {stat.version}" if stat.version else None
        super().__init__(name, os.path.dirname(tidied), options, size=stat.size, stamp=stamp)

    def divide(self) -> list[Bounds]:
        return [WHOLE] if self.size <= self.most_piece_bytes else []

    def require_unchanged(self) -> None:
        with contextlib.suppress(OSError):
            if self._storage.stat(self.location) == self._stat:
                return
        raise DataError(f"{self.name} changed while it was being read. Run the same command again.")

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self._storage.open(self.location) as file:
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DataError(f"{self.name} cannot be read to its end: {error}. Copy it again.") from error

    @contextlib.contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        """The content, decompressed if need be."""
        with self.opened() as file:
            stream: Any = io.BufferedReader(Metered(file, self), _HEAD_BYTES)
            for magic, decompress in _COMPRESSIONS.items():
                if stream.peek(_MAGIC_BYTES).startswith(magic):
                    stream = io.BufferedReader(decompress(stream), _HEAD_BYTES)
            yield stream

    def is_compressed(self) -> bool:
        with self.opened() as file:
            return file.read(_MAGIC_BYTES).startswith(tuple(_COMPRESSIONS))

    def is_utf8(self) -> bool:
        return codecs.lookup(self._encoding).name in ("utf-8", "utf-8-sig")

    def head(self) -> bytes:
        with self.binary() as stream:
            return stream.read(_HEAD_BYTES)

    @contextlib.contextmanager
    def text(self) -> Iterator[TextIO]:
        """The content as text, with every kind of line end read as a newline."""
        encoding = self._encoding
        try:
            with self.binary() as stream:
                yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except UnicodeError as error:
            raise DataError(f"{self.name} is not {encoding} text ({error}). Give its --encoding.") from None

    def lines(self, stream: TextIO, most: int | None = None) -> Iterator[str | RowError]:
        """Each line, or an error in place of one that has more bytes than a row may, or than `most`."""
        most = most or self.options.max_row_bytes
        while line := stream.readline(most + 1):
            if len(line) <= most or line.endswith("\n"):
                is_too_long = has_more_bytes(line, most + line.endswith("\n"))
                yield self.options.row_too_long() if is_too_long else line
                continue
            while (rest := stream.readline(1 << 20)) and not rest.endswith("\n"):
                pass
            yield self.options.row_too_long()

    @functools.cached_property
    def _encoding(self) -> str:
        head = self.head()
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                return encoding
        if self.options.encoding:
            return self.options.encoding
        # In UTF-16 every ASCII character has a zero byte, always on the same side.
        start = head[:512]
        even_zeros, odd_zeros = start[0::2].count(0), start[1::2].count(0)
        if max(even_zeros, odd_zeros) > 4 * min(even_zeros, odd_zeros) + len(start) // 16:
            return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
        self._require_utf8(head)
        return "utf-8"

    def _require_utf8(self, head: bytes) -> None:
        """Tell a file in another encoding from a UTF-8 file with one spoiled line."""
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
        if head.isascii() or not _UNDECODED.search(text):
            return
        lines = text.splitlines()
        spoiled = [number for number, line in enumerate(lines, 1) if _UNDECODED.search(line)]
        if len(spoiled) >= min(2, len(lines)):
            undecoded = len(_UNDECODED.findall(text))
            beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
            if undecoded * 2 > beyond_ascii - undecoded:
                raise DataError(
                    f"{self.name}, line {spoiled[0]}: the file is not UTF-8. Give its encoding, such as "
                    "--encoding gbk or --encoding cp1252."
                )


class Metered(io.RawIOBase):
    """Reports the share of a file that has been read, whatever is layered on top. It may end early."""

    def __init__(self, file: BinaryIO, source: Source, position: int = 0, end: int | None = None) -> None:
        self._file = file
        self._source = source
        self._position = position
        self._end = end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wanted = len(buffer) if self._end is None else min(len(buffer), self._end - self._position)
        try:
            content = self._file.read(wanted)
        except Exception as error:  # each file system raises its own client's errors
            raise OSError(str(error) or type(error).__name__) from error
        buffer[: len(content)] = content
        self._position += len(content)
        self._source.progress = min(1.0, self._position / max(1, self._source.size))
        return len(content)
