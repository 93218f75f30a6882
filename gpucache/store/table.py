"""A file of fixed-size rows, followed by one checksum per block of rows.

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

BLOCK_ROWS = 128

Rows = NDArray[np.void]


class TableWriter:
    file: File  # set when the `with` block ends

    def __init__(self, folder: Path, name: str, dtype: np.dtype[Any]) -> None:
        self._path = new_path(folder, name, "index")
        self._stream = self._path.open("wb")
        self._dtype = dtype
        self._unsummed = b""
        self._checksums = bytearray()
        self.rows = 0

    def append(self, rows: Rows) -> None:
        content = rows.astype(self._dtype, copy=False).tobytes()
        self._stream.write(content)
        self.rows += len(rows)
        pending, step = self._unsummed + content, BLOCK_ROWS * self._dtype.itemsize
        whole = len(pending) // step * step
        for start in range(0, whole, step):
            self._add_checksum(pending[start : start + step])
        self._unsummed = pending[whole:]

    def _add_checksum(self, block: bytes) -> None:
        checksum = xxhash.xxh3_64_intdigest(block, seed=len(self._checksums) // 8)
        self._checksums += checksum.to_bytes(8, "little")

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
        self._block_bytes = BLOCK_ROWS * dtype.itemsize
        blocks = ceil_div(file.size, self._block_bytes + 8)
        rows, remainder = divmod(file.size - 8 * blocks, dtype.itemsize)
        if remainder:
            raise damaged(self._path, "does not hold whole rows")
        self._rows: Rows = np.frombuffer(mapped.memory, dtype, rows)
        self._bytes = memoryview(mapped.memory)[: self._rows.nbytes]
        self._checksums = np.frombuffer(mapped.memory, "<u8", blocks, self._rows.nbytes)
        self._unchecked = np.ones(blocks, bool)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, numbers: Ints) -> Rows:
        try:
            rows = self._rows.take(numbers)
        except IndexError:
            raise damaged(self._path, "is shorter than the rest of the index says") from None
        blocks = numbers // BLOCK_ROWS
        unchecked = blocks[self._unchecked[blocks]]
        if len(unchecked):
            self._check(np.unique(unchecked))
        return rows

    def _check(self, blocks: Ints) -> None:
        step = self._block_bytes
        for block, expected in zip(blocks.tolist(), self._checksums[blocks].tolist(), strict=True):
            if xxhash.xxh3_64_intdigest(self._bytes[block * step : (block + 1) * step], block) != expected:
                raise damaged(self._path, f"fails its checksum in block {block}")
        self._unchecked[blocks] = False
