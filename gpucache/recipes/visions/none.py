"""Text-only models."""

from dataclasses import dataclass

from gpucache.recipes.geometry import Geometry
from gpucache.recipes.visions.protocol import Vision, unexpected_image


@dataclass(frozen=True)
class NoVision(Vision):
    def geometry(self, height: int, width: int) -> Geometry:
        raise unexpected_image()
