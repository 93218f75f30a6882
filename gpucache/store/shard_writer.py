"""Writes one LMDB shard, and reports where in the file each value lies."""

import ctypes
import sys
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np
import xxhash

from gpucache.store.files import File, new_path, seal
from gpucache.store.table import Entries

# An open transaction holds its pages in RAM.
_COMMIT_BYTES = 8 << 20
# LMDB gives values over 2 KB whole pages, so small values share a block.
_BLOCK_BYTES = 256 << 10
# py-lmdb 3 can be configured to write a format that earlier versions refuse.
_PORTABLE = {"lib_version": 0} if int(lmdb.__version__.split(".")[0]) >= 3 else {}


class _Value(NamedTuple):
    key: int
    offset: int  # in its block
    size: int
    checksum: int


class ShardWriter:
    """Values are keyed 0, 1, 2... in big-endian. With `pack`, one LMDB value holds many of them."""

    def __init__(self, folder: Path, kind: str, *, pack: bool) -> None:
        self._path = new_path(folder, kind, "lmdb")
        self._block_bytes = _BLOCK_BYTES if pack else 0
        self._block: list[bytes] = []
        self._block_size = 0
        self._uncommitted: list[bytes] = []
        self._uncommitted_size = 0
        self._keys = 0
        self._values: list[_Value] = []
        self._environment: lmdb.Environment | None = None

    def add(self, value: bytes) -> None:
        key = self._keys + len(self._uncommitted)
        self._values.append(_Value(key, self._block_size, len(value), xxhash.xxh3_64_intdigest(value)))
        self._block.append(value)
        self._block_size += len(value)
        if self._block_size >= self._block_bytes:
            self._end_block()
        if self._uncommitted_size >= _COMMIT_BYTES:
            self._commit()

    def finish(self, dtype: np.dtype[Any]) -> tuple[File | None, Entries]:
        """The sealed file, or None if nothing was added, and an entry with each value's byte range."""
        entries = np.zeros(len(self._values), dtype)
        if not self._values:
            return None, entries
        self._end_block()
        block_starts = _file_offsets(self._commit())
        self.close()
        entries["size"] = [value.size for value in self._values]
        entries["offset"] = [block_starts[value.key] + value.offset for value in self._values]
        entries["checksum"] = np.array([value.checksum for value in self._values], np.uint64)

        last = self._values[-1]
        with self._path.open("rb") as stream:
            stream.seek(int(entries["offset"][-1]))
            if xxhash.xxh3_64_intdigest(stream.read(last.size)) != last.checksum:
                raise OSError(f"{self._path} does not read back as it was written")
        return seal(self._path), entries

    def close(self) -> None:
        if self._environment is not None:
            self._environment.close()
            self._environment = None

    def _end_block(self) -> None:
        if self._block:
            self._uncommitted.append(b"".join(self._block))
            self._uncommitted_size += self._block_size
            self._block, self._block_size = [], 0

    def _commit(self) -> "lmdb.Environment":
        try:
            if self._environment is None:
                self._environment = lmdb.open(
                    str(self._path),
                    subdir=False,
                    lock=False,
                    sync=False,
                    mode=0o666,
                    map_size=_COMMIT_BYTES,
                    **_PORTABLE,
                )
            # Grown as needed, because a huge map fails under `ulimit -v`.
            needed = self._path.stat().st_size + 3 * self._uncommitted_size + (1 << 20)
            self._environment.set_mapsize(needed + 64 * len(self._uncommitted))
            with self._environment.begin(write=True) as transaction:
                for key, value in enumerate(self._uncommitted, self._keys):
                    if not transaction.put(key.to_bytes(8, "big"), value, append=True):
                        raise OSError(f"LMDB refused key {key} of {self._path}")
        except lmdb.Error as error:
            raise OSError(f"{self._path}: {error}") from error
        self._keys += len(self._uncommitted)
        self._uncommitted, self._uncommitted_size = [], 0
        return self._environment


def _file_offsets(environment: "lmdb.Environment") -> list[int]:
    """Where each value lies in the file: its address in LMDB's map, less the address of the map's start."""
    with environment.begin(buffers=True) as transaction:
        values = transaction.cursor().iternext(keys=False)
        addresses = [np.frombuffer(value, np.uint8).ctypes.data for value in values]
        # Every LMDB page begins with its own number, which places the map's start.
        page_size = environment.stat()["psize"]
        page = addresses[0] - addresses[0] % page_size
        page_number = int.from_bytes(ctypes.string_at(page, 8), sys.byteorder)
        start = page - page_number * page_size
    return [address - start for address in addresses]
