"""For looking at a cache whose recipe is not at hand."""

from dataclasses import dataclass

from gpucache.recipes.geometry import Geometry, unchanged
from gpucache.recipes.visions.protocol import Vision


@dataclass(frozen=True)
class AsStored(Vision):
    """Slots stay single tokens, and pictures keep their size."""

    knows_lengths = False

    def geometry(self, height: int, width: int) -> Geometry:
        return unchanged(height, width)
