"""Images that an earlier cache has checked and stored, on disk for workers to look up."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import xxhash

from gpucache.builder.scratch import open_database
from gpucache.store.files import new_path
from gpucache.store.index import IMAGE
from gpucache.store.parts import ImageShard
from gpucache.store.table import Entries


class KnownImage(NamedTuple):
    shard: ImageShard
    entry: Entries  # of one image
    hash: int  # of the file that it was made from
    notes: tuple[str, ...]


class Listing(NamedTuple):
    keys: list[bytes]
    shard: int  # among the catalogue's
    entry: bytes
    hash: int
    notes: tuple[str, ...]


def content_key(image_hash: int) -> bytes:
    return image_hash.to_bytes(8, "little")


def file_key(location: str, size: int, version: str) -> bytes:
    """Spares reading a file that has not been touched."""
    return xxhash.xxh3_128_digest(ascii((location, size, version)).encode())


def write_listings(folder: Path, listings: Iterable[Listing]) -> Path:
    path = new_path(folder, "scratch", "tmp")
    rows = (
        (key, msgpack.packb([each.shard, each.entry, each.hash, each.notes]))
        for each in listings
        for key in each.keys
    )
    with contextlib.closing(open_database(path)) as database:
        database.execute("CREATE TABLE images (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
        database.executemany("INSERT OR IGNORE INTO images VALUES (?, ?)", rows)
        database.commit()
    return path


@dataclass(frozen=True)
class Catalogue:
    path: Path
    shards: list[ImageShard]  # in the folder that is being built, and found whole
    filter: str | None  # that shrank any image in it
    shrunk_sources: list[str]  # for messages: each source whose images were shrunk, and for what

    @contextlib.contextmanager
    def opened(self) -> Iterator["Lookup"]:
        with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as database:
            yield Lookup(database, self.shards)


class Lookup:
    """Without a database it finds nothing."""

    def __init__(self, database: sqlite3.Connection | None = None, shards: Iterable[ImageShard] = ()) -> None:
        self._database = database
        self._shards = list(shards)

    def find(self, key: bytes) -> KnownImage | None:
        if self._database is None:
            return None
        row = self._database.execute("SELECT value FROM images WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        shard, entry, image_hash, notes = msgpack.unpackb(row[0])
        return KnownImage(self._shards[shard], np.frombuffer(entry, IMAGE), image_hash, tuple(notes))
