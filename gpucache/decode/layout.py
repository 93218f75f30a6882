"""Where each image of a batch goes in the pixel tensor, and which images can be finished together."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gpucache.decode.jobs import EncodedImage
from gpucache.recipes.geometry import Geometry, Pixels
from gpucache.recipes.visions.protocol import Vision


class Placed(NamedTuple):
    """An image, and the consecutive cells that it fills."""

    image: EncodedImage
    first_cell: int
    cells: int
    # None with several views, whose cells another image's would come between.
    view_size: tuple[int, int] | None


class Layout(NamedTuple):
    shape: tuple[int, ...]  # of the pixel tensor
    images: list[Placed]
    cells_per_sequence: list[int]


class Run(NamedTuple):
    """Images of one view size and orientation, bound for consecutive cells."""

    images: list[EncodedImage]
    first_cell: int


class _Chain(NamedTuple):
    geometry: Geometry
    cells: int
    room: int  # the cells that it takes up, padding included
    view_size: tuple[int, int] | None


def lay_out(sequences: Sequence[Sequence[EncodedImage]], vision: Vision, pixels: Pixels) -> Layout:
    """Each sequence's images follow one another, from the cell at which the vision starts that sequence."""
    # Images of one size share their geometry, which is then looked at once.
    distinct = {id(image.geometry): image.geometry for images in sequences for image in images}
    chains = {key: _chains_of(geometry, vision, pixels) for key, geometry in distinct.items()}
    room = {key: sum(chain.room for chain in of_image) for key, of_image in chains.items()}
    cells_per_sequence = [sum([room[id(image.geometry)] for image in images]) for images in sequences]
    shape, starts = vision.canvas(cells_per_sequence)
    placed = []
    for images, next_cell in zip(sequences, starts, strict=True):
        for image in images:
            for chain in chains[id(image.geometry)]:
                part = image if chain.geometry is image.geometry else image._replace(geometry=chain.geometry)
                placed.append(Placed(part, next_cell, chain.cells, chain.view_size))
                next_cell += chain.room
    return Layout(shape, placed, cells_per_sequence)


def _chains_of(whole: Geometry, vision: Vision, pixels: Pixels) -> list[_Chain]:
    chains = []
    for geometry in vision.chains(whole):
        cells = pixels.cells(*geometry.views)
        view_size = geometry.resizes[-1].size if geometry.outputs == 1 else None
        chains.append(_Chain(geometry, cells, pixels.cells_per_image or cells, view_size))
    return chains


def runs_of(images: Sequence[Placed], longest: int, most_pixels: int = sys.maxsize) -> list[Run]:
    """One torch call finishes a whole run, so long runs keep Python out of the way."""
    runs: list[Run] = []
    to_continue = None  # what an image must have to join the last run
    room = 0  # for more images in it
    for image, first_cell, cells, view_size in images:
        if room > 0 and (first_cell, view_size, image.orientation) == to_continue:
            runs[-1].images.append(image)
        else:
            runs.append(Run([image], first_cell))
            room = min(longest, most_pixels // math.prod(view_size)) if view_size else 1
        room -= 1
        to_continue = first_cell + cells, view_size, image.orientation
    return runs
