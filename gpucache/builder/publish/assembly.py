"""Joins the parts into the index and the list of rejected rows."""

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import xxhash

from gpucache._numbers import Flags, Ints, owners_of, starts_of
from gpucache.builder.publish.split_groups import NO_IMAGE, SplitGroups
from gpucache.builder.scratch import FailedImages
from gpucache.errors import RowError
from gpucache.store.expansions import ExpansionTable
from gpucache.store.files import File
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN
from gpucache.store.manifest import PIXEL_BYTES_NOTE
from gpucache.store.parts import Counts, Part, read_part, rows_of
from gpucache.store.prompts import PROMPT, PROMPTS
from gpucache.store.rejected import Rejection, open_rejections, write_rejection
from gpucache.store.table import Entries, Table, TableWriter


class _Writers(NamedTuple):
    samples: TableWriter
    slots: TableWriter
    spans: TableWriter
    prompts: TableWriter | None


class Assembly:
    """After `run`, its attributes are what the manifest needs.

    A row's fate is settled only here, because its image may have been checked in another chunk.
    """

    def __init__(self, folder: Path, parts: Sequence[File], *, images: int, split: str) -> None:
        self.split = split
        self._folder = folder
        self._groups = SplitGroups(folder, images)
        self._rows_hash = xxhash.xxh3_64()
        self._images_hash = xxhash.xxh3_64()
        self._last_rejected: object = None
        self.parts = list(parts)
        self.tables: dict[str, File] = {}
        self.image_shards: dict[File, int] = {}  # with their numbers
        self.record_shards: list[File] = []
        self.expansions = ExpansionTable.of({})
        self.accepted_rows = self.images = self.tokens = 0
        self._token_occurs = np.zeros(0, bool)
        self.notes = collections.Counter[str]()
        self.rejections = collections.Counter[str]()
        self.first_reasons: dict[str, str] = {}

    @property
    def content_hashes(self) -> list[str]:
        return [self._rows_hash.hexdigest(), self._images_hash.hexdigest()]

    @property
    def token_ids(self) -> list[int]:
        occurring: list[int] = np.flatnonzero(self._token_occurs).tolist()
        return occurring

    def run(self, rejected: Path) -> None:
        with contextlib.closing(FailedImages(self._folder)) as failed:
            self._write_tables(rejected, failed)

    def _write_tables(self, rejected: Path, failed: FailedImages) -> None:
        folder = self._folder
        has_prompts = True  # a part of format 1 has none, and nor do some recipes
        has_pixel_bytes = True  # nor has it counted those
        with TableWriter(folder, "images", IMAGE) as images:
            for file in self.parts:
                part = read_part(folder, file.name)
                self._add_images(part, images, failed)
                has_prompts &= len(part.records.prompts) == len(part.records.samples)
                has_pixel_bytes &= PIXEL_BYTES_NOTE in part.images.notes or not part.images.notes
        if not has_pixel_bytes:
            del self.notes[PIXEL_BYTES_NOTE]
        if self.split == "content":
            self._groups.find_keys()
        image_table = Table(folder, images.file, IMAGE)
        with (
            TableWriter(folder, "samples", SAMPLE) as samples,
            TableWriter(folder, "slots", SLOT) as slots,
            TableWriter(folder, "spans", SPAN) as spans,
            TableWriter(folder, PROMPTS, PROMPT) if has_prompts else contextlib.nullcontext() as prompts,
            open_rejections(rejected) as log,
        ):
            for file in self.parts:
                part = read_part(folder, file.name)
                accepted = self._settle_rows(part, image_table, failed, log)
                self._add_samples(part, accepted, _Writers(samples, slots, spans, prompts))
        self.tables = {
            "samples": samples.file,
            "slots": slots.file,
            "spans": spans.file,
            "images": images.file,
        }
        if prompts is not None:
            self.tables[PROMPTS] = prompts.file

    def _add_images(self, part: Part, writer: TableWriter, failed: FailedImages) -> None:
        images = part.images
        entries = images.entries.copy()
        numbers = [
            self.image_shards.setdefault(shard.file, len(self.image_shards)) for shard in images.shards
        ]
        entries["shard"] = np.array(numbers or [0])[entries["shard"]]
        writer.append(entries)
        self.images += len(entries) - len(images.failures)
        self._images_hash.update(images.hashes.tobytes())
        if self.split == "content":
            self._groups.note_contents(part.first_image, images.hashes)
        self.notes.update(images.notes)
        self.expansions = self.expansions.joined(images.expansions)
        for failure in images.failures:
            failed.note(failure.number, failure.kind, failure.detail)
        self._groups.join(part.records.slots["image"], owners_of(part.records.samples["slots"]))

    def _settle_rows(self, part: Part, images: Table, failed: FailedImages, log: TextIO) -> Flags:
        """Lists the part's rejected rows, and returns which of its samples have all of their images."""
        records = part.records
        errors = {failure.number: RowError(failure.kind, failure.detail) for failure in records.failures}
        accepted = np.ones(len(records.samples), bool)
        slot_owner, slot_image = owners_of(records.samples["slots"]), records.slots["image"]
        for slot in np.flatnonzero(images.take(slot_image)["size"] == 0).tolist():
            sample = slot_owner[slot]
            accepted[sample] = False
            errors.setdefault(int(records.sample_rows[sample]), failed.reason(int(slot_image[slot])))

        origins = list(rows_of(part.origins)) if errors else []
        for row, error in sorted(errors.items()):
            if (origins[row], error.kind) == self._last_rejected:  # another of the same row's examples
                continue
            self._last_rejected = origins[row], error.kind
            source, number = origins[row]
            self.rejections[error.kind] += 1
            self.first_reasons.setdefault(error.kind, f"{source}, row {number}: {error.detail}")
            write_rejection(log, Rejection(source, number, error.kind, error.detail))
        self.accepted_rows += len(part) - len(errors)
        self._rows_hash.update(part.row_hashes)
        return accepted

    def _add_samples(self, part: Part, accepted: Flags, writers: _Writers) -> None:
        records = part.records
        # `compress` copies whole entries, where indexing with flags would go field by field.
        samples = records.samples.compress(accepted)
        slots = records.slots.compress(accepted.repeat(records.samples["slots"]))
        spans = records.spans.compress(accepted.repeat(records.samples["spans"]))
        samples["shard"] = len(self.record_shards)
        samples["first_token"] = self.tokens + starts_of(samples["length"])
        samples["first_slot"] = writers.slots.entries + starts_of(samples["slots"])
        samples["first_span"] = writers.spans.entries + starts_of(samples["spans"])
        if self.split == "content":
            row_hashes = np.frombuffer(part.row_hashes, "<i8")[records.sample_rows][accepted]
            samples["group"] = self._groups.key(_first_images(samples, slots), row_hashes)
        else:
            samples["group"] = self._groups.number(_first_images(samples, slots))
        writers.samples.append(samples)
        writers.slots.append(slots)
        writers.spans.append(spans)
        if writers.prompts is not None:
            writers.prompts.append(records.prompts.compress(accepted))

        if records.shard is not None:
            self.record_shards.append(records.shard)
        self.tokens += int(samples["length"].sum(dtype=np.int64))
        self._note_tokens(records.token_ids)
        self.notes.update(records.notes)

    def _note_tokens(self, ids: Counts) -> None:
        if (lacking := int(ids.max(initial=0)) + 1 - len(self._token_occurs)) > 0:
            self._token_occurs = np.pad(self._token_occurs, (0, lacking))
        self._token_occurs[ids] = True


def _first_images(samples: Entries, slots: Entries) -> Ints:
    first_images = np.full(len(samples), NO_IMAGE)
    has_image = samples["slots"] > 0
    first_slots = starts_of(samples["slots"])[has_image]
    first_images[has_image] = slots["image"][first_slots]
    return first_images
