"""A part: what became of one chunk. It is written after the chunk's shards, so it vouches for them.

Parts are the build's whole memory: the index is made from them, and a rerun compares the data with them.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from gpucache.builder.read.chunks import Origin
from gpucache.store.files import NAME, File, damaged, new_path, open_inside, seal
from gpucache.store.index import TABLES
from gpucache.store.table import Rows


class Stamp(NamedTuple):
    """How an image file was found."""

    locations: tuple[str, ...]
    size: int
    version: str
    digest: int | None  # of its content; None if it was not read
    retry: bool  # it was missing or unreadable, which can pass


@dataclass(kw_only=True)
class Part:
    settings: str  # a digest of the recipe, the tokenizer and the policies
    first_row: int
    first_image: int
    origins: list[Origin]
    row_hashes: bytes
    numbering: str
    stamps: list[Stamp] = field(default_factory=list)
    tables: dict[str, bytes] = field(default_factory=dict)  # index rows, not yet numbered over the cache
    sample_rows: list[int] = field(default_factory=list)  # the chunk's row that each sample comes from
    row_errors: list[tuple[int, str, str]] = field(default_factory=list)
    image_errors: list[tuple[int, str, str]] = field(default_factory=list)
    notes: dict[str, int] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    record_shard: File | None = None
    image_shard: File | None = None

    def __len__(self) -> int:
        return len(self.row_hashes) // 8

    def table(self, name: str) -> Rows:
        return np.frombuffer(self.tables[name], TABLES[name]).copy()

    def shards(self) -> list[File]:
        return [shard for shard in (self.record_shard, self.image_shard) if shard is not None]


def write_part(folder: Path, part: Part) -> File:
    content = msgpack.packb(vars(part), unicode_errors="surrogatepass")
    path = new_path(folder, f"part-{part.first_row}", "msgpack")
    path.write_bytes(content + xxhash.xxh3_64_digest(content))
    return seal(path)


def read_part(folder: Path, name: str) -> Part:
    with open_inside(folder / name) as stream:
        content = stream.read()
    if xxhash.xxh3_64_digest(content[:-8]) != content[-8:]:
        raise damaged(folder / name, "fails its checksum")
    fields: dict[str, Any] = msgpack.unpackb(content[:-8], unicode_errors="surrogatepass")
    fields["origins"] = [tuple(origin) for origin in fields["origins"]]
    fields["stamps"] = [Stamp(tuple(locations), *rest) for locations, *rest in fields["stamps"]]
    for key in ("record_shard", "image_shard"):
        fields[key] = fields[key] and File(*fields[key])
    return Part(**fields)


def parts_by_first_row(folder: Path) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        if name.startswith("part-") and (match := NAME.fullmatch(name)) and match[1]:
            found.setdefault(int(match[1][1:]), []).append(name)
    return found
