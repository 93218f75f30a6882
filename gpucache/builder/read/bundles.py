"""Does all that a row needs before it has a place in the cache, and bundles it with its neighbours."""

import collections
import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpucache.builder.overlap import Overlapper
from gpucache.builder.read.checks import Checks, details_to_check
from gpucache.builder.read.media import MISSING, ImageFile, MediaFinder
from gpucache.builder.read.packed_rows import FoundRow, PackedRows, RowPacker
from gpucache.errors import RowError
from gpucache.sources.reader import ReadRow
from gpucache.sources.values import as_plain, simplified
from gpucache.store.columns import ColumnPacker
from gpucache.store.hashes import example_content, rejection_content, row_hash
from gpucache.store.table import Entries

# `size` is of the packed row, and `weight` of its text and embedded images, however they are packed.
ROW = np.dtype([("size", np.int64), ("weight", np.int64), ("images", np.int64), ("checks", np.uint8)])
MENTION = np.dtype([("key", "S16"), ("size", np.int64), ("is_missing", bool)])  # of an image, by a row

_MOST_BYTES = 4 << 20
_ORIGINALS = 16  # that a bundle keeps, for each set of details


class Bundle(NamedTuple):
    """The coordinator looks only at the arrays."""

    packed: PackedRows
    rows: Entries
    mentions: Entries


def bundled(rows: Iterator[ReadRow], finder: MediaFinder, most_rows: int) -> Iterator[Bundle]:
    def with_files(row: ReadRow) -> tuple[ReadRow, list[ImageFile]]:
        if isinstance(row.example, RowError):
            return row, []
        return row, [finder.find(reference, row.source.base) for reference in row.example.images]

    found = Overlapper().map(with_files, rows)
    for source, of_source in itertools.groupby(found, lambda pair: pair[0].source):
        draft = _Draft(source.name)
        for row, files in of_source:
            draft.add(row, files)
            if len(draft) == most_rows or draft.size >= _MOST_BYTES:
                yield draft.finish()
                draft = _Draft(source.name)
        if draft:
            yield draft.finish()


class _Draft:
    def __init__(self, source: str) -> None:
        self._source = source
        self._column_packer = ColumnPacker(simplified)
        self._row_packer = RowPacker()
        self._packed: list[bytes] = []
        self._rows: list[tuple[int, int, int, int]] = []
        self._mentions: list[tuple[bytes, int, bool]] = []
        self._originals = collections.Counter[Checks]()
        self.size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: ReadRow, files: list[ImageFile]) -> None:
        example, checks, original = row.example, Checks.NONE, ""
        if isinstance(example, RowError):
            content = rejection_content(example.kind)
        else:
            details = example.details()
            content = example_content(example.turns, example.images, details)
            if details:
                checks = details_to_check(example)
            if "messages" in row.original and self._originals[checks] < _ORIGINALS:
                self._originals[checks] += 1
                original = _for_the_template(row.original)
        columns, left_out = self._column_packer.pack(row.columns)
        for name in left_out:
            row.source.notes[f"rows whose {name!r} is too large to keep as a column"] += 1

        packed = self._row_packer.pack(
            FoundRow(row.number, row_hash(content), example, files, columns, original)
        )
        self._packed.append(packed)
        self.size += len(packed)
        self._rows.append((len(packed), len(content) + len(columns), len(files), checks))
        for file in files:
            self._mentions.append(
                (file.key, file.size, file.error is not None and file.error.kind == MISSING)
            )

    def finish(self) -> Bundle:
        packed = PackedRows(source=self._source, count=len(self), content=b"".join(self._packed))
        return Bundle(packed, np.array(self._rows, ROW), np.array(self._mentions, MENTION))


def _for_the_template(row: Mapping[Any, Any]) -> str:
    # A key that is not read may hold anything.
    with contextlib.suppress(RecursionError, ValueError):
        return json.dumps(as_plain({key: row.get(key) for key in ("messages", "tools")}))
    return ""
