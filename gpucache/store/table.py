"""A file of fixed-size entries, followed by one checksum per block of entries.

Blocks are checked when first touched, so opening a table of any size is immediate.
"""

from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpucache._numbers import Ints, ceil_div
from gpucache.store.files import File, MappedFile, damaged, new_path, seal

BLOCK_ENTRIES = 128
_CHECKSUM_BYTES = 8

Entries = NDArray[np.void]


class TableWriter:
    file: File  # set when the `with` block ends

    def __init__(self, folder: Path, name: str, dtype: np.dtype[Any]) -> None:
        self._path = new_path(folder, name, "index")
        self._stream = self._path.open("wb")
        self._dtype = dtype
        self._unsummed = b""
        self._checksums = bytearray()
        self.entries = 0

    def append(self, entries: Entries) -> None:
        content = entries.astype(self._dtype, copy=False).tobytes()
        self._stream.write(content)
        self.entries += len(entries)
        pending = self._unsummed + content
        block_bytes = BLOCK_ENTRIES * self._dtype.itemsize
        whole = len(pending) // block_bytes * block_bytes
        for start in range(0, whole, block_bytes):
            self._add_checksum(pending[start : start + block_bytes])
        self._unsummed = pending[whole:]

    def _add_checksum(self, block: bytes) -> None:
        checksum = xxhash.xxh3_64_intdigest(block, seed=len(self._checksums) // _CHECKSUM_BYTES)
        self._checksums += checksum.to_bytes(_CHECKSUM_BYTES, "little")

    def __enter__(self) -> "TableWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._stream:
            if error:
                return
            if self._unsummed:
                self._add_checksum(self._unsummed)
            self._stream.write(self._checksums)
        self.file = seal(self._path)


class Table:
    def __init__(self, folder: Path, file: File, dtype: np.dtype[Any]) -> None:
        mapped = MappedFile(folder, file)
        self._path = mapped.path
        self._block_bytes = BLOCK_ENTRIES * dtype.itemsize
        blocks = ceil_div(file.size, self._block_bytes + _CHECKSUM_BYTES)
        entries, remainder = divmod(file.size - _CHECKSUM_BYTES * blocks, dtype.itemsize)
        if remainder:
            raise damaged(self._path, "does not hold whole entries")
        self._entries: Entries = np.frombuffer(mapped.memory, dtype, entries)
        self._bytes = memoryview(mapped.memory)[: self._entries.nbytes]
        self._checksums = np.frombuffer(mapped.memory, "<u8", blocks, self._entries.nbytes)
        self._unchecked = np.ones(blocks, bool)

    def __len__(self) -> int:
        return len(self._entries)

    def take(self, numbers: Ints) -> Entries:
        try:
            entries = self._entries.take(numbers)
        except IndexError:
            raise damaged(self._path, "is shorter than the rest of the index says") from None
        blocks = numbers // BLOCK_ENTRIES
        unchecked = blocks[self._unchecked[blocks]]
        if len(unchecked):
            self._check(np.unique(unchecked))
        return entries

    def _check(self, blocks: Ints) -> None:
        for block, expected in zip(blocks.tolist(), self._checksums[blocks].tolist(), strict=True):
            start = block * self._block_bytes
            content = self._bytes[start : start + self._block_bytes]
            if xxhash.xxh3_64_intdigest(content, seed=block) != expected:
                raise damaged(self._path, f"fails its checksum in block {block}")
        self._unchecked[blocks] = False
