"""An encoded image with what is to become of it, and the resize passes that this comes down to."""

import functools
from typing import NamedTuple

import PIL

from gpucache._numbers import Bytes
from gpucache.recipes.geometry import REMEMBERED_SIZES, WHOLE, Geometry, Resize

DOWN, ACROSS = 0, 1  # a picture's axes
NO_SAMPLE = -1  # the `sample_id` of a picture of our own

# EXIF orientations from this one on transpose the stored picture; then the upright axes below are flipped.
FIRST_TRANSPOSED = 5
FLIPS = {
    1: (),
    2: (ACROSS,),
    3: (DOWN, ACROSS),
    4: (DOWN,),
    5: (),
    6: (ACROSS,),
    7: (DOWN, ACROSS),
    8: (DOWN,),
}
_PILLOW_CHOOSES_ORDER = int(PIL.__version__.split(".")[0]) >= 13


class EncodedImage(NamedTuple):
    data: Bytes
    height: int  # as stored, before any rotation
    width: int
    orientation: int
    geometry: Geometry
    sample_id: int

    @property
    def transposed(self) -> bool:
        return self.orientation >= FIRST_TRANSPOSED

    def view_sizes(self) -> list[tuple[int, int]]:
        """The sizes that a backend delivers, still in the stored orientation."""
        if self.transposed:
            return [(view.width, view.height) for view in self.geometry.views]
        return [(view.height, view.width) for view in self.geometry.views]


class Pass(NamedTuple):
    """Resample one axis of the stored picture, between two shares of its length."""

    axis: int
    size: int
    start: float
    stop: float


Passes = tuple[tuple[Pass, Pass], ...]  # two for each resize
# An image's height, width, orientation and resizes, from which its passes follow.
Shape = tuple[int, int, int, tuple[Resize, ...]]


def crops(geometry: Geometry) -> bool:
    return any(resize.box != WHOLE for resize in geometry.resizes)


def shape_of(image: EncodedImage) -> Shape:
    resizes = tuple(image.geometry.resizes)  # a user's recipe may give a list
    return image.height, image.width, image.orientation, resizes


def passes(image: EncodedImage) -> Passes:
    return passes_for(*shape_of(image))


@functools.lru_cache(REMEMBERED_SIZES)
def passes_for(height: int, width: int, orientation: int, resizes: tuple[Resize, ...]) -> Passes:
    """Each resize as two passes in Pillow's order.

    Pillow clips to 8 bits between its passes, so on text and line art the other order is off by 4 levels.
    """
    if orientation >= FIRST_TRANSPOSED:
        height, width = width, height
    found = []
    for resize in resizes:
        top, left, bottom, right = resize.box
        down = _as_stored(Pass(DOWN, resize.height, top, bottom), orientation)
        across = _as_stored(Pass(ACROSS, resize.width, left, right), orientation)
        # Pillow resizes the whole picture and crops afterwards, so its choice follows the uncropped size.
        new_height, new_width = resize.size_before_crop
        height_lost, width_lost = height - new_height, width - new_width
        is_down_first = _PILLOW_CHOOSES_ORDER and height_lost > max(0, 2 * width_lost)
        found.append((down, across) if is_down_first else (across, down))
        height, width = resize.height, resize.width
    return tuple(found)


def _as_stored(upright: Pass, orientation: int) -> Pass:
    """The same pass, on the picture before it is turned upright."""
    start, stop = upright.start, upright.stop
    if upright.axis in FLIPS[orientation]:
        start, stop = 1 - stop, 1 - start
    axis = 1 - upright.axis if orientation >= FIRST_TRANSPOSED else upright.axis
    return Pass(axis, upright.size, start, stop)
