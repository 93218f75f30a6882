"""Where each image of a batch goes in the pixel tensor, and which images can be finished together."""

from collections.abc import Sequence
from typing import NamedTuple

from gpucache.decode.jobs import EncodedImage
from gpucache.recipes.geometry import Pixels
from gpucache.recipes.visions.protocol import Vision


class Placed(NamedTuple):
    """An image, and the consecutive cells that it fills."""

    image: EncodedImage
    first_cell: int
    cells: int


class Layout(NamedTuple):
    shape: tuple[int, ...]  # of the pixel tensor
    images: list[Placed]
    cells_per_sequence: list[int]


class Run(NamedTuple):
    """Images of one view size and orientation, bound for consecutive cells."""

    images: list[EncodedImage]
    first_cell: int


def lay_out(sequences: Sequence[Sequence[EncodedImage]], vision: Vision, pixels: Pixels) -> Layout:
    """Each sequence's images follow one another, from the cell at which the vision starts that sequence."""
    by_sequence = [_placed_from_zero(images, vision, pixels) for images in sequences]
    cells_per_sequence = [cells for _, cells in by_sequence]
    shape, starts = vision.canvas(cells_per_sequence)
    placed = [
        Placed(each.image, start + each.first_cell, each.cells)
        for (of_sequence, _), start in zip(by_sequence, starts, strict=True)
        for each in of_sequence
    ]
    return Layout(shape, placed, cells_per_sequence)


def _placed_from_zero(
    images: Sequence[EncodedImage], vision: Vision, pixels: Pixels
) -> tuple[list[Placed], int]:
    """And the cells that they take up, padding included."""
    placed = []
    next_cell = 0
    for image in images:
        for geometry in vision.chains(image.geometry):
            cells = pixels.cells(*geometry.views)
            part = image if geometry is image.geometry else image._replace(geometry=geometry)
            placed.append(Placed(part, next_cell, cells))
            next_cell += pixels.cells_per_image or cells
    return placed, next_cell


def runs_of(images: Sequence[Placed], longest: int) -> list[Run]:
    """One torch call finishes a whole run, so long runs keep Python out of the way."""
    runs: list[Run] = []
    previous = None
    for placed in images:
        if previous is not None and len(runs[-1].images) < longest and _continues(previous, placed):
            runs[-1].images.append(placed.image)
        else:
            runs.append(Run([placed.image], placed.first_cell))
        previous = placed
    return runs


def _continues(previous: Placed, following: Placed) -> bool:
    first, second = previous.image, following.image
    return (
        following.first_cell == previous.first_cell + previous.cells
        and first.orientation == second.orientation
        # With several views, one image's cells come between those of a view's pictures.
        and first.geometry.outputs == second.geometry.outputs == 1
        and first.geometry.resizes[-1].size == second.geometry.resizes[-1].size
    )
