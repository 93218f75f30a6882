"""Gives back the space of images that no row names any more, once it is a large share."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpucache.store.files import File
from gpucache.store.index import IMAGE
from gpucache.store.parts import ImageShard, PartImages, read_part, write_part
from gpucache.store.shard_reader import ShardReader
from gpucache.store.shard_writer import ShardWriter

_LARGE_SHARE = 0.25  # of all stored bytes
_WORTH_COPYING = 0.1  # of one shard's


def compacted(folder: Path, parts: Sequence[File]) -> list[File]:
    """The parts, with new ones for those whose images have been copied out of half-empty shards."""
    used = collections.Counter[ImageShard]()
    for file in parts:
        images = read_part(folder, file.name).images
        sizes = np.bincount(images.entries["shard"], images.entries["size"], len(images.shards))
        used.update(dict(zip(images.shards, sizes.astype(np.int64).tolist(), strict=False)))
    unused = {shard: max(0, shard.value_bytes - size) for shard, size in used.items()}
    if sum(unused.values()) <= _LARGE_SHARE * sum(shard.value_bytes for shard in used):
        return list(parts)

    sparse = {shard for shard, size in unused.items() if size > _WORTH_COPYING * shard.value_bytes}
    files = []
    for file in parts:
        part = read_part(folder, file.name)
        if sparse.isdisjoint(part.images.shards):
            files.append(file)
        else:
            files.append(
                write_part(folder, dataclasses.replace(part, images=_moved(folder, part.images, sparse)))
            )
    return files


def _moved(folder: Path, images: PartImages, sparse: set[ImageShard]) -> PartImages:
    is_sparse = np.array([shard in sparse for shard in images.shards])
    entries = images.entries.copy()
    moving = np.flatnonzero(is_sparse[entries["shard"]] & (entries["size"] > 0))
    reader = ShardReader(folder, [shard.file for shard in images.shards])
    with contextlib.closing(ShardWriter(folder, "images", pack=False)) as writer:
        for place in moving.tolist():
            (content,) = reader.read(entries[place : place + 1])
            writer.add(content.tobytes())
        sealed, written = writer.finish(IMAGE)
    assert sealed is not None

    staying = [shard for shard in images.shards if shard not in sparse]
    entries["shard"] = np.maximum(0, (~is_sparse).cumsum() - 1)[entries["shard"]]
    entries["shard"][moving] = len(staying)
    entries["offset"][moving] = written["offset"]
    new_shard = ImageShard(sealed, int(written["size"].sum(dtype=np.int64)))
    return dataclasses.replace(images, entries=entries, shards=[*staying, new_shard])
