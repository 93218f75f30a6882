"""Ways to take an iterator's items in groups."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_lists(items: Iterable[T], lengths: Iterable[int]) -> Iterator[list[T]]:
    """Consecutive lists of these lengths. No item is asked for before its list is."""
    remaining = iter(items)
    return (list(itertools.islice(remaining, length)) for length in lengths)


def several_at_a_time(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, but `count` are made before the first of them is handed out."""
    ready: list[T] = []
    try:
        for item in items:
            ready.append(item)
            if len(ready) == count:
                yield from ready
                ready = []
    except Exception:
        yield from ready  # so that an error stops training at its own step
        raise
    yield from ready
