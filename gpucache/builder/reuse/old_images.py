"""Lists the images that a build may take over: from the cache that it replaces, and those that it reads."""

import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpucache._host import usable_cpus
from gpucache.builder.images.catalogue import Catalogue, Listing, content_key, file_key, write_listings
from gpucache.builder.job import Job
from gpucache.errors import CacheError, OptionError
from gpucache.store.files import File, damaged, new_path
from gpucache.store.manifest import SIZE_NOTES, Manifest
from gpucache.store.parts import ImageShard, PartImages, read_part
from gpucache.store.settings import POLICY_DEFAULTS
from gpucache.store.verify import is_whole

# What a checked image depends on, besides its bytes. Whether it was shrunk is seen image by image.
_POLICIES = [name for name in POLICY_DEFAULTS if name not in ("store", "processor_options")]


def catalogue_of(
    job: Job, replaced: Manifest | None, read: Sequence[tuple[Path, Manifest]]
) -> Catalogue | None:
    caches = []
    for folder, manifest in read:
        _require_same_policies(job, folder, manifest)
        caches.append(_OldCache(folder, manifest, _bring_shards(job, folder, manifest), is_source=True))
    if replaced is not None and not _other_policies(job, replaced):
        caches.append(_OldCache(job.out, replaced, _whole(job.out, replaced.image_shards), is_source=False))
    caches = [cache for cache in caches if cache.whole]
    if not caches:
        return None
    shards: dict[ImageShard, int] = {}
    filters = {
        cache.manifest.settings.get("filter") for cache in caches if cache.manifest.policies["store"] != "raw"
    }
    path = write_listings(job.out, (listing for cache in caches for listing in cache.listings(shards)))
    return Catalogue(
        path,
        list(shards),
        filter=filters.pop() if len(filters) == 1 else None,
        shrunk_sources=[
            _shrunk_for(folder, manifest) for folder, manifest in read if manifest.policies["store"] != "raw"
        ],
    )


class _OldCache:
    def __init__(self, folder: Path, manifest: Manifest, whole: set[File], *, is_source: bool) -> None:
        self._folder = folder
        self._is_source = is_source
        self.manifest = manifest
        self.whole = whole  # those of its image shards that pass their checksums

    def listings(self, shards: dict[ImageShard, int]) -> Iterator[Listing]:
        """Numbers the shards that it meets in `shards`."""
        for file in self.manifest.parts:
            try:
                images = read_part(self._folder, file.name).images
            except CacheError:
                if self._is_source:
                    raise
                continue
            # Format 1 counts what was done to its images, and does not say to which.
            has_untold_notes = images.noted is None and images.notes.keys() - SIZE_NOTES
            if self._is_source or not has_untold_notes:
                yield from self._of_part(images, shards)

    def _of_part(self, images: PartImages, shards: dict[ImageShard, int]) -> Iterator[Listing]:
        notes: dict[int, tuple[str, ...]] = {}
        for note, places in (images.noted or {}).items():
            for place in places:
                notes[place] = (*notes.get(place, ()), note)
        columns = images.entries["shard"].tolist(), images.entries["size"].tolist()
        for place, (stamp, shard_number, size) in enumerate(zip(images.stamps, *columns, strict=True)):
            if size == 0 or stamp.hash is None or images.shards[shard_number].file not in self.whole:
                continue
            keys = [content_key(stamp.hash)]
            if stamp.locations and stamp.version and not self._is_source:
                keys.append(file_key(stamp.locations[0], stamp.size, stamp.version))
            shard = shards.setdefault(images.shards[shard_number], len(shards))
            yield Listing(keys, shard, images.entries[place].tobytes(), stamp.hash, notes.get(place, ()))


def _shrunk_for(folder: Path, manifest: Manifest) -> str:
    max_pixels = manifest.policies["processor_options"].get("max_pixels")
    budget = f" --max-pixels {max_pixels}" if max_pixels else ""
    return f"{folder} has them for {manifest.model} --store {manifest.policies['store']}{budget}"


def _other_policies(job: Job, manifest: Manifest) -> list[str]:
    return [name for name in _POLICIES if manifest.policies.get(name) != job.policies().get(name)]


def _require_same_policies(job: Job, folder: Path, manifest: Manifest) -> None:
    if manifest.images and (names := _other_policies(job, manifest)):
        flags = " ".join(f"--{name.replace('_', '-')} {manifest.policies[name]}" for name in names)
        raise OptionError(f"The images of {folder} were stored under other options. Pass {flags} again.")


def _bring_shards(job: Job, folder: Path, manifest: Manifest) -> set[File]:
    """By hard links where the file system has them, so that either cache can be moved or deleted alone."""
    shards = set(manifest.image_shards)
    if broken := shards - _whole(folder, manifest.image_shards):
        raise damaged(folder / min(broken).name, "is missing or fails its checksum")
    for file in shards:
        source, target = folder / file.name, job.out / file.name
        if target.exists() and (target.samefile(source) or is_whole(job.out, file)):
            continue
        draft = new_path(job.out, "draft", "tmp")
        try:
            os.link(source, draft)
        except OSError:
            shutil.copyfile(source, draft)
            with draft.open("rb") as stream:
                os.fsync(stream.fileno())
        draft.replace(target)
    return shards


def _whole(folder: Path, files: list[File]) -> set[File]:
    with ThreadPoolExecutor(usable_cpus()) as pool:
        verdicts = pool.map(lambda file: is_whole(folder, file), files)
        return {file for file, verdict in zip(files, verdicts, strict=True) if verdict}
