"""A part: what became of one chunk. It is written after the chunk's shards, so it vouches for them.

Parts are the build's whole memory: the index is made from them, and a rerun compares the data with them.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from gpucache.store.files import (
    NAME,
    OWN_NAME,
    File,
    damaged,
    file_from_stored,
    file_to_stored,
    new_path,
    open_inside,
    seal,
)
from gpucache.store.hashes import ROW_HASH_BYTES
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN
from gpucache.store.manifest import FORMAT_VERSION
from gpucache.store.table import Entries

_CHECKSUM_BYTES = 8


class Origin(NamedTuple):
    """Consecutive rows of one source. Each further example of one row begins another origin."""

    source: str
    first_row: int  # counted from 1
    rows: int


class ImageStamp(NamedTuple):
    """How an image's file was found."""

    locations: tuple[str, ...]
    size: int
    version: str
    hash: int | None  # of its content; None if it was not read
    retry: bool  # it was missing, or this machine could not read it, which can pass


class Lookups(NamedTuple):
    """What else decided which files a chunk's rows mean."""

    # Links to images that were already known, and places that were tried in vain before an image was found.
    stamps: list[ImageStamp]
    working_folder: str | None  # if any image was looked for there


class ImageShard(NamedTuple):
    file: File
    value_bytes: int  # of all images in it, used or not


class Failure(NamedTuple):
    number: int  # a row's in its chunk, or an image's in the cache
    kind: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class PartImages:
    """Of each image that no earlier chunk names."""

    stamps: list[ImageStamp]
    entries: Entries  # for the index, but `shard` counts among this part's
    failures: list[Failure]
    notes: dict[str, int]
    noted: dict[str, list[int]] | None  # the places of the images that each note is about; None in format 1
    shards: list[ImageShard]  # its own, and those of earlier builds that it takes images from


@dataclass(frozen=True, kw_only=True)
class PartRecords:
    """Entries for the index, but for what counts over the whole cache."""

    samples: Entries
    slots: Entries
    spans: Entries
    sample_rows: list[int]  # the chunk's row that each sample comes from
    failures: list[Failure]
    token_ids: list[int]
    notes: dict[str, int]
    shard: File | None


@dataclass(frozen=True, kw_only=True)
class Part:
    format_version: int = FORMAT_VERSION  # 1 until a later release has checked its records
    provenance: str  # its digest
    first_row: int
    first_image: int
    origins: list[Origin]
    row_hashes: bytes
    numbering: str
    columns: str | None  # their hash; None if its records are of format 1, which keeps none
    lookups: Lookups
    images: PartImages
    records: PartRecords

    def __len__(self) -> int:
        return len(self.row_hashes) // ROW_HASH_BYTES

    def shards(self) -> list[File]:
        of_images = [shard.file for shard in self.images.shards]
        return of_images if self.records.shard is None else [self.records.shard, *of_images]


def origin_of(origins: Sequence[Origin], row: int) -> tuple[str, int]:
    """The source, and the row number there, of a chunk's row."""
    for origin in origins:
        if row < origin.rows:
            return origin.source, origin.first_row + row
        row -= origin.rows
    raise IndexError(row)


def rows_of(origins: Sequence[Origin]) -> Iterator[tuple[str, int]]:
    """`origin_of` for each row in turn."""
    for origin in origins:
        for number in range(origin.first_row, origin.first_row + origin.rows):
            yield origin.source, number


def write_part(folder: Path, part: Part) -> File:
    content = msgpack.packb(_to_stored(part), unicode_errors="surrogatepass")
    path = new_path(folder, f"part-{part.first_row}", "msgpack")
    path.write_bytes(content + xxhash.xxh3_64_digest(content))
    return seal(path)


def read_part(folder: Path, name: str) -> Part:
    with open_inside(folder / name) as stream:
        whole = stream.read()
    content, checksum = whole[:-_CHECKSUM_BYTES], whole[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise damaged(folder / name, "fails its checksum")
    return _from_stored(msgpack.unpackb(content, unicode_errors="surrogatepass"))


def parts_by_first_row(folder: Path) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        match = NAME.fullmatch(name)
        if match and match["kind"] == "part" and OWN_NAME.fullmatch(name):
            names.setdefault(int(match["number"]), []).append(name)
    return names


def _to_stored(part: Part) -> dict[str, Any]:
    images, records = part.images, part.records
    return {
        "format_version": part.format_version,
        "settings": part.provenance,
        "first_row": part.first_row,
        "first_image": part.first_image,
        "origins": [(origin.source, origin.first_row, origin.rows) for origin in part.origins],
        "row_hashes": part.row_hashes,
        "numbering": part.numbering,
        "columns": part.columns,
        "stamps": _stored_stamps(images.stamps),
        "lookups": _stored_stamps(part.lookups.stamps),
        "working_folder": part.lookups.working_folder,
        "tables": {
            "images": images.entries.tobytes(),
            "samples": records.samples.tobytes(),
            "slots": records.slots.tobytes(),
            "spans": records.spans.tobytes(),
        },
        "sample_rows": records.sample_rows,
        "row_errors": [(failure.number, failure.kind, failure.detail) for failure in records.failures],
        "image_errors": [(failure.number, failure.kind, failure.detail) for failure in images.failures],
        "notes": images.notes,
        "token_ids": records.token_ids,
        "record_notes": records.notes,
        "record_shard": records.shard and file_to_stored(records.shard),
        "noted": images.noted,
        "image_shards": [(file_to_stored(shard.file), shard.value_bytes) for shard in images.shards],
    }


def _from_stored(fields: Mapping[str, Any]) -> Part:
    tables = fields["tables"]
    entries = np.frombuffer(tables["images"], IMAGE)
    shards = fields.get("image_shards", [])
    if fields.get("image_shard"):  # format 1
        shards = [(fields["image_shard"], int(entries["size"].sum(dtype=np.int64)))]
    images = PartImages(
        stamps=_stamps(fields["stamps"]),
        entries=entries,
        failures=_failures(fields["image_errors"]),
        notes=fields["notes"],
        noted=fields.get("noted"),
        shards=[ImageShard(file_from_stored(file), value_bytes) for file, value_bytes in shards],
    )
    records = PartRecords(
        samples=np.frombuffer(tables["samples"], SAMPLE),
        slots=np.frombuffer(tables["slots"], SLOT),
        spans=np.frombuffer(tables["spans"], SPAN),
        sample_rows=fields["sample_rows"],
        failures=_failures(fields["row_errors"]),
        token_ids=fields["token_ids"],
        notes=fields.get("record_notes", {}),
        shard=fields["record_shard"] and file_from_stored(fields["record_shard"]),
    )
    return Part(
        format_version=fields.get("format_version", 1),
        provenance=fields["settings"],
        first_row=fields["first_row"],
        first_image=fields["first_image"],
        origins=[
            Origin(source=source, first_row=first, rows=rows) for source, first, rows in fields["origins"]
        ],
        row_hashes=fields["row_hashes"],
        numbering=fields["numbering"],
        columns=fields.get("columns"),
        lookups=Lookups(_stamps(fields.get("lookups", [])), fields.get("working_folder")),
        images=images,
        records=records,
    )


def _stored_stamps(stamps: Sequence[ImageStamp]) -> list[Any]:
    return [(stamp.locations, stamp.size, stamp.version, stamp.hash, stamp.retry) for stamp in stamps]


def _stamps(stored: Sequence[Any]) -> list[ImageStamp]:
    return [
        ImageStamp(locations=tuple(locations), size=size, version=version, hash=hash, retry=retry)
        for locations, size, version, hash, retry in stored
    ]


def _failures(stored: Sequence[Any]) -> list[Failure]:
    return [Failure(number=number, kind=kind, detail=detail) for number, kind, detail in stored]
