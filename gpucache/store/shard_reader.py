"""Reads values from LMDB shards by the byte ranges in the index.

Going straight to the range, not down LMDB's tree, means that damage cannot crash the process, and that
views stay valid under fork and after a close.
"""

import os
import resource
import threading
from pathlib import Path

import numpy as np
import xxhash

from gpucache._numbers import Bytes, clamp
from gpucache.store.files import File, MappedFile, damaged
from gpucache.store.table import Entries

_MOST_OPEN = 4096
_opening = threading.Lock()
os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
)


class ShardReader:
    def __init__(self, folder: Path, shards: list[File]) -> None:
        self._folder = folder
        self._shards = shards
        self._open: dict[int, MappedFile] = {}
        # A shard takes two descriptors, a cache has two readers, and a process may hold several caches.
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = _MOST_OPEN
        if allowed != resource.RLIM_INFINITY:
            self._most_open = clamp(allowed // 16, 1, _MOST_OPEN)

    def read(self, ranges: Entries) -> list[Bytes]:
        """Read-only views of the values, each checked against its checksum."""
        # A view keeps its shard's descriptor open. Where shards must take turns, the values are copied
        # instead.
        all_stay_open = len(self._shards) <= self._most_open
        values = []
        columns = (ranges[name].tolist() for name in ("shard", "size", "offset", "checksum"))
        for shard, size, offset, checksum in zip(*columns, strict=True):
            mapped = self._mapped(shard)
            value = memoryview(mapped.memory)[offset : offset + size]
            if xxhash.xxh3_64_intdigest(value) != checksum:
                raise damaged(mapped.path, f"fails its checksum at byte {offset:,}")
            values.append(np.frombuffer(value if all_stay_open else bytes(value), np.uint8))
        return values

    def read_ahead(self, ranges: Entries) -> None:
        columns = (ranges[name].tolist() for name in ("shard", "size", "offset"))
        for shard, size, offset in zip(*columns, strict=True):
            self._mapped(shard).read_ahead(offset, size)

    def _mapped(self, shard: int) -> MappedFile:
        if mapped := self._open.get(shard):
            return mapped
        if shard >= len(self._shards):
            raise damaged(self._folder, f"has an index that names shard {shard}, which does not exist")
        with _opening:
            if len(self._open) >= self._most_open:
                oldest = next(iter(self._open))
                del self._open[oldest]
            mapped = self._open[shard] = MappedFile(self._folder, self._shards[shard], random_access=True)
        return mapped
