"""The manifest of an assembled cache."""

import collections
from collections.abc import Sequence

import numpy as np

from gpucache._numbers import Ints
from gpucache.builder.job import Job
from gpucache.builder.publish.assembly import Assembly
from gpucache.builder.reuse.freshness import source_stamps
from gpucache.builder.tokens.vocabulary import spellings
from gpucache.sources.source import Source
from gpucache.store import planes
from gpucache.store.expansions import EXPANSIONS, write_expansions
from gpucache.store.index import Index, scan
from gpucache.store.manifest import LABELS_NOTE, UNANSWERED_NOTE, UNKNOWN_LABELS_NOTE, Manifest
from gpucache.store.settings import Provenance
from gpucache.store.vocabulary import write_vocabulary

_IGNORED_KEYS_COUNTED = 12
_IGNORED_KEYS_NAMED = 100
_LONGEST_KEY_SHOWN = 60


def make_manifest(
    job: Job, provenance: Provenance, assembly: Assembly, sources: Sequence[Source], extended: Manifest | None
) -> Manifest:
    """`extended` is the cache that this one adds to."""
    if extended:
        # Tokens added since the first build, or another pad token, must not make this another cache.
        provenance = provenance._replace(settings=extended.settings)
        if max(assembly.token_ids, default=0) < extended.tokenizer["size"]:
            provenance = provenance._replace(tokenizer=extended.tokenizer)

    recipe, tables = job.recipe.training, dict(assembly.tables)
    if assembly.expansions:
        of_dummy = recipe.vision.expansions_of([recipe.vision.smallest_picture])
        expansions = assembly.expansions.joined(of_dummy.pack())
        tables[EXPANSIONS] = write_expansions(job.out, expansions)
        recipe = recipe.with_expansions(expansions)

    index = Index(job.out, tables)
    safe_length, notes = 0, assembly.notes.copy()
    has_unanswered = notes.pop(UNANSWERED_NOTE, 0) > 0  # counted anew, as some may have lost an image
    for sample_ids in scan(len(index)):
        view = index.view(sample_ids)
        span_lengths = view.spans["end"] - view.spans["start"]
        if notes[UNKNOWN_LABELS_NOTE]:
            notes[LABELS_NOTE] += int(span_lengths.sum(dtype=np.int64))
        if has_unanswered:
            notes[UNANSWERED_NOTE] += len(view) - len(np.unique(view.span_owner[span_lengths > 0]))
        safe_length = max(safe_length, recipe.safe_length(view))
        notes.update(recipe.notes(view))
    for source in sources:
        notes.update(source.notes)
    if extended and extended.images and assembly.split == "content":
        joined = _vanished_groups(Index(job.out, extended.tables), index)
        notes["split groups were joined to others by the new rows, and may have changed sides"] = joined
    notes.update(_ignored_key_notes(sources))

    return Manifest(
        requires=(planes.FEATURE,) if job.images.store == "pixels" else (),
        identity=provenance.digest(assembly.content_hashes),
        model=extended.model if extended else job.model,
        context_length=job.context_length,
        recipe=provenance.recipe,
        encoder_version=provenance.encoder_version,
        settings=provenance.settings,
        tokenizer=provenance.tokenizer,
        special_tokens=provenance.special_tokens,
        policies=provenance.policies,
        split=assembly.split,
        sources=source_stamps(job, sources),
        samples=assembly.accepted_rows,
        images=assembly.images,
        tokens=assembly.tokens,
        rejections=dict(assembly.rejections.most_common()),
        notes={note: count for note, count in notes.items() if count > 0},
        safe_length=safe_length,
        tables=tables,
        vocabulary=write_vocabulary(job.out, spellings(job.recipe.encoder.processor, assembly.token_ids)),
        record_shards=assembly.record_shards,
        image_shards=list(assembly.image_shards),
        parts=assembly.parts,
    )


def _vanished_groups(old: Index, new: Index) -> int:
    def groups_with_images(index: Index) -> Ints:
        entries = (index.samples.take(sample_ids) for sample_ids in scan(len(index)))
        return np.unique(np.concatenate([np.unique(some["group"][some["slots"] > 0]) for some in entries]))

    return len(np.setdiff1d(groups_with_images(old), groups_with_images(new), assume_unique=True))


def _ignored_key_notes(sources: Sequence[Source]) -> dict[str, int]:
    ignored = collections.Counter[str]()
    for source in sources:
        ignored.update(source.ignored)
    keys = [(repr(key[:_LONGEST_KEY_SHOWN]), count) for key, count in ignored.most_common()]
    notes = {
        f"rows with the ignored key {key}, kept as a column": count
        for key, count in keys[:_IGNORED_KEYS_COUNTED]
    }
    if others := [key for key, _ in keys[_IGNORED_KEYS_COUNTED:]]:
        more = ", ..." if len(others) > _IGNORED_KEYS_NAMED else ""
        names = ", ".join(others[:_IGNORED_KEYS_NAMED])
        notes[f"more ignored keys, kept as columns: {names}{more}"] = len(others)
    return notes
