"""The array types and the arithmetic that every layer shares."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Size = tuple[int, int]  # a picture's height and width

Whole = TypeVar("Whole", int, Ints)
Sliced = TypeVar("Sliced", list[Any], Ints)


def ceil_div(dividend: Whole, divisor: int) -> Whole:
    """The quotient rounded up, with no detour through floating point."""
    return -(-dividend // divisor)


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def starts_of(lengths: NDArray[np.integer[Any]]) -> Ints:
    """Where each piece begins, when pieces of these lengths lie end to end."""
    return np.asarray(lengths.cumsum(dtype=np.int64) - lengths)


def owners_of(counts: NDArray[np.integer[Any]]) -> Ints:
    """For things that are listed owner by owner, so many for each, the owner that each belongs to."""
    return np.arange(len(counts)).repeat(counts)


def places_in(starts: Ints, lengths: Ints) -> Ints:
    """All the numbers of these ranges, one range after another."""
    # A range that begins at `start` begins at the sum of the earlier lengths in the result.
    return np.asarray(np.arange(lengths.sum()) + (starts - starts_of(lengths)).repeat(lengths))


def in_pieces(whole: Sliced, lengths: NDArray[np.integer[Any]]) -> Iterator[Sliced]:
    """Consecutive slices of these lengths, with no Python run for each."""
    ends: list[int] = lengths.cumsum(dtype=np.int64).tolist()
    return map(whole.__getitem__, map(slice, [0, *ends], ends))
