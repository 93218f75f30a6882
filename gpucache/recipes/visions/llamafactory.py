"""LLaMA-Factory resizes a picture itself, before the model's processor does."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpucache._numbers import Ints, Size
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.settings import from_settings
from gpucache.recipes.tokens import Segment, Sequences
from gpucache.recipes.visions.family import Family
from gpucache.recipes.visions.protocol import Vision
from gpucache.recipes.visions.qwen_vl import MAX_ASPECT_RATIO, QwenVl

_QWEN_SHORTEST_EDGE = 28
_QWEN_CUT_ASPECT_RATIO = 180


@dataclass(frozen=True, kw_only=True)
class FactoryVision(Vision):
    """Any family, behind those resizes. It takes no limit: the encoder has truncated by these sizes."""

    family: Family
    pixel_range: tuple[int, int]

    @classmethod
    def from_settings(cls, family: type[Family], settings: Mapping[str, Any]) -> "FactoryVision":
        return cls(family=from_settings(family, settings), pixel_range=settings["pixel_range"])

    def geometry(self, height: int, width: int) -> Geometry:
        sizes = _into_range((height, width), *self.pixel_range)
        if self.family.name == QwenVl.name:
            sizes += _within_qwens_limits(sizes[-1])
        # Each resize is really done: one in place of two is off by more than a level.
        earlier = [Resize(*size) for before, size in itertools.pairwise(sizes) if size != before]
        geometry = self.family.geometry(*sizes[-1])
        return geometry._replace(resizes=(*earlier, *geometry.resizes))

    def dummy(self, geometry: Geometry) -> Segment:
        return self.family.dummy(geometry)

    @property
    def pixels(self) -> Pixels | None:
        return self.family.pixels

    @property
    def tokens_before_slot(self) -> int:
        return self.family.tokens_before_slot

    @property
    def packs_into_one_sequence(self) -> bool:
        return self.family.packs_into_one_sequence

    @property
    def smallest_picture(self) -> Size:
        return self.family.smallest_picture

    def positions(self, segment: Segment) -> Ints:
        return self.family.positions(segment)

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        return self.family.complete_batch(batch, sequences)

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        return self.family.canvas(cells_per_sequence)


def _into_range(size: Size, fewest_pixels: int, most_pixels: int) -> list[Size]:
    """The picture's size, then each size that it passes through on the way into the range."""
    sizes = [size]
    if math.prod(sizes[-1]) > most_pixels:
        sizes.append(_scaled_to(sizes[-1], most_pixels))
    if math.prod(sizes[-1]) < fewest_pixels:
        sizes.append(_scaled_to(sizes[-1], fewest_pixels))
    return sizes


def _scaled_to(size: Size, pixels: int) -> Size:
    height, width = size
    scale = math.sqrt(pixels / (width * height))
    return max(1, int(height * scale)), max(1, int(width * scale))


def _within_qwens_limits(size: Size) -> list[Size]:
    height, width = (max(side, _QWEN_SHORTEST_EDGE) for side in size)
    sizes = [(height, width)]
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        longest = _QWEN_CUT_ASPECT_RATIO * min(height, width)
        sizes.append((min(height, longest), min(width, longest)))
    return sizes
