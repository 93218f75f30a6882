"""Reads values from LMDB shards by the byte ranges in the index.

Going straight to the range, not down LMDB's tree, means that damage cannot crash the process, and that
views stay valid under fork and after a close.
"""

import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from gpucache._numbers import Bytes
from gpucache.store.files import File, MappedFile, damaged
from gpucache.store.read_ahead import read_ahead
from gpucache.store.table import Entries

_MOST_OPEN = 8192  # a process may have 65,530 mappings, for both readers of each of its caches
_opening = threading.Lock()
os.register_at_fork(
    before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
)


class ShardReader:
    def __init__(self, folder: Path, shards: list[File]) -> None:
        self._folder = folder
        self._shards = shards
        self._open: dict[int, MappedFile] = {}

    def read(self, ranges: Entries) -> list[Bytes]:
        """Read-only views of the values, each checked against its checksum."""
        return list(self.read_lazily(ranges))

    def read_lazily(self, ranges: Entries) -> Iterator[Bytes]:
        """The same, but a value is not touched until it is asked for."""
        files, starts, ends = self._places(ranges)
        values = [file.bytes[start:end] for file, start, end in zip(files, starts, ends, strict=True)]
        checksums = ranges["checksum"].tolist()
        for file, start, value, checksum in zip(files, starts, values, checksums, strict=True):
            if xxhash.xxh3_64_intdigest(value.data) != checksum:
                raise damaged(file.path, f"fails its checksum at byte {start:,}")
            yield value

    def read_ahead(self, ranges: Entries) -> None:
        shards, shard_of_range = np.unique(ranges["shard"], return_inverse=True)
        files = [self._mapped(shard) for shard in shards.tolist()]
        starts = np.array([file.address for file in files], np.int64)[shard_of_range] + ranges["offset"]
        read_ahead(starts, starts + ranges["size"])

    def _places(self, ranges: Entries) -> tuple[list[MappedFile], list[int], list[int]]:
        shards = ranges["shard"].tolist()
        mapped = {shard: self._mapped(shard) for shard in dict.fromkeys(shards)}
        ends = ranges["offset"] + ranges["size"]
        return [mapped[shard] for shard in shards], ranges["offset"].tolist(), ends.tolist()

    def _mapped(self, shard: int) -> MappedFile:
        if mapped := self._open.get(shard):
            return mapped
        if shard >= len(self._shards):
            raise damaged(self._folder, f"has an index that names shard {shard}, which does not exist")
        with _opening:
            if len(self._open) >= _MOST_OPEN:
                oldest = next(iter(self._open))
                del self._open[oldest]
            try:
                mapped = MappedFile(self._folder, self._shards[shard], random_access=True)
            except OSError:  # no address space is left, as under `ulimit -v`
                self._open.clear()
                mapped = MappedFile(self._folder, self._shards[shard], random_access=True)
            self._open[shard] = mapped
        return mapped
