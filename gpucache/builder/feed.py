"""The bundles of all sources in their order, read by workers where a source can be divided."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpucache.builder.job import Job
from gpucache.builder.read.bundles import Bundle, bundled
from gpucache.builder.read.inputs import Inputs
from gpucache.builder.read.media import MediaFinder
from gpucache.builder.read.pieces import ReadPiece
from gpucache.builder.workers.interrupts import wait_for
from gpucache.builder.workers.worker import Executor, Worker
from gpucache.errors import DataError
from gpucache.sources.reader import ReadRow, progress, read_source_by_schema, require_rows_and_columns
from gpucache.sources.source import WHOLE, Bounds, Source

logger = logging.getLogger("gpucache")

_BUNDLE_ROWS = 512  # of those that are read here: few, because the workers wait for them


class _Planned(NamedTuple):
    source: Source
    bounds: Bounds
    reading: Future[ReadPiece] | None  # None if the source cannot be divided


class _Spill(NamedTuple):
    path: Path
    end_row: int  # among all rows of all sources


class Feed:
    def __init__(self, job: Job, inputs: Inputs, executor: Executor) -> None:
        self._inputs = inputs
        self._executor = executor
        self._finder = MediaFinder(job)
        self._spills: collections.deque[_Spill] = collections.deque()
        self._taken_over: set[Source] = set()  # from the workers
        self._rows = 0

    def bundles(self) -> Iterator[Bundle]:
        if self._inputs.is_by_schema and self._executor.workers > 1:
            pieces = ((source, bounds) for source in self._inputs.sources for bounds in _pieces_of(source))
            first_two = list(itertools.islice(pieces, 2))
            if len(first_two) == 2:  # a lone piece would keep all other workers waiting
                return self._read_in_pieces(itertools.chain(first_two, pieces))
        return self._read_here(self._inputs.rows)

    def expected_rows(self) -> int | None:
        share = progress(self._inputs.sources)
        return round(self._rows / share) if share else None

    def release(self, rows: int) -> None:
        """So many rows, from the first on, have been built."""
        while self._spills and self._spills[0].end_row <= rows:
            self._spills.popleft().path.unlink(missing_ok=True)

    def _read_here(self, rows: Iterator[ReadRow]) -> Iterator[Bundle]:
        for bundle in bundled(rows, self._finder, _BUNDLE_ROWS):
            self._rows += len(bundle.rows)
            yield bundle

    def _read_in_pieces(self, pieces: Iterator[tuple[Source, Bounds | None]]) -> Iterator[Bundle]:
        for source in self._inputs.sources:
            source.reset_counts()  # of the first rows, which were read to choose the recipe
        planned = (self._plan(source, bounds) for source, bounds in pieces if source not in self._taken_over)
        ahead = collections.deque(itertools.islice(planned, self._executor.workers))
        while ahead:
            source, bounds, reading = ahead.popleft()
            ahead.extend(itertools.islice(planned, 1))
            if source in self._taken_over:
                continue
            if piece := _result_of(reading, source):
                yield from self._placed(piece, source)
            else:
                yield from self._take_over(source, bounds.start)
        require_rows_and_columns(self._inputs.sources)

    def _plan(self, source: Source, bounds: Bounds | None) -> _Planned:
        if bounds is None:
            return _Planned(source, WHOLE, None)
        return _Planned(
            source, bounds, self._executor.submit(partial(Worker.read, piece=source.piece(bounds)))
        )

    def _placed(self, piece: ReadPiece, source: Source) -> Iterator[Bundle]:
        rows_before, lines_before = source.rows_read, source.lines_read
        source.absorb(piece.source)
        self._rows += sum(len(bundle.rows) for bundle in piece.bundles)
        self._spills.append(_Spill(piece.spill, self._rows))
        for bundle in piece.bundles:
            packed = dataclasses.replace(bundle.packed, rows_before=rows_before, lines_before=lines_before)
            yield bundle._replace(packed=packed)

    def _take_over(self, source: Source, start: int) -> Iterator[Bundle]:
        self._taken_over.add(source)
        if start:
            source.require_unchanged()
        source.bounds = Bounds(start, None)
        return self._read_here(read_source_by_schema(source))


def _pieces_of(source: Source) -> list[Bounds] | list[None]:
    try:
        return source.divide() or [None]
    except DataError:  # it is raised again in its turn
        return [None]


def _result_of(reading: Future[ReadPiece] | None, source: Source) -> ReadPiece | None:
    """None if the coordinator has to read on from this piece.

    It then meets a fault in the data again, and knows its row's number. Or the fault was the worker's alone,
    as when a node does not see the file.
    """
    if reading is None:
        return None
    wait_for(reading)
    try:
        return reading.result()
    except Exception as error:
        logger.info("A worker could not read %s (%r), so this process reads the rest.", source.name, error)
        return None
