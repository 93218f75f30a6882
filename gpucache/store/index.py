"""The index: each sample's lengths, slots, supervised spans, image sizes and byte ranges, as arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpucache._numbers import Ints, owners_of, places_in
from gpucache.store.files import File, damaged
from gpucache.store.manifest import MANIFEST
from gpucache.store.prompts import PROMPT, PROMPTS
from gpucache.store.table import Entries, Table

# These types are the files' layout, so no column may be added or moved within a format version.
_BYTE_RANGE = [("shard", "<u4"), ("size", "<u4"), ("offset", "<i8"), ("checksum", "<u8")]
SAMPLE = np.dtype(
    [
        *_BYTE_RANGE,
        ("first_token", "<i8"),  # the sum of the lengths of all earlier samples
        ("first_slot", "<i8"),
        ("first_span", "<i8"),
        ("group", "<i8"),  # the same for samples that shared images join
        ("length", "<u4"),  # with one token per image
        ("slots", "<u4"),
        ("spans", "<u4"),
    ]
)
SLOT = np.dtype([("image", "<i8"), ("position", "<u4")])
SPAN = np.dtype([("start", "<u4"), ("end", "<u4")])
IMAGE = np.dtype(
    [
        *_BYTE_RANGE,  # size 0: the image was rejected, and no sample refers to it
        ("height", "<u4"),  # of the original picture, upright
        ("width", "<u4"),
        ("stored_height", "<u4"),  # of the stored bytes, before any rotation
        ("stored_width", "<u4"),
        ("orientation", "<u4"),  # EXIF, 1 to 8
    ]
)
TABLES = {"samples": SAMPLE, "slots": SLOT, "spans": SPAN, "images": IMAGE}

_SCAN_ENTRIES = 1 << 16


@dataclass(frozen=True)
class IndexView:
    """All that the index knows of some samples. Slots and spans are listed sample by sample."""

    samples: Entries
    slots: Entries
    images: Entries  # one for each slot
    spans: Entries
    slot_owner: Ints  # which of `samples` each slot belongs to
    span_owner: Ints

    def __len__(self) -> int:
        return len(self.samples)


class Index:
    def __init__(self, folder: Path, tables: dict[str, File]) -> None:
        """Tables that it does not know are left alone."""
        if not tables.keys() >= TABLES.keys():
            raise damaged(folder / MANIFEST, "does not list the four tables of the index")
        self._folder = folder
        self.samples = Table(folder, tables["samples"], SAMPLE)
        self.slots = Table(folder, tables["slots"], SLOT)
        self.spans = Table(folder, tables["spans"], SPAN)
        self.images = Table(folder, tables["images"], IMAGE)
        self.prompts = Table(folder, tables[PROMPTS], PROMPT) if PROMPTS in tables else None

    def __len__(self) -> int:
        return len(self.samples)

    def view(self, sample_ids: Ints) -> IndexView:
        samples = self.samples.take(sample_ids)
        slots, slot_owner = self._take_stretches(self.slots, samples["first_slot"], samples["slots"])
        spans, span_owner = self._take_stretches(self.spans, samples["first_span"], samples["spans"])
        return IndexView(samples, slots, self.images.take(slots["image"]), spans, slot_owner, span_owner)

    def samples_holding(self, tokens: Ints) -> Ints:
        """Which samples hold these places in the concatenation of all tokens.

        A binary search for all of them at once, which touches and so checks only the blocks on its way.
        """
        lowest = np.zeros(len(tokens), np.int64)
        candidates = len(self)
        while candidates > 1:
            half = candidates // 2
            middle_starts = self.samples.take(lowest + half)["first_token"]
            lowest[middle_starts <= tokens] += half
            candidates -= half
        return lowest

    def _take_stretches(self, table: Table, firsts: Ints, counts: Ints) -> tuple[Entries, Ints]:
        """Each sample's `count` entries from its `first` on, end to end, and the sample that each is of."""
        counts = counts.astype(np.int64)
        if counts.max(initial=0) > len(table):
            raise damaged(self._folder, "has an index that contradicts itself")
        return table.take(places_in(firsts, counts)), owners_of(counts)


def entries_of(dtype: np.dtype[Any], count: int, **columns: ArrayLike) -> Entries:
    """Entries with these columns, and zeros in the others."""
    entries = np.zeros(count, dtype)
    for name, values in columns.items():
        entries[name] = values
    return entries


def scan(count: int, at_once: int | None = None) -> Iterator[Ints]:
    """The numbers below `count`, in pieces that keep memory flat. Ask for fewer if their records are read."""
    at_once = at_once or _SCAN_ENTRIES
    for start in range(0, count, at_once):
        yield np.arange(start, min(start + at_once, count))
