"""What a build reads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpucache.sources.reader import ReadRow
from gpucache.sources.source import Source
from gpucache.store.cache import Cache


class Inputs(NamedTuple):
    sources: Sequence[Source]
    rows: Iterator[ReadRow]  # of them all, as this process reads them
    caches: Sequence[Cache] = ()  # those among the sources
    is_by_schema: bool = False  # the rows are `read_by_schema(sources)`, so workers may read them instead
