"""`manifest.json`: what a cache holds, what it was built from, and the files that make it up."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpucache.errors import CacheError
from gpucache.store import planes
from gpucache.store.files import File, damaged, file_from_stored, file_to_stored, open_inside
from gpucache.store.settings import FIRST_ENCODER_VERSION, Settings, digest, stored_policies

FORMAT_VERSION = 2
# What this reader understands of the features that a manifest can require.
KNOWN_FEATURES = frozenset({planes.FEATURE})
MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
MARKER = ".gpucache"

# These sums are kept among the notes, whose other keys are text for the summary.
RAW_BYTES_NOTE = "image bytes"
FITTED_BYTES_NOTE = "image bytes if fitted"
PIXEL_BYTES_NOTE = "image bytes as pixels"
SIZE_NOTES = RAW_BYTES_NOTE, FITTED_BYTES_NOTE, PIXEL_BYTES_NOTE
UNKNOWN_LABELS_NOTE = "labels that are the unknown token"
LABELS_NOTE = "labels"  # only beside the one above
UNANSWERED_NOTE = "rows have no answer: training leaves them out, and prompts_only=True gives them"
# Keys that came after the format's release. They are written only when they differ from these values.
_LATER_KEYS: dict[str, Any] = {
    "requires": [],
    "encoder_version": FIRST_ENCODER_VERSION,
    "special_tokens": {},
    "split": "order",
    "context_length": None,
    "checked_under": None,
}


class SourceStamp(NamedTuple):
    name: str
    stamp: str | None  # equal stamps mean that the same rows would be read; None if nothing can tell


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    requires: tuple[str, ...] = ()  # features without which a reader would misread the cache
    identity: str  # of the content: the same data and settings give the same identity
    model: str
    context_length: int | None  # the model's, if it is known
    recipe: str
    encoder_version: int
    settings: Settings
    tokenizer: Settings
    special_tokens: Settings  # those that the tokens depend on, by name
    policies: Settings
    checked_under: str | None = None  # the conditions under which its pixels were the stock processor's
    split: str  # what the index's split groups follow from: "content", or as in format 1 "order"
    sources: list[SourceStamp]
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

    @property
    def unanswered(self) -> int:
        return self.notes.get(UNANSWERED_NOTE, 0)

    @property
    def has_only_prompts(self) -> bool:
        return self.unanswered == self.samples

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files())

    def files(self) -> Iterator[File]:
        yield from self.tables.values()
        yield self.vocabulary
        yield from self.record_shards
        yield from self.image_shards
        yield from self.parts

    def to_json(self) -> bytes:
        """A line for each key, however long its value."""
        fields = _to_stored(self)
        fields["checksum"] = digest(fields)
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
        return ("{\n  " + ",\n  ".join(lines) + "\n}\n").encode()


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest:
    path = folder / name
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
        fields = {**_LATER_KEYS, **fields}
        if unknown := sorted(set(fields["requires"]) - KNOWN_FEATURES):
            raise CacheError(
                f"{path} needs {', '.join(unknown)}, which this gpucache lacks. Upgrade gpucache."
            )
        return _from_stored(fields)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, f"is not a valid manifest ({error})") from None


def _to_stored(manifest: Manifest) -> dict[str, Any]:
    fields = {
        "format_version": manifest.format_version,
        "requires": list(manifest.requires),
        "identity": manifest.identity,
        "model": manifest.model,
        "context_length": manifest.context_length,
        "recipe": manifest.recipe,
        "encoder_version": manifest.encoder_version,
        "settings": manifest.settings,
        "tokenizer": manifest.tokenizer,
        "special_tokens": manifest.special_tokens,
        "policies": manifest.policies,
        "checked_under": manifest.checked_under,
        "split": manifest.split,
        "sources": [{"name": source.name, "stamp": source.stamp} for source in manifest.sources],
        "samples": manifest.samples,
        "images": manifest.images,
        "tokens": manifest.tokens,
        "rejections": manifest.rejections,
        "notes": manifest.notes,
        "safe_length": manifest.safe_length,
        "tables": {name: file_to_stored(file) for name, file in manifest.tables.items()},
        "vocabulary": file_to_stored(manifest.vocabulary),
        "record_shards": [file_to_stored(file) for file in manifest.record_shards],
        "image_shards": [file_to_stored(file) for file in manifest.image_shards],
        "parts": [file_to_stored(file) for file in manifest.parts],
    }
    for key, default in _LATER_KEYS.items():
        if fields[key] == default:
            del fields[key]
    return fields


def _from_stored(fields: Mapping[str, Any]) -> Manifest:
    """Other keys are ignored: a writer that needs one understood lists a feature in `requires`."""
    return Manifest(
        format_version=fields["format_version"],
        requires=tuple(fields["requires"]),
        identity=fields["identity"],
        model=fields["model"],
        context_length=fields["context_length"],
        recipe=fields["recipe"],
        encoder_version=fields["encoder_version"],
        settings=fields["settings"],
        tokenizer=fields["tokenizer"],
        special_tokens=fields["special_tokens"],
        checked_under=fields["checked_under"],
        split=fields["split"],
        policies=stored_policies(fields["policies"]),
        sources=[SourceStamp(source["name"], source["stamp"]) for source in fields["sources"]],
        samples=fields["samples"],
        images=fields["images"],
        tokens=fields["tokens"],
        rejections=fields["rejections"],
        notes=fields["notes"],
        safe_length=fields["safe_length"],
        tables={name: file_from_stored(entry) for name, entry in fields["tables"].items()},
        vocabulary=file_from_stored(fields["vocabulary"]),
        record_shards=[file_from_stored(entry) for entry in fields["record_shards"]],
        image_shards=[file_from_stored(entry) for entry in fields["image_shards"]],
        parts=[file_from_stored(entry) for entry in fields["parts"]],
    )
