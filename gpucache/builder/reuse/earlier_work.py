"""Compares each chunk with the parts that begin at the same row.

Resuming a killed build, appending to a cache and finding that a row has changed are all this.
"""

import dataclasses
from typing import NamedTuple

from gpucache.builder.job import Job
from gpucache.builder.overlap import Overlapper
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.read.media import ImageFile
from gpucache.builder.reuse.candidates import Candidate
from gpucache.builder.reuse.freshness import rows_are_gone, stale
from gpucache.errors import CacheError, StaleCacheError
from gpucache.sources.storage import Storage
from gpucache.store.files import File, open_checked
from gpucache.store.hashes import ROW_HASH_BYTES, image_hash
from gpucache.store.manifest import FORMAT_VERSION
from gpucache.store.parts import Part, origin_of, read_part
from gpucache.store.stamps import ImageStamp, Stamps
from gpucache.store.verify import is_whole

_HASHED_AT_ONCE = 16


class Match(NamedTuple):
    part: Part
    name: str | None  # of its file, unless the part has been brought up to date


class EarlierWork:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()
        self._is_whole: dict[File, bool] = {}

    def matching_part(self, chunk: Chunk, candidates: list[Candidate]) -> Match | None:
        """One with the chunk's rows and images. Raises if the chunk contradicts the published cache."""
        for candidate in candidates:
            part = read_part(self._job.out, candidate.name)
            if not candidate.published and not all(map(self._can_be_used, part.shards())):
                continue
            try:
                stamps = self._compare(part, chunk)
            except StaleCacheError:
                if candidate.published:
                    raise
                continue
            if stamps is None:
                continue
            if (stamps, chunk.origins, chunk.lookups) == (part.images.stamps, part.origins, part.lookups):
                return Match(part, candidate.name)
            # Noting the new names and times spares the next run from hashing the files again.
            images = dataclasses.replace(part.images, stamps=stamps)
            return Match(
                dataclasses.replace(part, images=images, origins=chunk.origins, lookups=chunk.lookups), None
            )
        return None

    def _can_be_used(self, shard: File) -> bool:
        try:
            open_checked(self._job.out, shard).close()
        except CacheError:
            return False
        if not self._job.overwrite:
            return True
        # Overwriting is also the cure for damage, and a part may take images from a damaged shard.
        if shard not in self._is_whole:
            self._is_whole[shard] = is_whole(self._job.out, shard)
        return self._is_whole[shard]

    def _compare(self, part: Part, chunk: Chunk) -> Stamps | None:
        """Fresh stamps if the part holds, and None if the chunk only needs doing again."""
        if part.row_hashes != chunk.row_hashes:
            self._require_same_rows(part, chunk)
        if part.numbering != chunk.numbering:
            return None
        pairs = zip(part.images.stamps, chunk.new_images, strict=True)
        stamps = list(self._overlapper.map(lambda pair: self._restamp(*pair), pairs, _HASHED_AT_ONCE))
        return None if None in stamps else Stamps.of(filter(None, stamps))

    def _require_same_rows(self, part: Part, chunk: Chunk) -> None:
        for row in range(len(chunk)):
            place = slice(row * ROW_HASH_BYTES, (row + 1) * ROW_HASH_BYTES)
            if part.row_hashes[place] != chunk.row_hashes[place]:
                source, number = origin_of(chunk.origins, row)
                change = f"row {number} of {source} has changed"
                if part.format_version < FORMAT_VERSION:
                    change += ", or the earlier release that built the cache read it differently"
                raise stale(self._job, change)
        raise rows_are_gone(self._job, part, rows_left=len(chunk))

    def _restamp(self, old: ImageStamp, file: ImageFile) -> ImageStamp | None:
        """None if an image that was missing may now be read."""
        new = old._replace(locations=file.locations, size=file.size, version=file.version)
        if old.retry:
            still_missing = file.error is not None and not file.version
            return new if still_missing else None
        is_embedded = not file.locations
        if new == old and (file.version or is_embedded):
            return old
        name = old.locations[0] if old.locations else "in a row"
        if file.error is not None and old.hash is not None:
            raise stale(self._job, f"the image {name} is gone or unreadable")
        if old.size != file.size or (old.hash is not None and old.hash != self._hash(file)):
            raise stale(self._job, f"the image {file.location or name} has changed")
        return new

    def _hash(self, file: ImageFile) -> int | None:
        try:
            return image_hash(self._storage.read(file.location, self._job.images.max_image_bytes))
        except OSError:
            return None
