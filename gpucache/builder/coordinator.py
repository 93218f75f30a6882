"""Runs a build: owns the folder, has the parts built, and publishes the result."""

import dataclasses
import os
import shutil
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path

from gpucache._text import human_bytes
from gpucache.builder.dispatch import build_parts
from gpucache.builder.job import Job
from gpucache.builder.publish.assembly import Assembly
from gpucache.builder.publish.compaction import compacted
from gpucache.builder.publish.manifest import make_manifest
from gpucache.builder.publish.rejections import require_few_rejections
from gpucache.builder.read.inputs import Inputs
from gpucache.builder.reuse.candidates import Candidates
from gpucache.builder.reuse.freshness import is_current, require_same_settings, stale
from gpucache.builder.reuse.old_images import catalogue_of
from gpucache.builder.reuse.verdict import conditions_of
from gpucache.builder.scratch import clean_scratch
from gpucache.builder.summary import summary
from gpucache.builder.workers.executors import open_executor
from gpucache.builder.workers.worker import Worker
from gpucache.errors import CacheError, StaleCacheError
from gpucache.sources.source import Source
from gpucache.store.cache import Cache
from gpucache.store.files import new_path, open_checked
from gpucache.store.folder import owning, publish, sweep
from gpucache.store.manifest import MANIFEST, REJECTED, Manifest, read_manifest


def run_build(job: Job, inputs: Inputs) -> Manifest:
    sources = inputs.sources
    began = time.monotonic()
    version_before = _manifest_version(job.out)
    try:
        with owning(job.out):
            # When every rank builds at once, what the first has just written is not built again by the next,
            # unless its rows are other ones.
            just_built = _manifest_version(job.out) != version_before
            old = _published(job)
            if old and _up_to_date(job, old, sources, just_built=just_built):
                require_few_rejections(old, job.max_rejected, first_reasons={}, listed_in=job.out / REJECTED)
                sweep(job.out, keep={file.name for file in old.files()})
                manifest = old
                headline = f"{job.out} is up to date."
            else:
                manifest = _build(job, inputs, old, just_built=just_built)
                headline = f"Built {job.out} in {time.monotonic() - began:.1f} s."
                if old and (old.identity, old.record_shards) == (manifest.identity, manifest.record_shards):
                    headline = f"{job.out} is up to date."
    except (OSError, sqlite3.Error) as error:
        if any(source.own_error is error for source in sources):
            raise
        raise _cannot_write(job.out, error) from error
    if not job.quiet:
        print(summary(headline, job.out, manifest, [line for source in sources for line in source.remarks]))
    return manifest


def _build(job: Job, inputs: Inputs, old: Manifest | None, *, just_built: bool) -> Manifest:
    provenance = job.provenance()
    conditions, checked_under = conditions_of(job, provenance), old.checked_under if old else None
    if conditions is not None and conditions == checked_under:
        job = dataclasses.replace(job, compares_pictures=False)
    resume = just_built or all(source.repeatable for source in inputs.sources)
    candidates = Candidates(job, provenance.work_digest(), old, resume=resume, is_new=just_built)
    draft = new_path(job.out, "draft", "tmp")
    extended = None if job.overwrite else old
    caches = [(cache.folder, cache.manifest) for cache in inputs.caches]
    with clean_scratch(job.out):
        catalogue = catalogue_of(job, old if job.overwrite else None, caches)
        with open_executor(job, Worker(job, provenance.work_digest(), catalogue)) as executor:
            built = build_parts(job, inputs, candidates, executor)
    parts = built.parts if catalogue is None else compacted(job.out, built.parts)
    assembly = Assembly(job.out, parts, images=built.images, split=_split_of(extended, inputs.caches))
    assembly.run(rejected=draft)
    manifest = make_manifest(job, provenance, assembly, inputs.sources, extended)
    manifest = dataclasses.replace(manifest, checked_under=conditions if built.was_checked else checked_under)

    # If this build fails, an old cache keeps its own list.
    rejected = draft.replace(job.out / ("rejected.new.jsonl" if old else REJECTED))
    require_few_rejections(
        manifest, job.max_rejected, first_reasons=assembly.first_reasons, listed_in=rejected
    )
    rejected.replace(job.out / REJECTED)
    if old and _is_same_but_for_names(old, manifest):
        sweep(job.out, keep={file.name for file in old.files()})
        return old
    publish(job.out, manifest)
    return manifest


def _split_of(extended: Manifest | None, caches_read: Sequence[Cache]) -> str:
    """A cache of format 1 keeps its split when it is extended, and hands it on to another model's."""
    if extended is not None:
        return extended.split
    return caches_read[0].manifest.split if len(caches_read) == 1 else "content"


def _is_same_but_for_names(old: Manifest, new: Manifest) -> bool:
    """Then the old one stays, because another rank may be about to open it."""
    return (old.parts, old.sources, old.format_version) == (new.parts, new.sources, new.format_version)


def _manifest_version(folder: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(folder / MANIFEST)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _published(job: Job) -> Manifest | None:
    if not (job.out / MANIFEST).exists():
        return None
    try:
        return read_manifest(job.out)
    except CacheError:
        if not job.overwrite:
            raise
        # Nothing tells its parts from an unfinished build's, and they may be damaged too.
        sweep(job.out, keep=set())
        return None


def _up_to_date(job: Job, old: Manifest, sources: Sequence[Source], *, just_built: bool) -> bool:
    """False if the rows must be compared. Raises if the cache is stale or damaged whatever they are."""
    if job.overwrite and not just_built:
        return False
    for file in old.files():
        open_checked(job.out, file).close()
    try:
        require_same_settings(job, old)
    except StaleCacheError:
        if job.overwrite:
            return False
        raise
    if all(source.repeatable for source in sources):
        return is_current(job, old, sources)
    if just_built:
        return False
    raise stale(job, "rows from Python are recognised only by a fingerprint=, and none was given")


def _cannot_write(folder: Path, error: Exception) -> CacheError:
    # LMDB reports a full disk as an input/output error, so the free space is worth stating.
    free = f" ({human_bytes(shutil.disk_usage(folder).free)} free)" if folder.exists() else ""
    return CacheError(
        f"Writing to {folder} failed: {error}. If the disk is full{free}, make room; otherwise check the "
        "folder's permissions. The same command resumes the build."
    )
