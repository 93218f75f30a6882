"""Reads JSON values one at a time from a text stream of any size.

It is the standard library's C scanner on a sliding buffer. Unlike an event parser, that gives the line and
column of a fault, accepts the NaN that Python writes, and can refuse a huge row before holding it.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gpucache.errors import DataError, RowError
from gpucache.sources.json_skip import ValueEnd
from gpucache.sources.source import ReadOptions, has_more_bytes


class JsonNumber(str):
    """A number as it was spelled, because an answer of 3.10 is not 3.1."""

    __slots__ = ()


DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=lambda _: None, strict=False
)

_SPACE = re.compile(r"[\s\ufeff]*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')  # or what is left of one, so that none is scanned twice
_BRACKET = re.compile(r"[][{}]")
_READ_CHARS = 1 << 18


def too_deep(options: ReadOptions) -> RowError:
    return RowError("row nested too deeply", f"over {options.max_json_depth} levels; raise --max-json-depth")


def exceeds_depth(text: str, most: int) -> bool:
    if text.count("[") + text.count("{") <= most:
        return False
    depth = 0
    for bracket in _BRACKET.findall(_STRING.sub("", text)):
        depth += 1 if bracket in "[{" else -1
        if depth > most:
            return True
    return False


class JsonStream:
    def __init__(self, stream: TextIO, name: str, options: ReadOptions) -> None:
        self._stream = stream
        self._name = name
        self._options = options
        self._buffer = ""
        self._at = 0
        self._line = self._column = 1  # of the buffer's start
        self.rows = 0  # counted by the caller, for messages

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._at = space.end()
            if self._at < len(self._buffer) or not self._refill(_READ_CHARS):
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def expect(self, character: str) -> None:
        if not self.skip(character):
            raise self.fault(f"expected {character!r}" if self.peek() else "the file breaks off")

    def value(self) -> Any:
        """The next value, or a RowError in place of one that is past a limit."""
        if not self.peek():
            raise self.fault("the file breaks off")
        while True:
            held = len(self._buffer) - self._at
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                return self._skipped(too_deep(self._options))
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_off and held > self._options.max_row_bytes:
                    return self._skipped(self._options.row_too_long())
                position = error.pos
                # The buffer doubles, so that a long row is parsed only a few times, but stays near the limit.
                wanted = max(_READ_CHARS, min(held, self._options.max_row_bytes - held))
                if cut_off and self._refill(wanted):
                    continue
                raise self.fault(error.msg.removesuffix(" at"), position) from None
            # A number that ends with the buffer may go on after it.
            if end < len(self._buffer) - 2 or not self._refill(_READ_CHARS):
                break
        text = self._buffer[self._at : end]
        self._at = end
        if has_more_bytes(text, self._options.max_row_bytes):
            return self._options.row_too_long()
        return too_deep(self._options) if exceeds_depth(text, self._options.max_json_depth) else value

    def _skipped(self, reason: RowError) -> RowError:
        """Passes over the next value, however large."""
        never_ends = self.fault(f"{reason}. It also does not end")
        end_finder = ValueEnd()
        while True:
            piece = self._buffer[self._at : self._at + _READ_CHARS]
            end = end_finder.find(piece) if piece else None
            self._at += len(piece) if end is None else end
            if end is not None:
                return reason
            if not piece and not self._refill(_READ_CHARS):
                raise never_ends

    def elements(self) -> Iterator[Any]:
        self.expect("[")
        for _ in self._until("]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of an object. The caller consumes each one's value."""
        self.expect("{")
        for _ in self._until("}"):
            if self.peek() != '"':
                self.expect('"')
            key = self.value()
            self.expect(":")
            yield str(key)

    def _until(self, closer: str) -> Iterator[None]:
        while not self.skip(closer):  # also after a trailing comma
            yield
            if self.peek() != closer:
                self.expect(",")

    def fault(self, problem: str, position: int | None = None) -> DataError:
        line, column = self._place(self._at if position is None else position)
        return DataError(
            f"{self._name}, line {line}, column {column} (row {self.rows + 1}): {problem}. "
            "Repair the JSON there and run the same command again."
        )

    def _place(self, position: int) -> tuple[int, int]:
        newlines = self._buffer.count("\n", 0, position)
        if newlines == 0:
            return self._line, self._column + position
        return self._line + newlines, position - self._buffer.rfind("\n", 0, position)

    def _refill(self, characters: int) -> bool:
        more = self._stream.read(characters)
        if more:
            self._line, self._column = self._place(self._at)
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)
