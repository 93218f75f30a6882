"""The route from a stored picture to its views on the host. It follows from sizes, and so is remembered."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gpucache._numbers import Size
from gpucache.decode.jobs import ACROSS, DOWN, Pass, Passes, Shape, passes_for
from gpucache.decode.resizers import Box
from gpucache.recipes.geometry import REMEMBERED_SIZES

Extent = tuple[float, float]  # the share of each axis that is real: a reduced JPEG ends in a partial pixel
WHOLE = (1.0, 1.0)

# JPEG's own reduction is nearly a box filter: harmless while the real filter has this much left to do.
_LEAST_OVERSAMPLING = 3
_BOX_STEPS = 65536  # to a pixel; a power of two, so that a box cannot pass the edge by a rounding error


class Stop(NamedTuple):
    """A picture on the way, which is made from the one before."""

    size: Size
    box: Box | None = None
    view: int | None = None  # which of the views it is, if any


class Route(NamedTuple):
    reduction: int  # by how much a JPEG may be reduced while it is decoded
    stops: tuple[Stop, ...]  # if it is not


@functools.lru_cache(REMEMBERED_SIZES)
def route_for(shape: Shape, views: int) -> Route:
    """All that most pictures need, in one look-up, since the GIL is held for it."""
    size, resizes = shape[:2], passes_for(*shape)
    return Route(_harmless_reduction(size, resizes[0]), stops_from(size, WHOLE, resizes, views))


@functools.lru_cache(REMEMBERED_SIZES)
def stops_from(size: Size, extent: Extent, resizes: Passes, views: int) -> tuple[Stop, ...]:
    """From the decoded picture on, without passes that change nothing. The last resizes are the views."""
    stops = [Stop(size)]
    for view, resize in enumerate(resizes, views - len(resizes)):
        for one_pass in resize:
            size = stops[-1].size
            if extent[one_pass.axis] < 1 or _changes(one_pass, size):
                stops.append(Stop(size_after(one_pass, size), box_of(one_pass, extent[one_pass.axis], size)))
        if view >= 0:
            if stops[-1].view is not None:  # two views are alike
                stops.append(Stop(stops[-1].size))
            stops[-1] = stops[-1]._replace(view=view)
        extent = WHOLE
    return tuple(stops)


def _harmless_reduction(size: Size, resize: Sequence[Pass]) -> int:
    shrinkage = min(_shrinkage(one_pass, size) for one_pass in resize)
    for reduction in (8, 4, 2):
        if shrinkage >= reduction * _LEAST_OVERSAMPLING:
            return reduction
    return 1


def _shrinkage(one_pass: Pass, size: Size) -> float:
    """How many stored pixels become one, along the pass's axis."""
    stored_length = size[one_pass.axis]
    share_kept = one_pass.stop - one_pass.start  # by the crop
    return stored_length * share_kept / one_pass.size


@functools.lru_cache(REMEMBERED_SIZES)
def plain_crop(shape: Shape) -> tuple[slice, slice] | None:
    """The lines and the columns to keep, if the resizes come down to that."""
    size, resizes = shape[:2], passes_for(*shape)
    kept = {}
    for one_pass in resizes[0]:
        start, stop = one_pass.start * size[one_pass.axis], one_pass.stop * size[one_pass.axis]
        first = round(start)
        if abs(start - first) + abs(stop - first - one_pass.size) > 1 / _BOX_STEPS:
            return None
        kept[one_pass.axis] = slice(first, first + one_pass.size)
    return (kept[DOWN], kept[ACROSS]) if len(resizes) == 1 else None


def size_after(one_pass: Pass, size: Size) -> Size:
    height, width = size
    return (height, one_pass.size) if one_pass.axis == ACROSS else (one_pass.size, width)


def box_of(one_pass: Pass, extent: float, size: Size) -> Box | None:
    if one_pass.start == 0 and one_pass.stop * extent == 1:
        return None
    height, width = size
    start = round(one_pass.start * extent * size[one_pass.axis] * _BOX_STEPS) / _BOX_STEPS
    stop = round(one_pass.stop * extent * size[one_pass.axis] * _BOX_STEPS) / _BOX_STEPS
    return (start, 0, stop, height) if one_pass.axis == ACROSS else (0, start, width, stop)


def _changes(one_pass: Pass, size: Size) -> bool:
    return one_pass.size != size[one_pass.axis] or one_pass.start != 0 or one_pass.stop != 1
