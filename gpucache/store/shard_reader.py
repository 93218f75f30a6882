"""Reads values from LMDB shards by the byte ranges in the index.

Going straight to the range, not down LMDB's tree, means that damage cannot crash the process, and that
views stay valid under fork and after a close.
"""

import os
import threading
from pathlib import Path
from typing import NamedTuple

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


class Unchecked(NamedTuple):
    """Read-only views of values whose bytes have not been touched."""

    values: list[Bytes]
    checksums: list[int]
    files: list[MappedFile]
    offsets: list[int]

    def check(self, start: int, stop: int) -> None:
        """The values from one place in the list up to another."""
        for place in range(start, stop):
            if xxhash.xxh3_64_intdigest(self.values[place].data) != self.checksums[place]:
                raise damaged(self.files[place].path, f"fails its checksum at byte {self.offsets[place]:,}")


class ShardReader:
    def __init__(self, folder: Path, shards: list[File]) -> None:
        self._folder = folder
        self._shards = shards
        self._open: dict[int, MappedFile] = {}

    def read(self, ranges: Entries) -> list[Bytes]:
        """Read-only views of the values, each checked against its checksum."""
        unchecked = self.unchecked(ranges)
        unchecked.check(0, len(ranges))
        return unchecked.values

    def unchecked(self, ranges: Entries) -> Unchecked:
        files, starts, ends = self._places(ranges)
        values = [file.bytes[start:end] for file, start, end in zip(files, starts, ends, strict=True)]
        return Unchecked(values, ranges["checksum"].tolist(), files, starts)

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
