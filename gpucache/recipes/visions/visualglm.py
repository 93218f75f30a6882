"""VisualGLM-6B: every picture is squashed to 224 x 224, and stands as 32 pad tokens."""

from dataclasses import dataclass

from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD, Geometry, Pixels, Resize
from gpucache.recipes.visions.protocol import Vision

IMAGE_LENGTH = 32
_EDGE = 224


@dataclass(frozen=True, kw_only=True)
class VisualGlmVision(Vision):
    pad_id: int

    pixels = Pixels(key="image", cell=(_EDGE, _EDGE), mean=CLIP_MEAN, std=CLIP_STD)

    def geometry(self, height: int, width: int) -> Geometry:
        return Geometry(resizes=(Resize(_EDGE, _EDGE),), tokens=((self.pad_id, IMAGE_LENGTH),))
