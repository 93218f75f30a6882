"""Resizes four-byte pixels on the host, without the GIL: with SIMD where its wheel exists, or with Pillow."""

from importlib.util import find_spec
from typing import Protocol

import numpy as np
from PIL import Image

from gpucache._numbers import Bytes
from gpucache.recipes.geometry import Filter

Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

PILLOW_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


class Resizer(Protocol):
    """One serves one thread."""

    def resize(self, picture: Bytes, box: Box | None, out: Bytes) -> None:
        """Fill `out` from `box`, or from the whole picture. Both are (height, width, 4) arrays."""


class SimdResizer:
    def __init__(self, filter: Filter) -> None:
        import cykooz_resizer

        names = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
        self._library = cykooz_resizer
        self._resizer = cykooz_resizer.Resizer()
        self._algorithm = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType[names[filter]])
        self._whole = cykooz_resizer.ResizeOptions(self._algorithm)

    def resize(self, picture: Bytes, box: Box | None, out: Bytes) -> None:
        options = self._whole
        if box is not None:
            left, top, right, bottom = box
            crop = self._library.CropBox(left, top, right - left, bottom - top)
            options = self._library.ResizeOptions(self._algorithm, crop_box=crop)
        self._resizer.resize_pil(_without_copy(picture), _without_copy(out), options)


class PillowResizer:
    """For Linux on Arm, where `cykooz.resizer` has no wheel."""

    def __init__(self, filter: Filter) -> None:
        self._filter = PILLOW_FILTERS[filter]

    def resize(self, picture: Bytes, box: Box | None, out: Bytes) -> None:
        height, width, _ = out.shape
        out[:] = np.asarray(_without_copy(picture).resize((width, height), self._filter, box))


def fastest_resizer() -> type[SimdResizer | PillowResizer]:
    return SimdResizer if find_spec("cykooz_resizer") else PillowResizer


def _without_copy(array: Bytes) -> Image.Image:
    # CMYK is the one mode of four plain channels that Pillow maps and both resizers take.
    height, width, _ = array.shape
    image = Image.frombuffer("CMYK", (width, height), array.data, "raw", "CMYK", 0, 1)  # type: ignore[arg-type]
    image.readonly = 0
    return image
