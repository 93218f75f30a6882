"""Decides what earlier work still holds. Resuming, appending and finding a cache stale are all this."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import xxhash

from gpucache.builder.job import Job
from gpucache.builder.overlap import Overlapper
from gpucache.builder.parts import Part, Stamp, parts_by_first_row, read_part, write_part
from gpucache.builder.read.chunks import Chunk, origin_of
from gpucache.builder.read.media import Found
from gpucache.errors import CacheError, StaleCacheError
from gpucache.recipes.fingerprint import setting_differences, tokenizer_differences
from gpucache.sources.source import Source
from gpucache.sources.storage import Storage
from gpucache.store.files import File, open_checked, seal
from gpucache.store.manifest import Manifest, digest


def stale(job: Job, change: str) -> StaleCacheError:
    return StaleCacheError(f"{job.out} is out of date: {change}. Pass --overwrite to rebuild it.")


def source_stamps(job: Job, sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Equal stamps mean that the same rows would be read, and their images sought in the same places."""
    stamps = []
    for source in sources:
        reading = {**vars(source.options), "storage_options": None, "columns": dict(source.options.columns)}
        stamp = source.stamp and digest([source.stamp, reading, job.media_dir, job.allow_urls])
        stamps.append({"name": source.name, "stamp": stamp})
    return stamps


def require_same_settings(job: Job, old: Manifest) -> None:
    recipe = job.recipe
    changes = tokenizer_differences(old.tokenizer, recipe.processor, templated=recipe.name.startswith("chat"))
    if old.recipe != recipe.name:
        changes.append(f"the recipe (was {old.recipe}, now {recipe.name})")
    else:
        changes += setting_differences(old.settings, recipe.settings())
    changes += setting_differences(old.policies, job.policies())
    if changes:
        raise stale(job, f"it differs in {'; '.join(changes)}")


def is_current(job: Job, old: Manifest, sources: Sequence[Source]) -> bool:
    """The quick answer, from sizes and times alone. After a no, the rows are compared by content."""
    stamps = [entry["stamp"] for entry in source_stamps(job, sources)]
    if None in stamps or stamps != [entry["stamp"] for entry in old.sources]:
        return False
    storage = Storage(job.storage_options)

    def unchanged(stamp: Stamp) -> bool:
        for location in stamp.locations:
            with contextlib.suppress(OSError, ValueError):
                return storage.stat(location)[:2] == (stamp.size, stamp.version) and not stamp.retry
        return stamp.retry or not stamp.locations

    images = (stamp for file in old.parts for stamp in read_part(job.out, file.name).stamps)
    return all(Overlapper().map(unchanged, images))


class EarlierWork:
    """The parts of unfinished builds, and of the published cache unless it is being overwritten."""

    def __init__(self, job: Job, settings: str, old: Manifest | None, *, resume: bool) -> None:
        self._job = job
        self._settings = settings
        self._published = {file.name for file in old.parts} if old else set()
        self._names = parts_by_first_row(job.out) if resume else {}
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()
        self._binding: Part | None = None
        self._candidates: list[tuple[str, Part]] = []

    def rows_at(self, first_row: int) -> int | None:
        """Load the parts that begin here. A chunk must be cut to their length to be compared with them."""
        self._binding, self._candidates = None, []
        for name in self._names.pop(first_row, ()):
            if name not in self._published:
                with contextlib.suppress(CacheError):  # a kill may have cut it short
                    part = read_part(self._job.out, name)
                    for shard in part.shards():
                        open_checked(self._job.out, shard).close()
                    self._candidates += [(name, part)] * (part.settings == self._settings)
            elif not self._job.overwrite:
                self._binding = read_part(self._job.out, name)
                self._candidates.insert(0, (name, self._binding))
        return len(self._candidates[0][1]) if self._candidates else None

    def reuse(self, chunk: Chunk) -> File | None:
        """A part that holds for `chunk`. Raises if the chunk contradicts the published cache."""
        for name, part in self._candidates:
            try:
                stamps = self._compare(part, chunk)
            except StaleCacheError:
                if part is self._binding:
                    raise
                continue
            if stamps is None:
                continue
            if (stamps, chunk.origins) == (part.stamps, part.origins):
                return seal(self._job.out / name)
            # Noting the new names and times spares the next run from hashing the files again.
            return write_part(self._job.out, dataclasses.replace(part, stamps=stamps, origins=chunk.origins))
        return None

    def _compare(self, part: Part, chunk: Chunk) -> list[Stamp] | None:
        """Fresh stamps if the part holds, and None if the chunk only needs doing again."""
        for row in range(len(chunk) * (part.row_hashes != chunk.row_hashes)):
            if part.row_hashes[8 * row : 8 * row + 8] != chunk.row_hashes[8 * row : 8 * row + 8]:
                source, number = origin_of(chunk.origins, row)
                raise stale(self._job, f"row {number} of {source} has changed")
        if len(chunk) < len(part):
            source, number = origin_of(part.origins, len(chunk))
            raise stale(self._job, f"its rows from row {number} of {source} on are gone")
        if part.numbering != chunk.numbering:
            return None
        stamps = list(self._overlapper.map(self._restamp, zip(part.stamps, chunk.images, strict=True), 16))
        return None if None in stamps else [stamp for stamp in stamps if stamp is not None]

    def _restamp(self, pair: tuple[Stamp, Found]) -> Stamp | None:
        old, found = pair
        new = old._replace(locations=found.locations, size=found.size, version=found.version)
        if old.retry:
            return new if found.error is not None and not found.version else None
        if new == old and (found.version or not found.locations):
            return old
        name = (old.locations or ("in a row",))[0]
        if found.error is not None and old.digest is not None:
            raise stale(self._job, f"the image {name} is gone or unreadable")
        if old.size != found.size or (old.digest is not None and old.digest != self._digest(found)):
            raise stale(self._job, f"the image {(found.locations or (name,))[0]} has changed")
        return new

    def _digest(self, found: Found) -> int | None:
        try:
            return xxhash.xxh3_64_intdigest(
                self._storage.read(found.locations[0], self._job.images.max_image_bytes)
            )
        except OSError:
            return None
