"""Lazy ways to go through many small things, with little Python for each."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_lists(items: Iterable[T], lengths: Iterable[int]) -> Iterator[list[T]]:
    """Consecutive lists of these lengths. No item is asked for before its list is."""
    remaining = iter(items)
    return (list(itertools.islice(remaining, length)) for length in lengths)
