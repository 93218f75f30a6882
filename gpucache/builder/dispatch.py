"""Hands the chunks to the workers, and collects their parts."""

import queue
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, NoReturn

from tqdm import tqdm

from gpucache._text import human_bytes
from gpucache.builder.feed import Feed
from gpucache.builder.job import Job
from gpucache.builder.read.checks import Checks
from gpucache.builder.read.chunker import Chunker
from gpucache.builder.read.chunks import PackedChunk
from gpucache.builder.read.inputs import Inputs
from gpucache.builder.reuse.candidates import Candidate, Candidates
from gpucache.builder.workers.interrupts import uninterrupted, wait_for
from gpucache.builder.workers.worker import Assignment, Executor, Outcome, Worker
from gpucache.store.files import File


class Built(NamedTuple):
    parts: list[File]
    images: int
    was_checked: bool  # False if every chunk was found done


class _Running(NamedTuple):
    rows: range
    checks: Checks  # that it is sure to try


def build_parts(job: Job, inputs: Inputs, candidates: Candidates, executor: Executor) -> Built:
    feed = Feed(job, inputs, executor)
    chunker = Chunker(feed.bundles(), job.out)
    with tqdm(desc="Building", unit=" rows", smoothing=0.1, disable=job.quiet) as bar:
        dispatcher = _Dispatcher(executor, bar)
        try:
            while True:
                earlier = candidates.at(chunker.rows)
                chunk = chunker.take(earlier[0].rows if earlier else None)
                if not chunk:
                    break
                bar.total = feed.expected_rows()
                dispatcher.submit(chunk, earlier)
                dispatcher.collect(most_running=executor.workers)
                feed.release(dispatcher.first_unfinished_row(default=chunker.rows))
            bar.total = chunker.rows
            dispatcher.collect(most_running=0)
        except Exception:
            dispatcher.raise_earliest_error()
            raise
    candidates.require_end_at(chunker.rows)
    return Built(dispatcher.parts(), chunker.images, was_checked=Checks.BASICS in dispatcher.checked)


class _Dispatcher:
    def __init__(self, executor: Executor, bar: "tqdm[NoReturn]") -> None:
        self._executor = executor
        self._bar = bar
        self._parts: dict[int, File] = {}  # by first row
        self._running: dict[Future[Outcome], _Running] = {}  # in the order of their rows
        self._finished: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()
        self.checked = Checks.NONE
        self._measured_rows = self._image_bytes = 0

    def submit(self, chunk: PackedChunk, candidates: list[Candidate]) -> None:
        checks = (Checks.BASICS | chunk.details).without(self.checked)
        if checks:
            for running in self._running.values():
                checks = checks.without(running.checks)
        future = self._executor.submit(
            partial(Worker.take_on, assignment=Assignment(chunk, candidates, checks))
        )
        rows = range(chunk.first_row, chunk.first_row + len(chunk))
        # A chunk that is found done is not checked.
        self._running[future] = _Running(rows, Checks.NONE if candidates else checks)
        with uninterrupted():
            future.add_done_callback(self._finished.put)

    def collect(self, most_running: int) -> None:
        while len(self._running) > most_running or not self._finished.empty():
            future = self._finished.get()
            outcome = future.result()
            rows = self._running.pop(future).rows
            self._parts[rows.start] = outcome.part
            self.checked |= outcome.checked
            if outcome.image_bytes is not None:
                self._show_expected_size(len(rows), outcome.image_bytes)
            self._bar.update(len(rows))

    def _show_expected_size(self, rows: int, image_bytes: int) -> None:
        """So that a build that would fill the disk can be stopped early."""
        self._measured_rows += rows
        self._image_bytes += image_bytes
        if self._image_bytes and not self._bar.disable:
            expected = (
                self._image_bytes * max(self._bar.total or 0, self._measured_rows) // self._measured_rows
            )
            self._bar.set_postfix_str(f"needs {human_bytes(expected)}", refresh=False)

    def raise_earliest_error(self) -> None:
        """So that what a build says does not depend on which worker was quickest."""
        for future in self._running:
            wait_for(future)
            if error := future.exception():
                raise error from error.__cause__

    def first_unfinished_row(self, default: int) -> int:
        return next((running.rows.start for running in self._running.values()), default)

    def parts(self) -> list[File]:
        return [self._parts[first_row] for first_row in sorted(self._parts)]
