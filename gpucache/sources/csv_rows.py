"""CSV and TSV as spreadsheets save them: any usual separator, a title above the header, empty rows."""

import csv
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TextIO

from gpucache.errors import DataError, RowError
from gpucache.sources.file_source import FileSource
from gpucache.sources.keys import is_field, looks_like_row
from gpucache.sources.names import normalise
from gpucache.sources.source import ReadOptions, Row, has_more_bytes
from gpucache.sources.values import listed

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30
_MAY_BE_LISTS = ("answer", "answers", "caption", "captions", "context")


class _Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    names: list[str]


class CsvSource(FileSource):
    def rows(self) -> Iterator[Row]:
        # The limit is the whole process's, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), self._most_held))
        with self.text() as text:
            lines = self._whole_lines(text)
            top = list(itertools.islice(lines, _TITLE_LINES))
            if not any(map(str.strip, top)):
                return
            skipped, separator, header = self._find_header(top)
            # A header that has a space after every separator shows that the cells have one too.
            _, *later_names = top[skipped - 1].split(separator)
            is_spaced = (
                separator != "\t" and len(header) > 1 and all(name.startswith(" ") for name in later_names)
            )
            reader = csv.reader(
                itertools.chain(top[skipped:], lines),
                delimiter=separator,
                skipinitialspace=is_spaced,
                strict=True,
            )
            while True:
                line = skipped + reader.line_num + 1
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    remedy = "quote the whole cell and double the quotes in it"
                    if skipped + reader.line_num > line:  # it has swallowed rows that cannot be counted
                        raise DataError(f"{self.name}, line {line}: {error}; {remedy}.") from None
                    yield RowError("broken CSV", f"line {line}: {error}; {remedy}")
                    continue
                is_header_again = [cell.strip("\ufeff ") for cell in cells] == header  # as in joined files
                if has_more_bytes(separator.join(cells), self.options.max_row_bytes):
                    yield self.options.row_too_long()
                elif any(map(str.strip, cells)) and not is_header_again:
                    yield _as_row(header, cells, line)

    @property
    def _most_held(self) -> int:
        """Only parsing finds where a row ends, so one that is too long even for that stops the build."""
        return 2 * max(self.options.max_row_bytes, ReadOptions.max_row_bytes)

    def restored(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """A cell can only spell a list. It is taken for one where a list of texts is usual."""
        lists = {}
        for name, cell in row.items():
            if cell and cell.startswith(("['", '["')) and normalise(name) in _MAY_BE_LISTS:
                entries = listed(cell)
                if entries and all(type(entry) is str for entry in entries):
                    lists[name] = entries
        return {**row, **lists} if lists else row

    def _whole_lines(self, text: TextIO) -> Iterator[str]:
        for number, line in enumerate(self.lines(text, self._most_held), 1):
            if isinstance(line, RowError):
                raise DataError(f"{self.name}, line {number}: {line}.")
            yield line

    def _find_header(self, top: list[str]) -> _Header:
        candidates = [
            _Header(number, separator, _cells(line, separator))
            for number, line in enumerate(top, 1)
            for separator in _SEPARATORS
        ]
        known = [header for header in candidates if looks_like_row(dict.fromkeys(header.names), self.options)]
        if not known:  # the widest line, for the message that shows which keys were found
            return max(candidates, key=_width)
        # A title such as "Text" names one column, where the header below it names more.
        first = known[0]
        if _width(first) > 1:
            known = [header for header in known if header.line == first.line]
        header = max(known, key=_width)
        for name in header.names:
            if header.names.count(name) > 1 and is_field(name, self.options):
                raise DataError(
                    f"{self.name}, line {header.line}: two columns are named {name!r}. Rename one."
                )
        return header


def _width(header: _Header) -> int:
    return sum(1 for name in header.names if name)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [
            cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
    except csv.Error:
        return []


def _as_row(header: list[str], cells: list[str], line: int) -> Row:
    if any(map(str.strip, cells[len(header) :])):
        detail = (
            f"line {line} has {len(cells)} cells under {len(header)} names; "
            "quote cells that hold the separator"
        )
        return RowError("broken CSV", detail)
    return dict(itertools.zip_longest(header, cells[: len(header)]))
