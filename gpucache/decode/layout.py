"""Where each image of a batch goes in the pixel tensor, and which images can be finished together."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpucache.decode.jobs import EncodedImage
from gpucache.recipes.geometry import Geometry, Pixels
from gpucache.recipes.visions.protocol import Vision


class Run(NamedTuple):
    """Images of one view size and orientation, bound for consecutive cells."""

    images: list[EncodedImage]
    first_cell: int
    cells_each: int

    def between(self, start: int, stop: int) -> "Run":
        return Run(self.images[start:stop], self.first_cell + start * self.cells_each, self.cells_each)

    def cut_to(self, longest: int) -> list["Run"]:
        return [self.between(start, start + longest) for start in range(0, len(self.images), longest)]

    def parted_by(self, test: Callable[[EncodedImage], bool]) -> Iterator[tuple[bool, "Run"]]:
        """The stretches in which `test` gives one answer, each with that answer."""
        start = 0
        for answer, answers in itertools.groupby(map(test, self.images)):
            stop = start + len(list(answers))
            yield answer, self.between(start, stop)
            start = stop


class Layout(NamedTuple):
    shape: tuple[int, ...]  # of the pixel tensor
    runs: list[Run]  # as long as they can be, since one call finishes a whole run
    cells_per_sequence: list[int]


class _Chain(NamedTuple):
    geometry: Geometry
    cells: int
    room: int  # the cells that it takes up, padding included
    # None with several views, whose cells another image's would come between.
    view_size: tuple[int, int] | None


def lay_out(sequences: Sequence[Sequence[EncodedImage]], vision: Vision, pixels: Pixels) -> Layout:
    """Each sequence's images follow one another, from the cell at which the vision starts that sequence."""
    # Images of one size share their geometry, which is then looked at once.
    distinct = {id(image.geometry): image.geometry for images in sequences for image in images}
    chains = {key: _chains_of(geometry, vision, pixels) for key, geometry in distinct.items()}
    rooms = {key: sum(chain.room for chain in of_image) for key, of_image in chains.items()}
    cells_per_sequence = [sum([rooms[id(image.geometry)] for image in images]) for images in sequences]
    shape, starts = vision.canvas(cells_per_sequence)
    return Layout(shape, _runs_of(_with_first_cells(sequences, starts, rooms), chains), cells_per_sequence)


def _with_first_cells(
    sequences: Sequence[Sequence[EncodedImage]], starts: Sequence[int], rooms: dict[int, int]
) -> Iterator[tuple[EncodedImage, int]]:
    for images, next_cell in zip(sequences, starts, strict=True):
        for image in images:
            yield image, next_cell
            next_cell += rooms[id(image.geometry)]


def _runs_of(placed: Iterable[tuple[EncodedImage, int]], chains: dict[int, list[_Chain]]) -> list[Run]:
    runs: list[Run] = []
    to_continue = None  # what an image must have to join the last run
    for image, next_cell in placed:
        for geometry, cells, room, view_size in chains[id(image.geometry)]:
            if view_size is None or (next_cell, view_size, image.orientation) != to_continue:
                runs.append(Run([], next_cell, cells))
            part = image if geometry is image.geometry else image._replace(geometry=geometry)
            runs[-1].images.append(part)
            to_continue = next_cell + cells, view_size, image.orientation
            next_cell += room
    return runs


def _chains_of(whole: Geometry, vision: Vision, pixels: Pixels) -> list[_Chain]:
    chains = []
    for geometry in vision.chains(whole):
        cells = pixels.cells(*geometry.views)
        view_size = geometry.resizes[-1].size if geometry.outputs == 1 else None
        chains.append(_Chain(geometry, cells, pixels.cells_per_image or cells, view_size))
    return chains
