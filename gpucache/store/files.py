"""Finished files: named once, never changed, and checked against the manifest before they are mapped."""

import os
import re
import secrets
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from gpucache.errors import CacheError
from gpucache.store.mapping import map_file

NAME = re.compile(r"(?P<kind>[a-z]+)(-(?P<number>\d+))?-[0-9a-f]{16}\.[a-z]+")
# Those that this release writes, and so may delete. A user's `cache-0123456789abcdef.arrow` is not.
OWN_NAME = re.compile(
    "|".join(
        rf"(?:{kinds})-[0-9a-f]{{16}}\.{suffix}"
        for kinds, suffix in [
            ("images|records", "lmdb"),
            ("samples|slots|spans|images|prompts", "index"),
            (r"vocabulary|expansions|part-\d+", "msgpack"),
            ("draft|scratch", "tmp"),
            ("retired", "json"),
        ]
    )
)


class File(NamedTuple):
    name: str
    size: int
    checksum: str


def file_to_stored(file: File) -> list[Any]:
    return [file.name, file.size, file.checksum]


def file_from_stored(entry: Sequence[Any]) -> File:
    name, size, checksum = entry
    if not NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a file in the cache's folder")
    return File(name=name, size=size, checksum=checksum)


def new_path(folder: Path, stem: str, suffix: str) -> Path:
    """A name that no build has used, so that a running loader can never mix two builds."""
    return folder / f"{stem}-{secrets.token_hex(8)}.{suffix}"


def seal(path: Path) -> File:
    """Sync a file that has been written in full, and describe it for the manifest."""
    with path.open("rb") as stream:
        checksum = checksum_of(stream)
        os.fsync(stream.fileno())
        return File(path.name, stream.tell(), checksum)


def checksum_of(stream: BinaryIO, advance: Callable[[int], object] = int) -> str:
    digest = xxhash.xxh3_64()
    while block := stream.read(1 << 18):
        digest.update(block)
        advance(len(block))
    return digest.hexdigest()


def damaged(path: Path, fault: str) -> CacheError:
    return CacheError(f"{path} {fault}. Copy the cache again, or rebuild it with --overwrite.")


def open_inside(path: Path) -> BinaryIO:
    """Open a cache's file, unless it is a link or a device that would lead outside the folder."""
    if path.is_symlink():
        raise CacheError(f"{path} is a link, and a cache reads only its own folder. Copy it with `cp -rL`.")
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise damaged(path, "is not a regular file")
        return path.open("rb", buffering=0)
    except FileNotFoundError:
        raise damaged(path, "is missing (if the cache has been rebuilt, open it again)") from None
    except OSError as error:
        raise CacheError(f"{path} cannot be opened: {error.strerror}.") from None


def open_checked(folder: Path, file: File) -> BinaryIO:
    """Open a file that has the size that the manifest gives: a shorter one, mapped, kills the process."""
    stream = open_inside(folder / file.name)
    size = os.fstat(stream.fileno()).st_size
    if size != file.size:
        stream.close()
        raise damaged(folder / file.name, f"has {size:,} bytes instead of {file.size:,}")
    return stream


def read_checked(folder: Path, file: File) -> bytes:
    with open_checked(folder, file) as stream:
        content = stream.read()
    if xxhash.xxh3_64_hexdigest(content) != file.checksum:
        raise damaged(folder / file.name, "fails its checksum")
    return content


class MappedFile:
    def __init__(self, folder: Path, file: File, *, random_access: bool = False) -> None:
        self.path = folder / file.name
        with open_checked(folder, file) as stream:
            self.memory = map_file(stream.fileno(), file.size, random_access=random_access)
        self.bytes = np.frombuffer(self.memory, np.uint8)
        self.address = self.bytes.ctypes.data
