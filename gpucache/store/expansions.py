"""The tokens that each upright size of picture becomes, where they were learned from the processor."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np

from gpucache._numbers import Ints, Size
from gpucache.store.files import File, new_path, read_checked, seal

EXPANSIONS = "expansions"  # its name among the manifest's tables
_WIDTH_BITS = 32

Runs = tuple[tuple[int, int], ...]  # (value, count) pairs


class ImageTokens(NamedTuple):
    ids: Runs
    keys: tuple[tuple[str, Runs], ...]  # the batch's other keys that have a value for each token


class ExpansionTable:
    """Many sizes become the same tokens, which are kept once, and packed until they are asked for."""

    def __init__(self, sizes: Ints, numbers: Ints, distinct: list[bytes]) -> None:
        self.sizes = sizes  # as sorted keys
        self.numbers = numbers  # for each of them, among the distinct
        self.distinct = distinct

    @classmethod
    def of(cls, tokens_by_size: Mapping[Size, ImageTokens]) -> "ExpansionTable":
        sizes = sorted(tokens_by_size)
        distinct: dict[ImageTokens, int] = {}
        numbers = [distinct.setdefault(tokens_by_size[size], len(distinct)) for size in sizes]
        packed = [msgpack.packb({"ids": tokens.ids, "keys": tokens.keys}) for tokens in distinct]
        return cls(np.array([_key(size) for size in sizes], np.int64), np.array(numbers, np.int64), packed)

    @classmethod
    def unpack(cls, packed: bytes) -> "ExpansionTable":
        if not packed:
            return cls.of({})
        fields = msgpack.unpackb(packed)
        sizes, numbers = np.frombuffer(fields["sizes"], "<i8"), np.frombuffer(fields["numbers"], "<i8")
        return cls(sizes, numbers, fields["distinct"])

    def pack(self) -> bytes:
        if not self:
            return b""
        sizes, numbers = self.sizes.astype("<i8").tobytes(), self.numbers.astype("<i8").tobytes()
        packed: bytes = msgpack.packb({"sizes": sizes, "numbers": numbers, "distinct": self.distinct})
        return packed

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, size: Size) -> ImageTokens:
        place = self.sizes.searchsorted(_key(size))
        if place == len(self) or self.sizes[place] != _key(size):
            raise KeyError(size)
        return _unpacked(self.distinct[self.numbers[place]])

    def joined(self, packed: bytes) -> "ExpansionTable":
        """With the sizes of another table too."""
        if not packed:
            return self
        other = ExpansionTable.unpack(packed)
        distinct = {tokens: number for number, tokens in enumerate(self.distinct)}
        renumbered = np.array([distinct.setdefault(tokens, len(distinct)) for tokens in other.distinct])
        sizes, places = np.unique(np.concatenate([self.sizes, other.sizes]), return_index=True)
        numbers = np.concatenate([self.numbers, renumbered[other.numbers]])
        return ExpansionTable(sizes, numbers[places], list(distinct))


def write_expansions(folder: Path, table: ExpansionTable) -> File:
    path = new_path(folder, EXPANSIONS, "msgpack")
    path.write_bytes(table.pack())
    return seal(path)


def read_expansions(folder: Path, tables: Mapping[str, File]) -> ExpansionTable:
    """Empty if the cache has none."""
    return ExpansionTable.unpack(read_checked(folder, tables[EXPANSIONS]) if EXPANSIONS in tables else b"")


def _key(size: Size) -> int:
    height, width = size
    return height << _WIDTH_BITS | width


@functools.lru_cache(maxsize=4096)
def _unpacked(packed: bytes) -> ImageTokens:
    fields = msgpack.unpackb(packed, use_list=False)
    return ImageTokens(ids=fields["ids"], keys=fields["keys"])
