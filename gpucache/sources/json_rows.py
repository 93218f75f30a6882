"""JSON Lines, a JSON array, or an array under one top-level key, told apart by content."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.file_source import FileSource
from gpucache.sources.json_stream import DECODER, JsonStream, exceeds_depth, too_deep
from gpucache.sources.schemas import is_field, looks_like_row
from gpucache.sources.source import ReadOptions, Row

_LINES_SNIFFED = 8


class JsonSource(FileSource):
    def rows(self) -> Iterator[Row]:
        if self._is_json_lines():
            yield from self._line_rows()
            return
        with self.text() as text:
            stream = JsonStream(text, self.name, self.options)
            for value in self._document_values(stream):
                yield as_row(value)
                stream.rows += 1

    def _is_json_lines(self) -> bool:
        with self.text() as text:
            lines = (line for line in self.lines(text) if isinstance(line, RowError) or line.strip())
            first = next(lines, "")
            if isinstance(first, str) and (first.lstrip().startswith("[") or first.strip() == "{"):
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
        with self.text() as text:
            for number, line in enumerate(self.lines(text), 1):
                if isinstance(line, str) and line.isspace():
                    continue
                row = line if isinstance(line, RowError) else parse_row(line, self.options)
                if isinstance(row, RowError):
                    yield RowError(row.kind, f"line {number}: {row.detail}")
                else:
                    yield row

    def _document_values(self, stream: JsonStream) -> Iterator[Any]:
        if stream.peek() == "{" and self._wraps_rows():
            yield from self._wrapped_values(stream)
        while character := stream.peek():
            if character == "[":
                yield from stream.elements()
            elif character == "{":
                yield stream.value()
            else:
                raise stream.fault("expected an array or an object")

    def _wraps_rows(self) -> bool:
        with self.text() as text:
            return any(True for _ in self._wrapped_values(JsonStream(text, self.name, self.options)))

    def _wrapped_values(self, stream: JsonStream) -> Iterator[Any]:
        found = None
        for key in stream.keys():  # noqa: SIM118
            if stream.peek() != "[":
                stream.value()
                continue
            values = stream.elements()
            first = list(itertools.islice(values, _LINES_SNIFFED))
            nested_in_row = is_field(key, self.options) and any(_is_turn(value) for value in first)
            if nested_in_row or not any(looks_like_row(value, self.options) for value in first):
                for _ in values:
                    pass
            elif found is None:
                found = key
                yield from itertools.chain(first, values)
            else:
                raise stream.fault(f"both {found!r} and {key!r} hold rows; save each in a file of its own")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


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
    return RowError(
        "not an object", f"found {str(value)[:60]!r}; each row must be an object with named fields"
    )
