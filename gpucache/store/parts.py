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
from numpy.typing import NDArray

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
from gpucache.store.prompts import PROMPT, PROMPTS
from gpucache.store.stamps import ImageStamp, Stamps
from gpucache.store.table import Entries

_CHECKSUM_BYTES = 8

Hashes = NDArray[np.uint64]
Counts = NDArray[np.uint32]


class Origin(NamedTuple):
    """Consecutive rows of one source. Each further example of one row begins another origin."""

    source: str
    first_row: int  # counted from 1
    rows: int


class Lookups(NamedTuple):
    """What else decided which files a chunk's rows mean."""

    # Links to images that were already known, and places that were tried in vain before an image was found.
    stamps: Stamps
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

    stamps: Stamps
    hashes: Hashes  # those in the stamps, with 0 for none
    entries: Entries  # for the index, but `shard` counts among this part's
    failures: list[Failure]
    notes: dict[str, int]
    noted: dict[str, list[int]] | None  # the places of the images that each note is about; None in format 1
    shards: list[ImageShard]  # its own, and those of earlier builds that it takes images from
    expansions: bytes  # of their sizes, as a packed table; empty unless the vision learns them


@dataclass(frozen=True, kw_only=True)
class PartRecords:
    """Entries for the index, but for what counts over the whole cache."""

    samples: Entries
    slots: Entries
    spans: Entries
    prompts: Entries  # one for each sample, or none at all
    sample_rows: Counts  # the chunk's row that each sample comes from
    failures: list[Failure]
    token_ids: Counts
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


def hashes_in(stamps: Sequence[ImageStamp]) -> Hashes:
    return np.array([stamp.hash or 0 for stamp in stamps], np.uint64)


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
    fields = msgpack.unpackb(content, unicode_errors="surrogatepass")
    return _from_stored(fields if "format_version" in fields else _from_format_1(fields))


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
        "stamps": images.stamps.packed,
        "image_hashes": images.hashes.astype("<u8").tobytes(),
        "lookups": part.lookups.stamps.packed,
        "working_folder": part.lookups.working_folder,
        "tables": {
            "images": images.entries.tobytes(),
            "samples": records.samples.tobytes(),
            "slots": records.slots.tobytes(),
            "spans": records.spans.tobytes(),
            PROMPTS: records.prompts.tobytes(),
        },
        "sample_rows": records.sample_rows.astype("<u4").tobytes(),
        "row_errors": [(failure.number, failure.kind, failure.detail) for failure in records.failures],
        "image_errors": [(failure.number, failure.kind, failure.detail) for failure in images.failures],
        "notes": images.notes,
        "token_ids": records.token_ids.astype("<u4").tobytes(),
        "record_notes": records.notes,
        "record_shard": records.shard and file_to_stored(records.shard),
        "noted": images.noted,
        "expansions": images.expansions,
        "image_shards": [(file_to_stored(shard.file), shard.value_bytes) for shard in images.shards],
    }


def _from_stored(fields: Mapping[str, Any]) -> Part:
    tables = fields["tables"]
    images = PartImages(
        stamps=Stamps(fields["stamps"]),
        hashes=np.frombuffer(fields["image_hashes"], "<u8"),
        entries=np.frombuffer(tables["images"], IMAGE),
        failures=_failures(fields["image_errors"]),
        notes=fields["notes"],
        noted=fields["noted"],
        expansions=fields["expansions"],
        shards=[
            ImageShard(file_from_stored(file), value_bytes) for file, value_bytes in fields["image_shards"]
        ],
    )
    records = PartRecords(
        samples=np.frombuffer(tables["samples"], SAMPLE),
        slots=np.frombuffer(tables["slots"], SLOT),
        spans=np.frombuffer(tables["spans"], SPAN),
        prompts=np.frombuffer(tables.get(PROMPTS, b""), PROMPT),
        sample_rows=np.frombuffer(fields["sample_rows"], "<u4"),
        failures=_failures(fields["row_errors"]),
        token_ids=np.frombuffer(fields["token_ids"], "<u4"),
        notes=fields["record_notes"],
        shard=fields["record_shard"] and file_from_stored(fields["record_shard"]),
    )
    return Part(
        format_version=fields["format_version"],
        provenance=fields["settings"],
        first_row=fields["first_row"],
        first_image=fields["first_image"],
        origins=[
            Origin(source=source, first_row=first, rows=rows) for source, first, rows in fields["origins"]
        ],
        row_hashes=fields["row_hashes"],
        numbering=fields["numbering"],
        columns=fields["columns"],
        lookups=Lookups(Stamps(fields["lookups"]), fields["working_folder"]),
        images=images,
        records=records,
    )


def _from_format_1(fields: Mapping[str, Any]) -> dict[str, Any]:
    stamps = [
        ImageStamp(locations=tuple(locations), size=size, version=version, hash=hash, retry=retry)
        for locations, size, version, hash, retry in fields["stamps"]
    ]
    value_bytes = int(np.frombuffer(fields["tables"]["images"], IMAGE)["size"].sum(dtype=np.int64))
    return {
        **fields,
        "format_version": 1,
        "columns": None,
        "stamps": Stamps.of(stamps).packed,
        "image_hashes": hashes_in(stamps).astype("<u8").tobytes(),
        "lookups": Stamps.of([]).packed,
        "working_folder": None,
        "sample_rows": np.array(fields["sample_rows"], "<u4").tobytes(),
        "token_ids": np.array(fields["token_ids"], "<u4").tobytes(),
        "record_notes": fields.get("record_notes", {}),
        "noted": None,
        "expansions": b"",
        "image_shards": [(fields["image_shard"], value_bytes)] if fields["image_shard"] else [],
    }


def _failures(stored: Sequence[Any]) -> list[Failure]:
    return [Failure(number=number, kind=kind, detail=detail) for number, kind, detail in stored]
