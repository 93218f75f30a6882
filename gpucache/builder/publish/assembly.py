"""Joins the parts into the index, the list of rejected rows and the manifest."""

import collections
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import msgpack
import numpy as np
import xxhash

from gpucache.builder.job import Job
from gpucache.builder.parts import Part, read_part
from gpucache.builder.publish.groups import Groups
from gpucache.builder.read.chunks import origin_of
from gpucache.builder.scratch import Scratch
from gpucache.builder.tokens.vocabulary import spellings
from gpucache.errors import RowError
from gpucache.recipes.fingerprint import essential, fingerprint
from gpucache.store.files import File, new_path, seal
from gpucache.store.index import IMAGE, TABLES, Index, scan
from gpucache.store.manifest import Manifest, digest
from gpucache.store.table import Table, TableWriter


class Assembly:
    """A row's fate is settled here, because its image may have been checked in another chunk."""

    def __init__(self, job: Job, scratch: Scratch, parts: Sequence[File]) -> None:
        self._job = job
        self._scratch = scratch
        self._parts = parts
        self._groups = Groups(job.out, scratch.images)
        self._image_shards: list[File] = []
        self._record_shards: list[File] = []
        self._rejections = collections.Counter[str]()
        self._notes = collections.Counter[str]()
        self._token_ids: set[int] = set()
        self._rows_digest, self._images_digest = xxhash.xxh3_64(), xxhash.xxh3_64()
        self._samples = self._images = self._tokens = 0
        self.first_reasons: dict[str, str] = {}

    def run(self, sources: list[dict[str, Any]], rejected: Path, extended: Manifest | None) -> Manifest:
        out, recipe = self._job.out, self._job.recipe
        with TableWriter(out, "images", IMAGE) as images:
            for file in self._parts:
                self._add_images(read_part(out, file.name), images)
        image_table = Table(out, images.file, IMAGE)
        with contextlib.ExitStack() as stack:
            names = ("samples", "slots", "spans")
            writers = {name: stack.enter_context(TableWriter(out, name, TABLES[name])) for name in names}
            log = stack.enter_context(rejected.open("w", encoding="utf-8", errors="backslashreplace"))
            for file in self._parts:
                self._add_samples(read_part(out, file.name), image_table, writers, log)
        tables = {name: writer.file for name, writer in {**writers, "images": images}.items()}
        index, safe_length = Index(out, tables), 0
        for positions in scan(len(index)):
            outline = index.outline(positions)
            safe_length = max(safe_length, recipe.safe_length(outline))
            self._notes.update(recipe.notes(outline))
        vocabulary = new_path(out, "vocabulary", "msgpack")
        vocabulary.write_bytes(msgpack.packb(spellings(recipe.processor, self._token_ids)))
        # Tokens added since the first build, or another pad token, must not make this another cache.
        settings = extended.settings if extended else recipe.settings()
        still_covered = extended and max(self._token_ids, default=0) < extended.tokenizer["size"]
        tokenizer = extended.tokenizer if extended and still_covered else fingerprint(recipe.processor)
        content = [self._rows_digest.hexdigest(), self._images_digest.hexdigest()]
        return Manifest(
            identity=digest([recipe.name, essential(settings), tokenizer, self._job.policies(), content]),
            model=extended.model if extended else self._job.model,
            recipe=recipe.name,
            settings=settings,
            tokenizer=tokenizer,
            policies=self._job.policies(),
            sources=sources,
            samples=self._samples,
            images=self._images,
            tokens=self._tokens,
            rejections=dict(self._rejections.most_common()),
            notes=dict(+self._notes),
            safe_length=safe_length,
            tables=tables,
            vocabulary=seal(vocabulary),
            record_shards=self._record_shards,
            image_shards=self._image_shards,
            parts=list(self._parts),
        )

    def _add_images(self, part: Part, writer: TableWriter) -> None:
        rows = part.table("images")
        rows["shard"] = len(self._image_shards)
        writer.append(rows)
        self._image_shards += filter(None, [part.image_shard])
        self._images += len(rows) - len(part.image_errors)
        self._images_digest.update(np.array([stamp.digest or 0 for stamp in part.stamps], "<u8").tobytes())
        self._notes.update(part.notes)
        for failure in part.image_errors:
            self._scratch.note_failure(*failure)
        counts = part.table("samples")["slots"]
        self._groups.join(part.table("slots")["image"], np.arange(len(counts)).repeat(counts))

    def _add_samples(self, part: Part, images: Table, writers: dict[str, TableWriter], log: TextIO) -> None:
        samples, slots, spans = map(part.table, ("samples", "slots", "spans"))
        errors = {row: RowError(kind, detail) for row, kind, detail in part.row_errors}
        owners = np.arange(len(samples)).repeat(samples["slots"])
        accepted = np.ones(len(samples), bool)
        for slot in np.flatnonzero(images.take(slots["image"])["size"] == 0).tolist():
            accepted[owners[slot]] = False
            errors.setdefault(
                part.sample_rows[owners[slot]], self._scratch.failure(int(slots["image"][slot]))
            )
        for row, error in sorted(errors.items()):
            self._reject(*origin_of(part.origins, row), error, log)
        slots, spans = slots[accepted[owners]], spans[accepted.repeat(samples["spans"])]
        samples = samples[accepted]

        def starts(column: str) -> Any:
            return samples[column].cumsum(dtype=np.int64) - samples[column]

        first_images = np.append(slots["image"], -1)[np.where(samples["slots"] > 0, starts("slots"), -1)]
        samples["group"] = self._groups.number(first_images)
        samples["shard"] = len(self._record_shards)
        samples["first_token"] = self._tokens + starts("length")
        samples["first_slot"] = writers["slots"].rows + starts("slots")
        samples["first_span"] = writers["spans"].rows + starts("spans")
        for name, rows in (("samples", samples), ("slots", slots), ("spans", spans)):
            writers[name].append(rows)
        self._record_shards += filter(None, [part.record_shard])
        self._samples += len(part) - len(errors)
        self._tokens += int(samples["length"].sum(dtype=np.int64))
        self._token_ids.update(part.token_ids)
        self._rows_digest.update(part.row_hashes)

    def _reject(self, source: str, row: int, error: RowError, log: TextIO) -> None:
        self._rejections[error.kind] += 1
        self.first_reasons.setdefault(error.kind, f"{source}, row {row}: {error.detail}")
        log.write(json.dumps({"source": source, "row": row, "reason": str(error)}, ensure_ascii=False) + "\n")
