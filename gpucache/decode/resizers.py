"""Resizes four-byte pixels on the host, without the GIL: with SIMD where its wheel exists, or with Pillow."""

import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
from PIL import Image

from gpucache._numbers import Bytes
from gpucache.recipes.geometry import Filter

Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels

_MODE = "CMYK"  # the one mode of four plain channels that Pillow maps and both resizers take
PILLOW_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


Step = Callable[[], object]  # work that has been made ready, so that little Python is left in it


class Resizer(Protocol):
    """One serves one thread."""

    def wrap(self, picture: Bytes) -> Any:
        """A (height, width, 4) array as `resizing` takes it. Its content may come later."""

    def resizing(self, picture: Any, box: Box | None, out: Any) -> Step:
        """What fills `out` from `box`, or from the whole picture."""


class _Mapped:
    """The little of a Pillow image that the resizer reads. A whole one takes five times as long to make."""

    __slots__ = ("_core", "size")
    mode = _MODE

    def __init__(self, picture: Bytes) -> None:
        height, width, _ = picture.shape
        self.size = width, height
        self._core = Image.core.map_buffer(picture, self.size, "raw", 0, (_MODE, 0, 1))  # type: ignore[attr-defined]

    def load(self) -> None:
        return None

    def getim(self) -> object:
        return self._core.ptr


class SimdResizer:
    """It goes past the library's Python layer, which would check and wrap both pictures anew in each call."""

    def __init__(self, filter: Filter) -> None:
        import cykooz_resizer
        import cykooz_resizer.rust_lib

        names = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
        self._library = cykooz_resizer
        self._resize = cykooz_resizer.rust_lib.RustResizer().resize_pil
        self._algorithm = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType[names[filter]])
        self._whole = self._options(None)

    def wrap(self, picture: Bytes) -> Any:
        return self._library.rust_lib.PilImageWrapper(_Mapped(picture))

    def resizing(self, picture: Any, box: Box | None, out: Any) -> Step:
        if box is None:
            return partial(self._resize, picture, out, self._whole)
        left, top, right, bottom = box
        crop = self._library.CropBox(left, top, right - left, bottom - top)
        return partial(self._resize, picture, out, self._options(crop))

    def _options(self, crop: Any) -> Any:
        return self._library.ResizeOptions(self._algorithm, use_alpha=False, crop_box=crop).rust_options


class PillowResizer:
    """For Linux on Arm, where `cykooz.resizer` has no wheel."""

    def __init__(self, filter: Filter) -> None:
        self._filter = PILLOW_FILTERS[filter]

    def wrap(self, picture: Bytes) -> Bytes:
        return picture

    def resizing(self, picture: Bytes, box: Box | None, out: Bytes) -> Step:
        return partial(self._resize, picture, box, out)

    def _resize(self, picture: Bytes, box: Box | None, out: Bytes) -> None:
        height, width, _ = out.shape
        image = Image.frombuffer(_MODE, picture.shape[1::-1], picture.data, "raw", _MODE, 0, 1)  # type: ignore[arg-type]
        out[:] = np.asarray(image.resize((width, height), self._filter, box))


def fastest_resizer() -> type[SimdResizer | PillowResizer]:
    if not find_spec("cykooz_resizer"):
        return PillowResizer
    try:  # it leans on Pillow's core, which a later release may change
        resizer = SimdResizer("bilinear")
        picture, out = (resizer.wrap(np.zeros((edge, edge, 4), np.uint8)) for edge in (2, 1))
        resizer.resizing(picture, None, out)()
    except (AttributeError, TypeError, ValueError) as error:
        warnings.warn(f"The fast resizer fails ({error}), so Pillow resizes. Upgrade gpucache.", stacklevel=1)
        return PillowResizer
    return SimdResizer
