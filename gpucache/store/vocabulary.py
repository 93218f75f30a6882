"""The bytes that each of a cache's token IDs stands for, so that `gpucache show` needs no tokenizer."""

from collections.abc import Mapping
from pathlib import Path

import msgpack

from gpucache.store.files import File, new_path, read_checked, seal


def write_vocabulary(folder: Path, spellings: Mapping[int, bytes]) -> File:
    path = new_path(folder, "vocabulary", "msgpack")
    path.write_bytes(msgpack.packb(sorted(spellings.items())))
    return seal(path)


def read_vocabulary(folder: Path, file: File) -> dict[int, bytes]:
    return dict(msgpack.unpackb(read_checked(folder, file)))
