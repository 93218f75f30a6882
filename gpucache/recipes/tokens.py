"""A sample's tokens: as they are stored, and as the model gets them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints
from gpucache.recipes.geometry import Geometry, Resize

IGNORE = -100  # the label of a token that has no loss

Span = tuple[int, int]  # [start, end)
StoredIds = Sequence[int] | NDArray[Any]  # a sample's, with one placeholder for each image


class Tokens(NamedTuple):
    """An example's tokens, with one placeholder for each image."""

    ids: StoredIds
    spans: Sequence[Sequence[int]]  # supervised [start, end) ranges, in order, holding no slot
    slots: Sequence[int] = ()  # where the placeholders are, in order
    prompt: str | None = None  # kept for a processor that runs at load time


class Segment(NamedTuple):
    """A sample as the model gets it. A batch's sequence is one segment, or several when packed."""

    ids: Ints
    labels: Ints
    geometries: Sequence[Geometry] = ()
    attended: bool = True


Sequences = Sequence[Sequence[Segment]]


def unsupervised(ids: Ints, geometries: Sequence[Geometry] = (), *, attended: bool = True) -> Segment:
    return Segment(ids, np.full(len(ids), IGNORE), geometries, attended)


def first_views(sequences: Sequences) -> list[Resize]:
    """Of each image of a batch, in order."""
    segments = [segment for sequence in sequences for segment in sequence]
    return [geometry.views[0] for segment in segments for geometry in segment.geometries]


def spans_of(labels: Ints) -> list[list[int]]:
    """The [start, end) ranges that are supervised."""
    edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
    spans: list[list[int]] = edges.reshape(-1, 2).tolist()
    return spans
