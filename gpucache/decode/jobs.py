"""The unit of work that both backends take, and the resize passes that it comes down to."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import PIL

from gpucache._numbers import Bytes
from gpucache.recipes.geometry import Geometry, Pixels

# EXIF orientations 5 to 8 transpose the stored picture; then these upright axes are flipped.
FLIPS = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (1,), 7: (0, 1), 8: (0,)}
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
        return self.orientation >= 5

    def view_sizes(self) -> list[tuple[int, int]]:
        """The sizes that a backend delivers, still in the stored orientation."""
        return [(view.width, view.height) if self.transposed else view[:2] for view in self.geometry.views]


class Run(NamedTuple):
    """Images of one size and orientation, bound for consecutive cells, that are finished together."""

    images: list[EncodedImage]
    first_cell: int


class Pass(NamedTuple):
    """Resample one axis of the stored picture, between two shares of its length."""

    axis: int
    size: int
    start: float
    stop: float


def runs_of(images: Sequence[EncodedImage], cells: Sequence[int], pixels: Pixels, longest: int) -> list[Run]:
    runs: list[Run] = []
    previous, next_cell = None, None
    for image, cell in zip(images, cells, strict=True):
        views = image.geometry.views
        kind = views[0][:2], image.orientation
        if kind == previous and cell == next_cell and len(views) == 1 and len(runs[-1].images) < longest:
            runs[-1].images.append(image)
        else:
            runs.append(Run([image], cell))
        previous, next_cell = (kind if len(views) == 1 else None), cell + pixels.cells(*views)
    return runs


def passes(image: EncodedImage) -> Iterator[tuple[Pass, Pass]]:
    """Each resize as two passes in Pillow's order.

    Pillow clips to 8 bits between its passes, so on text and line art the other order is off by 4 levels.
    """
    height, width = (image.width, image.height) if image.transposed else (image.height, image.width)
    for resize in image.geometry.resizes:
        top, left, bottom, right = resize.box
        down = _stored(Pass(0, resize.height, top, bottom), image)
        across = _stored(Pass(1, resize.width, left, right), image)
        rows_lost = height - round(resize.height / (bottom - top))
        columns_lost = width - round(resize.width / (right - left))
        down_first = _PILLOW_CHOOSES_ORDER and rows_lost > max(0, 2 * columns_lost)
        yield (down, across) if down_first else (across, down)
        height, width = resize[:2]


def _stored(upright: Pass, image: EncodedImage) -> Pass:
    if image.orientation == 1:
        return upright
    axis, size, start, stop = upright
    if axis in FLIPS[image.orientation]:
        start, stop = 1 - stop, 1 - start
    return Pass(1 - axis if image.transposed else axis, size, start, stop)
