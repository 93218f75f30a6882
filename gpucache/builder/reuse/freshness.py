"""Whether a published cache is still what its job would build, as far as sizes and times can tell."""

import contextlib
import functools
import os
from collections.abc import Sequence

from gpucache.builder.job import Job
from gpucache.builder.overlap import Overlapper
from gpucache.errors import StaleCacheError
from gpucache.recipes.drift import drift
from gpucache.recipes.fingerprint import tokenizer_differences
from gpucache.sources.source import Source
from gpucache.sources.storage import Storage
from gpucache.store.hashes import source_stamp
from gpucache.store.manifest import FORMAT_VERSION, Manifest, SourceStamp
from gpucache.store.parts import Part, origin_of, read_part
from gpucache.store.settings import POLICY_DEFAULTS, differences
from gpucache.store.stamps import ImageStamp


def stale(job: Job, change: str) -> StaleCacheError:
    return StaleCacheError(
        f"{job.out} is out of date: {change}. Pass --overwrite (in Python, overwrite=True) to rebuild it."
    )


def rows_are_gone(job: Job, part: Part, rows_left: int) -> StaleCacheError:
    source, number = origin_of(part.origins, rows_left)
    return stale(job, f"its rows from row {number} of {source} on are gone")


def require_same_settings(job: Job, old: Manifest) -> None:
    recipe, encoder = job.recipe.training, job.recipe.encoder
    changes = tokenizer_differences(old.tokenizer, encoder.processor, templated=encoder.uses_template)
    changes = changes or drift(job.out, old, encoder.processor, templated=encoder.uses_template)
    if old.recipe != recipe.name:
        changes.append(f"the recipe (was {old.recipe}, now {recipe.name})")
    else:
        changes += differences(old.settings, recipe.settings(), recipe.defaults())
        if old.encoder_version != encoder.version:
            changes.append(f"the encoder's version (was {old.encoder_version}, now {encoder.version})")
    changes += differences(old.policies, job.policies(), POLICY_DEFAULTS)
    if changes and old.format_version < FORMAT_VERSION and "added_stop" in "".join(changes):
        raise stale(job, "an earlier release built it, and left its answers without a stop token")
    if changes:
        raise stale(job, f"it differs in {'; '.join(changes)}")


def source_stamps(job: Job, sources: Sequence[Source]) -> list[SourceStamp]:
    return [SourceStamp(source.name, _stamp_of(job, source)) for source in sources]


def is_current(job: Job, old: Manifest, sources: Sequence[Source]) -> bool:
    """The quick answer, from sizes and times alone. After a no, the rows are compared by content."""
    if old.format_version < FORMAT_VERSION and os.access(job.out, os.W_OK):
        return False  # its records must be checked once, which a read-only cache could not note
    stamps = [_stamp_of(job, source) for source in sources]
    if None in stamps or stamps != [source.stamp for source in old.sources]:
        return False
    is_unchanged = functools.partial(_is_unchanged, Storage(job.storage_options))
    overlapper = Overlapper()
    for file in old.parts:
        part = read_part(job.out, file.name)
        if part.lookups.working_folder not in (None, os.getcwd()):
            return False
        if not all(overlapper.map(is_unchanged, [*part.images.stamps, *part.lookups.stamps])):
            return False
    return True


def _stamp_of(job: Job, source: Source) -> str | None:
    if not source.stamp:
        return source.stamp
    options = source.options
    return source_stamp(
        source.stamp,
        encoding=options.encoding,
        columns=options.columns,
        max_row_bytes=options.max_row_bytes,
        max_json_depth=options.max_json_depth,
        max_images=options.max_images,
        media_dir=job.media_dir,
        allow_urls=job.allow_urls,
        prompt=options.prompt.text if options.prompt else None,
        response=options.response.text if options.response else None,
        ignore=options.ignore,
        unanswered=options.unanswered,
    )


def _is_unchanged(storage: Storage, stamp: ImageStamp) -> bool:
    for location in stamp.locations:
        with contextlib.suppress(OSError, ValueError):
            now = storage.stat(location)
            return now.size == stamp.size and now.version == stamp.version and not stamp.retry
    was_missing, is_embedded = stamp.retry and stamp.hash is None, not stamp.locations
    return was_missing or (is_embedded and not stamp.retry)
