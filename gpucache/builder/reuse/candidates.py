"""Finds the parts of unfinished builds, and of the published cache unless it is being overwritten."""

from typing import NamedTuple

from gpucache.builder.job import Job
from gpucache.builder.reuse.freshness import rows_are_gone
from gpucache.errors import CacheError
from gpucache.store.manifest import Manifest
from gpucache.store.parts import parts_by_first_row, read_part


class Candidate(NamedTuple):
    name: str
    rows: int
    published: bool  # so a chunk that contradicts it makes the cache stale


class Candidates:
    def __init__(
        self, job: Job, provenance: str, old: Manifest | None, *, resume: bool, is_new: bool
    ) -> None:
        """`is_new` says that another process has only just published `old`, so that it may be reused."""
        self._job = job
        self._provenance = provenance
        self._published = {file.name for file in old.parts} if old else set()
        if job.overwrite and is_new:
            self._published = set()
        self._names = parts_by_first_row(job.out) if resume else {}

    def at(self, first_row: int) -> list[Candidate]:
        """The parts that begin at this row, the published one first. Cut the chunk to the first's size."""
        candidates: list[Candidate] = []
        for name in self._names.get(first_row, ()):
            if name not in self._published:
                if rows := self._usable_rows(name):
                    candidates.append(Candidate(name, rows, published=False))
            elif not self._job.overwrite:
                candidates.insert(0, Candidate(name, len(read_part(self._job.out, name)), published=True))
        return candidates

    def require_end_at(self, rows: int) -> None:
        """A published part that begins after the last row means that rows were deleted."""
        for candidate in self.at(rows):
            if candidate.published:
                raise rows_are_gone(self._job, read_part(self._job.out, candidate.name), rows_left=0)

    def _usable_rows(self, name: str) -> int:
        try:
            part = read_part(self._job.out, name)
        except CacheError:  # a kill may have cut it short
            return 0
        # Without columns its records are an earlier release's.
        return len(part) if part.provenance == self._provenance and part.columns is not None else 0
