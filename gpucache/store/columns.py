"""The source row's columns that a record keeps, as a msgpack map."""

from collections.abc import Callable, Mapping
from typing import Any

import msgpack

# Training checksums a whole record at each read, so this bounds what it pays for columns.
MOST_COLUMN_BYTES = 64 << 10


class ColumnPacker:
    def __init__(self, simplify: Callable[[Any], Any]) -> None:
        """`simplify` gives a value of a built-in type in place of any other."""
        self._packer = msgpack.Packer(default=simplify, strict_types=True, unicode_errors="surrogatepass")

    def pack(self, columns: Mapping[Any, Any]) -> tuple[bytes, list[Any]]:
        """Also returns the names of those that were left out, the largest first, to stay within the limit."""
        if not columns:
            return b"", []
        packed = self._packed(columns)
        if packed is not None and len(packed) <= MOST_COLUMN_BYTES:
            return packed, []
        sizes = {name: self._size({name: value}) for name, value in columns.items()}
        kept = sorted(sizes, key=sizes.__getitem__)
        total = sum(sizes.values())
        left_out = []
        while total > MOST_COLUMN_BYTES:
            left_out.append(kept.pop())
            total -= sizes[left_out[-1]]
        fitting = {name: value for name, value in columns.items() if name not in left_out}
        return self._packed(fitting) or b"", left_out

    def _size(self, column: Mapping[Any, Any]) -> int:
        packed = self._packed(column)
        return MOST_COLUMN_BYTES + 1 if packed is None else len(packed)

    def _packed(self, columns: Mapping[Any, Any]) -> bytes | None:
        try:
            packed: bytes = self._packer.pack(columns)
        except (ValueError, TypeError, OverflowError):  # nested too deeply, or too large a number
            return None
        return packed


def unpack_columns(packed: bytes) -> dict[Any, Any]:
    if not packed:
        return {}
    columns: dict[Any, Any] = msgpack.unpackb(packed, strict_map_key=False, unicode_errors="surrogatepass")
    return columns
