"""The one stage that every backend and device shares: orientation, cells, normalisation and dtype.

Every call of torch, a mere view too, lets go of the GIL and may have to wait for it. So they are kept few.
"""

from collections.abc import Sequence

import torch

from gpucache.decode.layout import Run
from gpucache.decode.normalisers import fastest_normaliser
from gpucache.decode.views import upright
from gpucache.recipes.geometry import Pixels


class Finisher:
    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        self._pixels = pixels
        self._normaliser = fastest_normaliser(pixels, device)

    def cells_of(self, canvas: torch.Tensor) -> torch.Tensor:
        """A batch's pixel tensor as `finish` takes it: (cell, channel, frame, y, x)."""
        pixels = self._pixels
        if pixels.channels_last:
            return canvas.view(-1, pixels.frames, *pixels.cell, 3).movedim(-1, 1)
        return canvas.view(-1, 3, pixels.frames, *pixels.cell)

    def finish(self, run: Run, views: Sequence[torch.Tensor], cells: torch.Tensor) -> None:
        """Write a run's uint8 (images, height, width, channels) views into the batch's cells."""
        start = run.first_cell
        for view in views:
            levels = self._cut_into_cells(upright(view, run.images[0].orientation))
            grid = levels.shape[:-4]
            stop = start + grid.numel()
            self._write(levels, cells[start:stop].unflatten(0, grid))
            start = stop
        if self._pixels.cells_per_image:  # only an image that needs no padding has another after it in a run
            cells[start : run.first_cell + len(run.images) * self._pixels.cells_per_image] = 0

    def _write(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        # Half precision is rounded once, at the end.
        values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        self._normaliser.normalise(levels, values)
        if values is not out:
            out.copy_(values)

    def _cut_into_cells(self, pictures: torch.Tensor) -> torch.Tensor:
        """A view of the pictures whose order is that of the cells.

        A square is merge x merge cells, and a band is the squares that lie side by side. So a picture's y
        splits into (band, cell down, y in the cell), and its x into (square, cell across, x in the cell).
        """
        cell_height, cell_width = self._pixels.cell
        merge = self._pixels.merge
        images, height, width, _ = pictures.shape
        bands, squares = height // (merge * cell_height), width // (merge * cell_width)
        # The frames are all alike, so one stands for them.
        split = pictures[..., :3].view(images, bands, merge, cell_height, squares, merge, cell_width, 3, 1)
        image, band, cell_down, y, square, cell_across, x, channel, frame = range(9)
        return split.permute(image, band, square, cell_down, cell_across, channel, frame, y, x)


def finish_padding(cells: torch.Tensor, mask: torch.Tensor, real_cells: int) -> None:
    """The cells that pad a sequence are zero after normalising, which is how the model knows them."""
    cells[real_cells:] = 0
    mask[:real_cells] = 1
    mask[real_cells:] = 0
