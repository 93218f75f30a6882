"""Where slots and spans lie once every slot has grown to its image's tokens, from the index alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints
from gpucache.recipes.geometry import Geometry
from gpucache.recipes.tokens import Tokens
from gpucache.recipes.visions.protocol import Vision
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN, IndexView, entries_of

_HALF_BITS = 32  # two 32-bit numbers make one 64-bit key, which sorts as the pair does


@dataclass(frozen=True, kw_only=True)
class Expansion:
    """Slots and spans are listed sample by sample, with their places counted within that sample."""

    length: Ints
    slot_owner: Ints
    slot_start: Ints
    slot_end: Ints
    slot_cells: Ints
    span_owner: Ints
    span_start: Ints
    span_end: Ints
    distinct_geometries: Sequence[Geometry]
    slot_geometry: Ints  # which of them each slot has
    vision: Vision

    def __len__(self) -> int:
        return len(self.length)

    def geometries(self) -> list[Geometry]:
        """One for each slot."""
        return [self.distinct_geometries[number] for number in self.slot_geometry.tolist()]

    def image_ids(self) -> Ints:
        """The tokens of all the images, end to end."""
        distinct_ids = [geometry.ids for geometry in self.distinct_geometries]
        return np.concatenate([distinct_ids[number] for number in self.slot_geometry.tolist()])

    def sum_over_slots(self, values: NDArray[Any]) -> Ints:
        return np.bincount(self.slot_owner, values, len(self)).astype(np.int64)

    def sum_over_spans(self, values: NDArray[Any]) -> Ints:
        return np.bincount(self.span_owner, values, len(self)).astype(np.int64)

    def safe_length(self) -> int:
        """The least length that holds every image and every sample's first supervised token."""
        is_first_span = np.diff(self.span_owner, prepend=-1) != 0
        through_first_labels = self.span_start[is_first_span].max(initial=0) + 1
        return int(max(self.slot_end.max(initial=2), through_first_labels))


def expand(view: IndexView, geometry_of: Callable[[int, int], Geometry], vision: Vision) -> Expansion:
    """Asks for a geometry only once for each size."""
    size_keys = view.images["height"].astype(np.int64) << _HALF_BITS | view.images["width"]
    distinct_keys, slot_size = np.unique(size_keys, return_inverse=True)
    heights, widths = np.divmod(distinct_keys, 1 << _HALF_BITS)
    of_size = list(map(geometry_of, heights.tolist(), widths.tolist()))
    # Many sizes share one geometry, which is then looked at once.
    _, first_size, size_geometry = np.unique(list(map(id, of_size)), return_index=True, return_inverse=True)
    return _expand(view, [of_size[size] for size in first_size.tolist()], size_geometry[slot_size], vision)


def expand_one(tokens: Tokens, geometries: Sequence[Geometry], vision: Vision) -> Expansion:
    """For a sample that is in no index."""
    slots, spans = len(tokens.slots), len(tokens.spans)
    starts, ends = np.array(tokens.spans, np.int64).reshape(-1, 2).T
    view = IndexView(
        samples=entries_of(SAMPLE, 1, length=len(tokens.ids)),
        slots=entries_of(SLOT, slots, position=tokens.slots),
        images=entries_of(IMAGE, slots),
        spans=entries_of(SPAN, spans, start=starts, end=ends),
        slot_owner=np.zeros(slots, np.int64),
        span_owner=np.zeros(spans, np.int64),
    )
    return _expand(view, geometries, np.arange(slots), vision)


def _expand(
    view: IndexView, geometries: Sequence[Geometry], slot_geometry: Ints, vision: Vision
) -> Expansion:
    """A slot of n tokens moves all that follows it in its sample by n - 1.

    Let growth[k] be the sum of n - 1 over the first k slots of all samples. A place with k slots before it,
    of which j are in earlier samples, then moves by growth[k] - growth[j]. The slots are sorted by (sample,
    place), so k and j are both found by binary search.
    """
    pixels = vision.pixels
    cells = [pixels.cells(*geometry.views) if pixels else 1 for geometry in geometries]
    tokens = [geometry.length if vision.knows_lengths else 1 for geometry in geometries]
    slot_tokens = np.array(tokens, np.int64)[slot_geometry]

    growth = np.concatenate([[0], np.cumsum(slot_tokens - 1)])
    growth_before_sample = growth[np.searchsorted(view.slot_owner, np.arange(len(view) + 1))]
    slot_keys = view.slot_owner << _HALF_BITS | view.slots["position"]

    def moved(owner: Ints, place: Ints) -> Ints:
        slots_before = np.searchsorted(slot_keys, owner << _HALF_BITS | place)
        return np.asarray(place + growth[slots_before] - growth_before_sample[owner])

    slot_start = moved(view.slot_owner, view.slots["position"])
    return Expansion(
        length=view.samples["length"] + np.diff(growth_before_sample),
        slot_owner=view.slot_owner,
        slot_start=slot_start,
        slot_end=slot_start + slot_tokens,
        slot_cells=np.array(cells, np.int64)[slot_geometry],
        span_owner=view.span_owner,
        span_start=moved(view.span_owner, view.spans["start"]),
        span_end=moved(view.span_owner, view.spans["end"]),
        distinct_geometries=geometries,
        slot_geometry=slot_geometry,
        vision=vision,
    )
