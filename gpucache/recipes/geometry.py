"""What a model wants of a picture, stated without touching a pixel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpucache._numbers import Ints

Filter = Literal["bilinear", "bicubic", "lanczos"]
WHOLE = (0.0, 0.0, 1.0, 1.0)
REMEMBERED_SIZES = 1 << 14  # by whatever follows from a picture's size alone; more than a chunk has

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class Resize(NamedTuple):
    """Resize the upright picture, or the part of it in `box`, to this size."""

    height: int
    width: int
    box: tuple[float, float, float, float] = WHOLE  # top, left, bottom, right, as shares of each edge

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def size_before_crop(self) -> tuple[int, int]:
        """Of the whole picture, at this scale."""
        top, left, bottom, right = self.box
        return round(self.height / (bottom - top)), round(self.width / (right - left))


class Geometry(NamedTuple):
    """What becomes of a picture of one size."""

    resizes: tuple[Resize, ...]  # each takes the result of the one before
    tokens: tuple[tuple[int, int], ...]  # (ID, count) pairs, which take the place of the image's slot
    outputs: int = 1  # how many of the last resizes the model sees

    @property
    def views(self) -> tuple[Resize, ...]:
        return self.resizes[-self.outputs :]

    @property
    def length(self) -> int:
        return sum(count for _, count in self.tokens)

    @property
    def ids(self) -> Ints:
        return spell(self.tokens)


def unchanged(height: int, width: int) -> Geometry:
    """For a vision that neither resizes a picture nor expands its slot."""
    return Geometry(resizes=(Resize(height, width),), tokens=((0, 1),))


def remembered(geometry_of: Callable[[int, int], Geometry]) -> Callable[[int, int], Geometry]:
    """Equal geometries are then one object, so that a batch's many sizes come down to a few cases."""

    @functools.lru_cache(REMEMBERED_SIZES)
    def first_equal(geometry: Geometry) -> Geometry:
        return geometry

    @functools.lru_cache(REMEMBERED_SIZES)
    def of_size(height: int, width: int) -> Geometry:
        geometry = geometry_of(height, width)
        try:
            return first_equal(geometry)
        except TypeError:  # a user's recipe may put lists in it
            return geometry

    return of_size


@functools.lru_cache(maxsize=256)
def spell(tokens: tuple[tuple[int, int], ...]) -> Ints:
    ids, counts = zip(*tokens, strict=True)
    return np.repeat(np.array(ids, np.int64), counts)


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """How resized pictures become a tensor: cut into cells line by line, each cell usually channels first.

    A cell is a whole picture, a tile or a patch, so this one description serves every family.
    """

    cell: tuple[int, int]  # height and width
    mean: tuple[float, ...]
    std: tuple[float, ...]
    filter: Filter = "bicubic"
    key: str = "pixel_values"
    merge: int = 1  # cells are listed in squares of merge x merge
    frames: int = 1  # each channel of a cell is repeated this often
    mask_key: str | None = None  # a mask that tells real cells from the zeros that pad a sequence
    channels_last: bool = False  # within a cell
    cells_per_image: int | None = None  # if zeros pad each image to so many

    def cells(self, *views: Resize) -> int:
        cell_height, cell_width = self.cell
        return sum(view.height * view.width for view in views) // (cell_height * cell_width)
