"""`manifest.json`: what a cache holds, what it was built from, and the files that make it up."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from gpucache.errors import CacheError
from gpucache.store.files import NAME, File, damaged, open_inside

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
MARKER = ".gpucache"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    identity: str  # of the content: the same data and settings give the same identity
    model: str
    recipe: str
    settings: dict[str, Any]
    tokenizer: dict[str, Any]
    policies: dict[str, Any]
    sources: list[dict[str, Any]]
    samples: int
    images: int
    tokens: int
    rejections: dict[str, int]
    notes: dict[str, int]
    safe_length: int  # a `max_length` of at least this leaves no sample out
    tables: dict[str, File]
    vocabulary: File
    record_shards: list[File]
    image_shards: list[File]
    parts: list[File]

    @property
    def rejected(self) -> int:
        return sum(self.rejections.values())

    def files(self) -> Iterator[File]:
        yield from self.tables.values()
        yield self.vocabulary
        yield from self.record_shards
        yield from self.image_shards
        yield from self.parts

    def to_json(self) -> bytes:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        lines = [
            f"{json.dumps(key)}: {json.dumps(value)}"
            for key, value in {**fields, "checksum": digest(fields)}.items()
        ]
        return ("{\n  " + ",\n  ".join(lines) + "\n}\n").encode()


def digest(value: object) -> str:
    """A fingerprint of JSON-able data that ignores the order of keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        if (folder / MARKER).exists():
            raise CacheError(
                f"The build of {folder} has not finished. Mend any fault that it reported, and run it again."
            )
        raise CacheError(f"{folder} is not a cache: it has no {MANIFEST}. Make one with `gpucache build`.")
    try:
        with open_inside(path) as stream:
            fields = json.load(stream)
        if fields["format_version"] > FORMAT_VERSION:
            raise CacheError(
                f"{path} has format version {fields['format_version']}, and this gpucache reads up to "
                f"version {FORMAT_VERSION}. Upgrade gpucache."
            )
        if fields.pop("checksum") != digest(fields):
            raise damaged(path, "fails its checksum")
        del fields["format_version"]
        fields["vocabulary"] = _file(fields["vocabulary"])
        fields["tables"] = {name: _file(entry) for name, entry in fields["tables"].items()}
        for key in ("record_shards", "image_shards", "parts"):
            fields[key] = [_file(entry) for entry in fields[key]]
        return Manifest(**fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"is not a valid manifest ({error})") from None


def _file(entry: list[Any]) -> File:
    file = File(*entry)
    if not NAME.fullmatch(file.name):
        raise ValueError(f"{file.name!r} is not the name of a file in the cache's folder")
    return file
