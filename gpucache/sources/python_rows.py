"""Any iterable of dicts, a `datasets.Dataset` among them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from gpucache.sources.arrow_rows import rows_of
from gpucache.sources.json_rows import as_row
from gpucache.sources.source import ReadOptions, Row, Source


class PythonSource(Source):
    def __init__(self, rows: Iterable[Any], options: ReadOptions, fingerprint: str | None) -> None:
        if fingerprint is None and _is_hub_dataset(rows):
            fingerprint = getattr(rows, "_fingerprint", None)  # by which that library caches it too
        super().__init__("<python>", os.getcwd(), options, size=1, stamp=fingerprint)
        self.repeatable = fingerprint is not None
        self._rows = rows

    def rows(self) -> Iterator[Row]:
        total = len(self._rows) if isinstance(self._rows, Sized) else 0
        try:
            for number, row in enumerate(_undecoded(self._rows), 1):
                self.progress = number / total if total else 0.0
                yield row if isinstance(row, Mapping) else as_row(row)
        except Exception as error:
            self.own_error = error
            raise


def _is_hub_dataset(rows: Any) -> bool:
    return type(rows).__module__ == "datasets.arrow_dataset"


def _undecoded(rows: Any) -> Iterator[Any]:
    """A `datasets.Dataset` decodes its images when iterated; as Arrow it gives their original bytes."""
    if _is_hub_dataset(rows) and rows.format["type"] != "custom":
        for table in rows.with_format("arrow").iter(batch_size=64):
            yield from rows_of(table)
    else:
        yield from rows
