"""All the sources of a build as one stream of numbered rows."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpucache.errors import DataError, RowError
from gpucache.sources.example import Example
from gpucache.sources.schemas import FIELDS, NO_SCHEMA, fields_of, ignored_keys, to_example
from gpucache.sources.source import ReadOptions, Source

Converter = Callable[[Mapping[str, Any], Source], Example]

_ROWS_BEFORE_GIVING_UP = 200
_MOST_IGNORED_KEYS = 12


class ReadRow(NamedTuple):
    source: Source
    number: int  # counted from 1
    example: Example | RowError


def read_by_schema(sources: Sequence[Source]) -> Iterator[ReadRow]:
    """Also counts the keys that are ignored, and insists that each mapped column exists somewhere."""
    options = sources[0].options
    fields_seen = set[str]()

    @functools.lru_cache(maxsize=1024)
    def look_at(keys: tuple[Any, ...]) -> list[str]:
        fields_seen.update(fields_of(keys, options))
        return ignored_keys(keys, options)

    def convert(row: Mapping[str, Any], source: Source) -> Example:
        for key in look_at(tuple(row)):
            if key in source.ignored or len(source.ignored) < _MOST_IGNORED_KEYS:
                source.ignored[key] += 1
        return to_example(row, options)

    yield from read_rows(sources, convert)
    if absent := [f"{name}={column}" for name, column in options.columns.items() if name not in fields_seen]:
        files = sources[0].name
        if len(sources) > 1:
            files += " or the other files"
        raise DataError(
            f"No row of {files} has the column in --columns {','.join(absent)}. Correct it; "
            f"the keys that nothing reads are {list(sources[0].ignored)}."
        )


def read_rows(sources: Sequence[Source], convert: Converter) -> Iterator[ReadRow]:
    """Every row, as an example or as the reason why it is none."""
    is_empty = True
    for source in sources:
        for row in _read_source(source, convert):
            is_empty = False
            yield row
    if is_empty:
        names = ", ".join(source.name for source in sources)
        raise DataError(f"{names} is empty: no rows and no keys were found. {_SCHEMA_ADVICE}")


def _read_source(source: Source, convert: Converter) -> Iterator[ReadRow]:
    """Raises if none of its rows, or of its first many, has a known schema."""
    first_keys: list[str] | None = None
    all_unknown = True
    for number, row in enumerate(source.rows(), 1):
        example = row if isinstance(row, RowError) else _convert(row, source, convert)
        if number == 1:
            first_keys = list(row) if isinstance(row, Mapping) else []
        all_unknown = all_unknown and isinstance(example, RowError) and example.kind == NO_SCHEMA
        if all_unknown and number == _ROWS_BEFORE_GIVING_UP:
            break
        yield ReadRow(source, number, example)
    if all_unknown and first_keys is not None:
        raise _unknown_schema(source.name, first_keys, source.options)


def progress(sources: Sequence[Source]) -> float:
    done = sum(source.size * source.progress for source in sources)
    return done / max(1, sum(source.size for source in sources))


def _convert(row: Mapping[str, Any], source: Source, convert: Converter) -> Example | RowError:
    try:
        return convert(row, source)
    except RowError as error:
        return RowError(error.kind, error.detail)  # without the traceback, which holds the whole row


_SCHEMA_ADVICE = (
    "A row needs messages, or a prompt and a response, or a text. Map other names with, for example, "
    f"--columns image=photo,prompt=q,response=a (the fields are {', '.join(FIELDS)})."
)


def _unknown_schema(name: str, keys: list[str], options: ReadOptions) -> DataError:
    mapped = f" with --columns {dict(options.columns)}" if options.columns else ""
    return DataError(f"{name}, row 1: no known schema has the keys {keys[:20]}{mapped}. {_SCHEMA_ADVICE}")
