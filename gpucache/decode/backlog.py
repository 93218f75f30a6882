"""Lets the batches that wait for a serial backend share one call of it, much of whose cost is fixed."""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpucache.decode.backends.protocol import Backend, RunImages, Views

# With more, little is saved, and the first batch only waits longer.
_MOST_IMAGES_TOGETHER = 64


@dataclass
class _Batch:
    runs: Sequence[RunImages]
    image_count: int
    decoded: list[Views] | None = None


class Backlog:
    """No batch waits for company: it takes along only those that have been added by its turn."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Weak, so that a batch whose work is cancelled is forgotten.
        self._waiting: collections.deque[weakref.ref[_Batch]] = collections.deque()

    def add(self, runs: Sequence[RunImages]) -> Callable[[], list[Views]]:
        """What decodes these runs. Any thread may add, but all the decoding must be on one."""
        batch = _Batch(runs, image_count=sum(map(len, runs)))
        self._waiting.append(weakref.ref(batch))
        return functools.partial(self._decode, batch)

    def _decode(self, batch: _Batch) -> list[Views]:
        if batch.decoded is None and (company := self._take_company(batch)):
            # After an error each batch is decoded alone, so that only the one at fault raises it.
            with contextlib.suppress(Exception):
                self._decode_together([batch, *company])
        if batch.decoded is None:
            batch.decoded = self._backend.decode(batch.runs)
        return batch.decoded

    def _take_company(self, batch: _Batch) -> list[_Batch]:
        company = []
        room = _MOST_IMAGES_TOGETHER - batch.image_count
        while self._waiting:
            other = self._waiting[0]()
            if other is not None and other is not batch and other.decoded is None:
                if other.image_count > room:
                    break
                company.append(other)
                room -= other.image_count
            self._waiting.popleft()
        return company

    def _decode_together(self, batches: Sequence[_Batch]) -> None:
        decoded = iter(self._backend.decode([run for batch in batches for run in batch.runs]))
        for batch in batches:
            batch.decoded = list(itertools.islice(decoded, len(batch.runs)))
