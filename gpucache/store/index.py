"""The index: each sample's lengths, slots, supervised spans, image sizes and byte ranges, as arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpucache._numbers import Ints
from gpucache.store.files import File, damaged
from gpucache.store.manifest import MANIFEST
from gpucache.store.table import Rows, Table

_BYTE_RANGE = [("shard", "<u4"), ("size", "<u4"), ("offset", "<i8"), ("checksum", "<u8")]
SAMPLE = np.dtype(
    [
        *_BYTE_RANGE,
        ("first_token", "<i8"),  # the sum of the lengths of all earlier samples
        ("first_slot", "<i8"),
        ("first_span", "<i8"),
        ("group", "<i8"),  # samples joined by shared images, numbered by first appearance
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

SCAN_ROWS = 1 << 16


@dataclass(frozen=True)
class Outline:
    """All that the index knows of some samples. Slots and spans are listed sample by sample."""

    samples: Rows
    slots: Rows
    images: Rows  # one per slot
    spans: Rows
    slot_owner: Ints  # which of `samples` each slot belongs to
    span_owner: Ints

    def __len__(self) -> int:
        return len(self.samples)


class Index:
    def __init__(self, folder: Path, tables: dict[str, File]) -> None:
        self._folder = folder
        if tables.keys() != TABLES.keys():
            raise damaged(folder / MANIFEST, "does not list the four tables of the index")
        self.samples, self.slots, self.spans, self.images = (
            Table(folder, tables[name], dtype) for name, dtype in TABLES.items()
        )

    def __len__(self) -> int:
        return len(self.samples)

    def outline(self, positions: Ints) -> Outline:
        samples = self.samples.take(positions)
        slots, slot_owner = self._ragged(self.slots, samples["first_slot"], samples["slots"])
        spans, span_owner = self._ragged(self.spans, samples["first_span"], samples["spans"])
        return Outline(samples, slots, self.images.take(slots["image"]), spans, slot_owner, span_owner)

    def _ragged(self, table: Table, firsts: Ints, counts: Ints) -> tuple[Rows, Ints]:
        counts = counts.astype(np.int64)
        if counts.max(initial=0) > len(table):
            raise damaged(self._folder, "has an index that contradicts itself")
        owner = np.arange(len(counts)).repeat(counts)
        shift = firsts - (counts.cumsum() - counts)
        return table.take(np.arange(len(owner)) + shift[owner]), owner

    def samples_holding(self, tokens: Ints) -> Ints:
        """Which samples hold these places in the concatenation of all tokens."""
        low, span = np.zeros(len(tokens), np.int64), len(self)
        while span > 1:
            half = span // 2
            low += half * (self.samples.take(low + half)["first_token"] <= tokens)
            span -= half
        return low


def scan(count: int) -> Iterator[Ints]:
    """The numbers below `count`, in pieces small enough to keep memory flat."""
    for start in range(0, count, SCAN_ROWS):
        yield np.arange(start, min(start + SCAN_ROWS, count))
