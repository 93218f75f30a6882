"""Runs a build: owns the folder, reads the rows, hands out chunks, and publishes the result."""

import collections
import contextlib
import dataclasses
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from tqdm import tqdm

from gpucache._text import human_bytes, printable
from gpucache.builder.job import Job
from gpucache.builder.publish.assembly import Assembly
from gpucache.builder.read.chunks import Chunker
from gpucache.builder.read.media import MediaFinder
from gpucache.builder.reuse.earlier_work import (
    EarlierWork,
    is_current,
    require_same_settings,
    source_stamps,
    stale,
)
from gpucache.builder.scratch import Scratch
from gpucache.builder.summary import summary
from gpucache.builder.tokens.selfcheck import check_first_chunk
from gpucache.builder.workers.executors import Executor, open_executor
from gpucache.builder.workers.worker import Worker
from gpucache.errors import CacheError, DataError
from gpucache.recipes.fingerprint import essential, fingerprint
from gpucache.sources.reader import Entry, progress
from gpucache.sources.source import Source
from gpucache.store.files import File, new_path, open_checked
from gpucache.store.folder import owning, publish, sweep
from gpucache.store.manifest import MANIFEST, REJECTED, Manifest, digest, read_manifest

_REASONS_SHOWN = 5
_KEYS_SHOWN = 12


def run_build(job: Job, sources: Sequence[Source], entries: Iterator[Entry]) -> Manifest:
    began, before = time.monotonic(), _version(job.out)
    try:
        with owning(job.out):
            # When every rank builds at once, what the first has just written is not overwritten by the next.
            just_built = _version(job.out) != before
            if just_built:
                job = dataclasses.replace(job, overwrite=False)
            old = _published(job)
            if old and not job.overwrite and _up_to_date(job, old, sources, just_built=just_built):
                _require_few_rejections(job, old, {}, job.out / REJECTED)
                sweep(job.out, {file.name for file in old.files()})
                headline, manifest = f"{job.out} is up to date.", old
            else:
                manifest = _build(job, sources, entries, old)
                headline = f"Built {job.out} in {time.monotonic() - began:.1f} s."
    except (OSError, sqlite3.Error) as error:
        raise _cannot_write(job.out, error) from error
    if not job.quiet:
        print(summary(headline, job.out, manifest))
    return manifest


def _version(folder: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(folder / MANIFEST)
        return status.st_ino, status.st_mtime_ns
    return None


def _published(job: Job) -> Manifest | None:
    if not (job.out / MANIFEST).exists():
        return None
    try:
        return read_manifest(job.out)
    except CacheError:
        if not job.overwrite:
            raise
        sweep(
            job.out, set()
        )  # nothing tells its parts from an unfinished build's, and they may be damaged too
        return None


def _up_to_date(job: Job, old: Manifest, sources: Sequence[Source], *, just_built: bool) -> bool:
    """False if the rows must be compared. Raises if the cache is stale or damaged whatever they are."""
    for file in old.files():
        open_checked(job.out, file).close()
    require_same_settings(job, old)
    if not all(source.repeatable for source in sources):
        if just_built:
            return True
        raise stale(job, "rows from Python are recognised only by a fingerprint=, and none was given")
    return is_current(job, old, sources)


def _build(job: Job, sources: Sequence[Source], entries: Iterator[Entry], old: Manifest | None) -> Manifest:
    recipe = job.recipe
    settings = digest(
        [recipe.name, essential(recipe.settings()), fingerprint(recipe.processor), job.policies()]
    )
    earlier = EarlierWork(job, settings, old, resume=all(source.repeatable for source in sources))
    rejected = new_path(job.out, "draft", "tmp")
    with contextlib.ExitStack() as stack:
        with open_executor(job, Worker(job, settings)) as executor:
            scratch = stack.enter_context(contextlib.closing(Scratch(job.out)))
            parts = _build_parts(job, sources, Chunker(entries, MediaFinder(job), scratch), earlier, executor)
        assembly = Assembly(job, scratch, parts)
        manifest = assembly.run(source_stamps(job, sources), rejected, None if job.overwrite else old)
    manifest = dataclasses.replace(manifest, notes={**manifest.notes, **_ignored_key_notes(sources)})
    listed = job.out / ("rejected.new.jsonl" if old else REJECTED)
    rejected.replace(listed)
    _require_few_rejections(job, manifest, assembly.first_reasons, listed)
    listed.replace(job.out / REJECTED)
    publish(job.out, manifest)
    return manifest


def _build_parts(
    job: Job, sources: Sequence[Source], chunker: Chunker, earlier: EarlierWork, executor: Executor
) -> list[File]:
    parts: dict[int, File] = {}
    running: dict[Future[File], tuple[int, int]] = {}
    checked = False
    with tqdm(desc="Building", unit=" rows", smoothing=0.1, disable=job.quiet) as bar:

        def collect(most_running: int) -> None:
            while len(running) > most_running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    first_row, rows = running.pop(future)
                    parts[first_row] = future.result()
                    bar.update(rows)

        while True:
            chunk = chunker.take(earlier.rows_at(chunker.rows))
            part = earlier.reuse(chunk)
            if not chunk:
                break
            if share := progress(sources):
                bar.total = max(chunker.rows, round(chunker.rows / share))
            if part is not None:
                parts[chunk.first_row] = part
                bar.update(len(chunk))
                continue
            if not checked:
                check_first_chunk(job, chunk)
                checked = True
            running[executor.submit(chunk)] = chunk.first_row, len(chunk)
            collect(executor.slots)
        bar.total = chunker.rows
        collect(0)
    return [parts[first_row] for first_row in sorted(parts)]


def _ignored_key_notes(sources: Sequence[Source]) -> dict[str, int]:
    ignored = sum((source.ignored for source in sources), collections.Counter[str]())
    return {
        f"rows with the ignored key {key[:60]!r}": count for key, count in ignored.most_common(_KEYS_SHOWN)
    }


def _require_few_rejections(
    job: Job, manifest: Manifest, first_reasons: dict[str, str], listed: Path
) -> None:
    rows = manifest.samples + manifest.rejected
    if manifest.samples and manifest.rejected / rows <= job.max_rejected:
        return
    reasons = [
        f"  {count:,} {kind}" + (f" (the first: {first_reasons[kind]})" if first_reasons else "")
        for kind, count in list(manifest.rejections.items())[:_REASONS_SHOWN]
    ]
    limit = f", more than --max-rejected {job.max_rejected:g} allows" if manifest.samples else ""
    remedy = "Fix them" + (", or raise --max-rejected: the work done is reused." if manifest.samples else ".")
    lines = [
        f"{manifest.rejected:,} of {rows:,} rows were rejected{limit}:",
        *reasons,
        f"All are in {listed}. {remedy}",
    ]
    raise DataError(printable("\n".join(lines)))


def _cannot_write(folder: Path, error: Exception) -> CacheError:
    # LMDB reports a full disk as an input/output error, so the free space is worth stating.
    free = f" ({human_bytes(shutil.disk_usage(folder).free)} free)" if folder.exists() else ""
    return CacheError(
        f"Writing to {folder} failed: {error}. If the disk is full{free}, make room; otherwise check the "
        "folder's permissions. The same command resumes the build."
    )
