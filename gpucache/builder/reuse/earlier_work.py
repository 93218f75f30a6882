"""Compares each chunk with the parts that begin at the same row.

Resuming a killed build, appending to a cache and finding that a row has changed are all this.
"""

import dataclasses
import functools
from typing import NamedTuple

from gpucache.builder.job import Job
from gpucache.builder.overlap import Overlapper
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.read.media import ImageFile
from gpucache.builder.reuse.freshness import stale
from gpucache.errors import CacheError, StaleCacheError
from gpucache.sources.storage import Storage
from gpucache.store.files import File, open_checked, seal
from gpucache.store.hashes import ROW_HASH_BYTES, columns_hash, image_hash
from gpucache.store.manifest import FORMAT_VERSION, Manifest
from gpucache.store.parts import Part, origin_of, parts_by_first_row, read_part, write_part
from gpucache.store.stamps import ImageStamp, Stamps
from gpucache.store.verify import is_whole

_HASHED_AT_ONCE = 16


class Candidate(NamedTuple):
    name: str
    part: Part
    published: bool  # so a chunk that contradicts it makes the cache stale


class EarlierWork:
    """The parts of unfinished builds, and of the published cache unless it is being overwritten."""

    def __init__(
        self, job: Job, provenance: str, old: Manifest | None, *, resume: bool, is_new: bool
    ) -> None:
        """`is_new` says that another process has only just published `old`, so that it may be reused."""
        self._job = job
        self._provenance = provenance
        self._published = {file.name for file in old.parts} if old else set()
        if job.overwrite and is_new:
            self._published = set()
        self._names = parts_by_first_row(job.out) if resume else {}
        self._storage = Storage(job.storage_options)
        self._overlapper = Overlapper()
        self._is_whole = functools.cache(functools.partial(is_whole, job.out))

    def load_candidates(self, first_row: int) -> list[Candidate]:
        """The parts that begin at this row, the published one first. Cut the chunk to the first's size."""
        candidates: list[Candidate] = []
        for name in self._names.pop(first_row, ()):
            if name not in self._published:
                part = self._load_unpublished(name)
                # Without columns its records are an earlier release's.
                if part is not None and part.provenance == self._provenance and part.columns is not None:
                    candidates.append(Candidate(name, part, published=False))
            elif not self._job.overwrite:
                candidates.insert(0, Candidate(name, read_part(self._job.out, name), published=True))
        return candidates

    def reuse(self, chunk: Chunk, candidates: list[Candidate]) -> File | None:
        """A part that holds for `chunk`. Raises if the chunk contradicts the published cache.

        One whose records must be checked, or written with other columns, is left in the chunk for a worker.
        """
        for name, part, published in candidates:
            try:
                stamps = self._compare(part, chunk)
            except StaleCacheError:
                if published:
                    raise
                continue
            if stamps is None:
                continue
            has_same_columns = part.columns in (None, columns_hash(chunk.columns))
            records_hold = has_same_columns and part.format_version == FORMAT_VERSION
            lookups = chunk.all_lookups()
            if records_hold and (stamps, chunk.origins, lookups) == (
                part.images.stamps,
                part.origins,
                part.lookups,
            ):
                return seal(self._job.out / name)
            # Noting the new names and times spares the next run from hashing the files again.
            images = dataclasses.replace(part.images, stamps=stamps)
            renewed = dataclasses.replace(part, images=images, origins=chunk.origins, lookups=lookups)
            if records_hold:
                return write_part(self._job.out, renewed)
            chunk.earlier = renewed
            break
        return None

    def _load_unpublished(self, name: str) -> Part | None:
        try:
            part = read_part(self._job.out, name)
            for shard in part.shards():
                open_checked(self._job.out, shard).close()
        except CacheError:  # a kill may have cut it short
            return None
        # Overwriting is also the cure for damage, and this part may take images from a damaged shard.
        return part if not self._job.overwrite or all(map(self._is_whole, part.shards())) else None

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
        source, number = origin_of(part.origins, len(chunk))
        raise stale(self._job, f"its rows from row {number} of {source} on are gone")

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
