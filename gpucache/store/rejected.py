"""`rejected.jsonl`: a line for each row that was left out."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from gpucache.errors import CacheError
from gpucache.store.files import open_inside
from gpucache.store.manifest import REJECTED


class Rejection(NamedTuple):
    source: str
    row: int  # counted from 1
    kind: str
    detail: str


def open_rejections(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace")


def write_rejection(stream: TextIO, rejection: Rejection) -> None:
    fields = {
        "source": rejection.source,
        "row": rejection.row,
        "reason": f"{rejection.kind}: {rejection.detail}",
    }
    stream.write(json.dumps(fields, ensure_ascii=False) + "\n")


def read_rejections(folder: Path) -> Iterator[Rejection]:
    """The list is only a report, so damage just ends it early."""
    with (
        contextlib.suppress(CacheError, ValueError, KeyError, TypeError),
        open_inside(folder / REJECTED) as stream,
    ):
        for line in io.BufferedReader(stream):  # type: ignore[type-var]
            fields = json.loads(line)
            kind, _, detail = str(fields["reason"]).partition(": ")
            yield Rejection(fields["source"], fields["row"], kind, detail)
