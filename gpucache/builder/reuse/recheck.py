"""Tokenises a chunk of a format-1 cache again, and keeps its records only if they come out the same.

The release that wrote that format mislabelled some templates, and its manifest cannot tell which.
"""

import dataclasses
from collections import Counter
from typing import Any

from gpucache._iterators import in_lists
from gpucache.builder.job import Job
from gpucache.builder.read.chunks import Chunk
from gpucache.builder.reuse.freshness import stale
from gpucache.builder.tokens.write import encode
from gpucache.errors import RowError
from gpucache.store.manifest import FORMAT_VERSION
from gpucache.store.parts import Part, PartRecords, rows_of
from gpucache.store.records import record_ids
from gpucache.store.shard_reader import ShardReader

Stored = tuple[list[int], list[Any]]  # a record's IDs and its spans


def rechecked(job: Job, chunk: Chunk, part: Part) -> Part:
    stored = _stored_by_row(job, part.records)
    notes = Counter[str]()
    for row, (example, (source, number)) in enumerate(
        zip(chunk.examples, rows_of(chunk.origins), strict=True)
    ):
        records = encode(job.recipe, example, notes)
        now: list[Stored] = []
        if not isinstance(records, RowError):
            now = [(list(tokens.ids), [tuple(span) for span in tokens.spans]) for tokens, *_ in records]
        if now != stored.get(row, []):
            change = _change(stored.get(row, []), now)
            raise stale(job, f"an earlier release built it, and row {number} of {source} {change}")
    records_with_notes = dataclasses.replace(part.records, notes=dict(notes))
    return dataclasses.replace(part, format_version=FORMAT_VERSION, records=records_with_notes)


def _stored_by_row(job: Job, records: PartRecords) -> dict[int, list[Stored]]:
    by_row: dict[int, list[Stored]] = {}
    if records.shard is None:
        return by_row
    contents = ShardReader(job.out, [records.shard]).read(records.samples)
    spans_by_sample = in_lists(records.spans.tolist(), records.samples["spans"].tolist())
    for row, content, spans in zip(records.sample_rows.tolist(), contents, spans_by_sample, strict=True):
        by_row.setdefault(row, []).append((record_ids(content).tolist(), spans))
    return by_row


def _change(before: list[Stored], now: list[Stored]) -> str:
    if not before:
        return "was rejected then, and can now be read"
    if not now:
        return "is now rejected"
    if [ids for ids, _ in before] != [ids for ids, _ in now]:
        return "now gives other tokens"
    return "now has other labels"
