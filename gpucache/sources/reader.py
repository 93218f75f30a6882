"""All the sources of a build as one stream of numbered rows."""

import functools
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpucache.errors import DataError, RowError
from gpucache.sources.example import Example
from gpucache.sources.keys import FIELDS
from gpucache.sources.names import normalise
from gpucache.sources.preferences import read_row
from gpucache.sources.schemas import NO_SCHEMA, Reading
from gpucache.sources.source import ReadOptions, Source

Converter = Callable[[Mapping[str, Any], Source], Reading]

_ROWS_BEFORE_GIVING_UP = 200


class ReadRow(NamedTuple):
    """A row that gives several examples comes once for each."""

    source: Source
    number: int  # counted from 1
    example: Example | RowError
    columns: Mapping[Any, Any] = {}  # to keep with the sample
    original: Mapping[Any, Any] = {}  # as its container gave it, unless options say how to read it


def read_by_schema(sources: Sequence[Source]) -> Iterator[ReadRow]:
    for source in sources:
        yield from read_source_by_schema(source)
    require_rows_and_columns(sources)


def read_source_by_schema(source: Source) -> Iterator[ReadRow]:
    """Also counts the keys that are ignored."""
    options = source.options

    @functools.lru_cache(maxsize=1024)
    def look_at(keys: tuple[Any, ...]) -> None:
        source.keys_seen.update((normalise(key), key) for key in keys)

    def convert(row: Mapping[str, Any], source: Source) -> Reading:
        if options.columns:
            look_at(tuple(row))
        reading = read_row(source.restored(row), options, source.notes)
        for key in reading.unread:
            source.count_ignored(str(key))
        return reading

    return _read_source(source, convert)


def require_rows_and_columns(sources: Sequence[Source]) -> None:
    """Once they have been read by schema. Each mapped column must exist somewhere."""
    _require_rows(sources)
    keys_seen = {name: key for source in sources for name, key in source.keys_seen.items()}
    mapped = sources[0].options.columns.items()
    if absent := [f"{name}={column}" for name, column in mapped if normalise(column) not in keys_seen]:
        files = sources[0].name
        if len(sources) > 1:
            files += " or the other files"
        raise DataError(
            f"No row of {files} has the column in --columns {','.join(absent)}. Correct it; "
            f"the rows have {list(keys_seen.values())[:20]}."
        )


def read_rows(sources: Sequence[Source], convert: Converter) -> Iterator[ReadRow]:
    """Every row, as examples or as the reason why it is none."""
    for source in sources:
        yield from _read_source(source, convert)
    _require_rows(sources)


def _require_rows(sources: Sequence[Source]) -> None:
    if not any(source.rows_read for source in sources):
        names = ", ".join(source.name for source in sources)
        raise DataError(f"{names} is empty: no rows and no keys were found. {_SCHEMA_ADVICE}")


def _read_source(source: Source, convert: Converter) -> Iterator[ReadRow]:
    """Raises if none of its rows, or of its first many, has a known schema."""
    first_keys: list[str] | None = None
    all_unknown = source.rows_read == 0
    is_read_as_it_is = not source.options.naming.names_any_key
    for number, row in enumerate(source.rows(), source.rows_read + 1):
        source.rows_read = number
        reading = row if isinstance(row, RowError) else _convert(row, source, number, convert)
        if number == 1:
            first_keys = list(row) if isinstance(row, Mapping) else []
        is_unknown = isinstance(reading, RowError) and reading.kind == NO_SCHEMA and reading is not row
        all_unknown = all_unknown and is_unknown
        if all_unknown and number == _ROWS_BEFORE_GIVING_UP:
            break
        if isinstance(reading, RowError):
            yield ReadRow(source, number, reading)
            continue
        assert not isinstance(row, RowError)
        for example in reading.examples:
            yield ReadRow(source, number, example, reading.columns, row if is_read_as_it_is else {})
    if all_unknown and first_keys is not None:
        raise _unknown_schema(source.name, first_keys, source.options)


def progress(sources: Sequence[Source]) -> float:
    done = sum(source.size * source.progress for source in sources)
    return done / max(1, sum(source.size for source in sources))


def _convert(row: Mapping[str, Any], source: Source, number: int, convert: Converter) -> Reading | RowError:
    try:
        return convert(row, source)
    except RowError as error:
        return RowError(error.kind, error.detail)  # without the traceback, which holds the whole row
    except DataError as error:
        raise DataError(f"{source.name}, row {number}: {error}") from None


_SCHEMA_ADVICE = (
    "A row needs messages, or a prompt and a response, or a text. Map other names with, for example, "
    f"--columns image=photo,prompt=q,response=a (the fields are {', '.join(FIELDS)}), or compose them with "
    "--prompt and --response. Test rows that have no answer need --unanswered."
)


def _unknown_schema(name: str, keys: list[str], options: ReadOptions) -> DataError:
    given = [f"--columns {dict(options.columns)}"] if options.columns else []
    given += [
        f"{each.option} {shlex.quote(each.text)}" for each in (options.prompt, options.response) if each
    ]
    mapped = f" with {' and '.join(given)}" if given else ""
    return DataError(f"{name}, row 1: no known schema has the keys {keys[:20]}{mapped}. {_SCHEMA_ADVICE}")
