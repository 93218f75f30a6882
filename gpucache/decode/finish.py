"""The one stage that every backend and device shares: orientation, cells, normalisation and dtype.

Every call of torch, a mere view too, lets go of the GIL and may have to wait for it. So they are kept few.
"""

import math
from collections.abc import Sequence

import torch

from gpucache.decode.layout import Run
from gpucache.decode.normalisers import fastest_normaliser
from gpucache.decode.views import Pictures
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

    def finish(self, run: Run, views: Sequence[Pictures], cells: torch.Tensor) -> None:
        """Write a run's views into the batch's cells."""
        start = run.first_cell
        for view in views:
            stop = start + math.prod(view.shape[:3]) // math.prod(self._pixels.cell)
            self._write(view, run.images[0].orientation, cells[start:stop])
            start = stop
        if self._pixels.cells_per_image:  # only an image that needs no padding has another after it in a run
            cells[start : run.first_cell + len(run.images) * self._pixels.cells_per_image] = 0

    def _write(self, pictures: Pictures, orientation: int, out: torch.Tensor) -> None:
        # Half precision is rounded once, at the end.
        values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        self._normaliser.normalise(pictures, orientation, values)
        if values is not out:
            out.copy_(values)


def finish_padding(cells: torch.Tensor, mask: torch.Tensor, real_cells: int) -> None:
    """The cells that pad a sequence are zero after normalising, which is how the model knows them."""
    cells[real_cells:] = 0
    mask[:real_cells] = 1
    mask[real_cells:] = 0
