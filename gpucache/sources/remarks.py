"""What the summary says of the files themselves: which were skipped, read twice, or meant for testing."""

import collections
import os
import re
from collections.abc import Iterable, Sequence

from gpucache.sources.storage import is_url

_HELD_OUT = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_SUFFIXES = re.compile(r"\.[a-z]+(\.(gz|bz2|xz))?\Z", re.IGNORECASE)
_NAMES_SHOWN = 6


def of_folder(folder: str, read: str, skipped: Sequence[str]) -> list[str]:
    remarks = [f"Read from {folder}: {read}"]
    if skipped:
        remarks.append(
            f"Skipped there: {some_of(skipped, folder)}. To read a file, name it instead of its folder."
        )
    return remarks


def of_splits(names: Sequence[str]) -> list[str]:
    """Only what follows the folders that they all share counts."""
    shared = os.path.dirname(os.path.commonprefix(list(names)))  # noqa: RUF071
    held_out = [name for name in names if _HELD_OUT.search(name[len(shared) :])]
    if not held_out or len(held_out) == len(names):
        return []
    return [
        f"Warning: a test or validation split seems to be among the data, and would be trained on: "
        f"{some_of(held_out, shared)}. Name only the training files to leave it out."
    ]


def of_repeats(names: Sequence[str]) -> list[str]:
    by_stem = collections.defaultdict(list)
    for name in names:
        real = name if is_url(name) else os.path.realpath(name)
        by_stem[_SUFFIXES.sub("", real)].append((real, name))
    same: list[str] = []
    alike: list[str] = []
    for files in by_stem.values():
        counts = collections.Counter(real for real, _ in files)
        same += {real: name for real, name in files if counts[real] > 1}.values()
        if len(counts) > 1:
            alike += dict(files).values()
    remarks = []
    if same:
        remarks.append(f"Warning: the rows of {some_of(same)} were read twice or more. Name each file once.")
    if alike:
        remarks.append(
            f"Warning: rows were read twice if {some_of(alike)} are the same data, saved in two ways. "
            "If so, name only one of them."
        )
    return remarks


def some_of(names: Iterable[str], folder: str = "") -> str:
    shortened = [name.removeprefix(folder).lstrip("/") if folder else name for name in names]
    more = len(shortened) - _NAMES_SHOWN
    return ", ".join(shortened[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
