"""JSON Lines, a JSON array, or rows inside one object, told apart by content."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucache.errors import DataError, RowError
from gpucache.sources.json_stream import DECODER, JsonStream, exceeds_depth, too_deep
from gpucache.sources.json_wrappers import (
    array_rows,
    has_images_of_its_own,
    image_files,
    is_keyed_by_ids,
    keyed_rows,
)
from gpucache.sources.line_source import LineError, LineSource
from gpucache.sources.messages import as_messages
from gpucache.sources.source import WHOLE, ReadOptions, Row

T = TypeVar("T")

_LINES_SNIFFED = 8
_LARGEST_LONE_ROW = 1 << 20  # bytes of a file that is parsed whole to see whether it is one row
_FIRST_MESSAGE = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"')


class JsonSource(LineSource):
    def rows(self) -> Iterator[Row]:
        if self.bounds != WHOLE or self.has_a_row_on_each_line():
            yield from self._line_rows()
            return
        with self.text() as text:
            stream = JsonStream(text, self.name, self.options)
            for value in self._document_values(stream):
                yield as_row(value)
                stream.rows += 1

    def has_a_row_on_each_line(self) -> bool:
        with self.text() as text:
            lines = (line for line in self.lines(text) if isinstance(line, RowError) or line.strip())
            first = next(lines, "")
            if isinstance(first, str) and first.lstrip().startswith("["):
                return _is_conversation(first, self.options)
            if isinstance(first, str) and first.strip() == "{":
                return False
            if isinstance(first, str) and not isinstance(parse_row(first, self.options), RowError):
                return next(lines, None) is not None
            # The first line is broken, or is the start of one big object.
            return any(
                isinstance(line, str)
                and line[0] == "{"
                and not isinstance(parse_row(line, self.options), RowError)
                for line in itertools.islice(lines, _LINES_SNIFFED)
            )

    def _line_rows(self) -> Iterator[Row]:
        for line in self.counted_lines():
            if isinstance(line, str) and line.isspace():
                continue
            row = line if isinstance(line, RowError) else parse_row(line, self.options)
            yield LineError(row.kind, row.detail, self.lines_read) if isinstance(row, RowError) else row

    def _document_values(self, stream: JsonStream) -> Iterator[Any]:
        if stream.peek() == "{":
            yield from self._wrapped_values(stream)
        while character := stream.peek():
            if character == "[":
                yield from stream.elements()
            elif character == "{":
                yield stream.value()
            else:
                raise stream.fault("expected an array or an object")

    def _wrapped_values(self, stream: JsonStream) -> Iterator[Any]:
        """Leaves the stream where it is if the object is a row itself."""
        if self.size <= _LARGEST_LONE_ROW and has_images_of_its_own(self._look(_lone_value), self.options):
            return
        if self._look(lambda ahead: is_keyed_by_ids(ahead, self.options)):
            yield from keyed_rows(stream)
            return
        first = self._look(lambda ahead: next(array_rows(ahead, self.options), None))
        if first is None:
            return
        files = self._look(image_files) if isinstance(first, dict) and "image_id" in first else {}
        for row in array_rows(stream, self.options):
            if files and isinstance(row, dict):
                row.setdefault("file_name", files.get(str(row.get("image_id"))))
            yield row

    def _look(self, question: Callable[[JsonStream], T]) -> T:
        """Asks it of the file from its start, in a stream of its own."""
        with self.text() as text:
            return question(JsonStream(text, self.name, self.options))


def _lone_value(stream: JsonStream) -> Any:
    try:
        return stream.value()
    except DataError:  # reading it in earnest says where
        return None


def _is_conversation(line: str, options: ReadOptions) -> bool:
    """Whether it is a bare list of messages, and not the start of an array of rows."""
    return _FIRST_MESSAGE.match(line) is not None and not isinstance(parse_row(line, options), RowError)


def parse_row(text: str, options: ReadOptions) -> Row:
    """One row from the JSON text of an object."""
    if exceeds_depth(text, options.max_json_depth):
        return too_deep(options)
    try:
        return as_row(DECODER.decode(text.lstrip("\ufeff").rstrip().removesuffix(",")))
    except RecursionError:
        return too_deep(options)
    except json.JSONDecodeError as error:
        return RowError("broken JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}; repair it")


def as_row(value: Any) -> Row:
    if isinstance(value, dict | RowError):
        return value
    if isinstance(value, list | tuple) and as_messages(value):
        return {"messages": value}
    return RowError(
        "not an object", f"found {str(value)[:60]!r}; each row must be an object with named fields"
    )
