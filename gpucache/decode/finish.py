"""The one stage that every backend and device shares: orientation, cells, normalisation and dtype.

Every call of torch, a mere view too, lets go of the GIL and may have to wait for it. So they are kept few.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gpucache.decode.jobs import FIRST_TRANSPOSED, FLIPS
from gpucache.decode.layout import Run
from gpucache.recipes.geometry import Pixels

# On a CPU, each slab goes through all of its passes while it is still in the core's cache.
_SLAB_VALUES = 1 << 19
_NARROW = 64  # pixels, of a cell


class Finisher:
    """Normalising is (level / 255 - mean) / std, done as level * scale + shift.

    A CPU gathers bytes one at a time, but masks whole four-byte pixels in its vector registers. So there a
    pixel is read as one int32, R + 256 G + 65536 B. Masking a channel leaves its level times its place value,
    and a scale divided by that power of two takes it out again exactly.
    """

    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        self._pixels = pixels
        mean = torch.tensor(pixels.mean, dtype=torch.float64, device="cpu").view(3, 1, 1, 1)
        std = torch.tensor(pixels.std, dtype=torch.float64, device="cpu").view(3, 1, 1, 1)
        self._scale = (1 / (255 * std)).to(device, torch.float32)
        self._shift = (-mean / std).to(device, torch.float32)
        place_values = torch.tensor([1, 1 << 8, 1 << 16], dtype=torch.int32, device=device).view(3, 1, 1, 1)
        self._channel_masks = 255 * place_values
        self._masked_scale = self._scale / place_values

    def cells_of(self, canvas: torch.Tensor) -> torch.Tensor:
        """A batch's pixel tensor as `finish` takes it."""
        cell_height, cell_width = self._pixels.cell
        return canvas.view(-1, 3, self._pixels.frames * cell_height * cell_width)

    def finish(self, run: Run, views: Sequence[torch.Tensor], cells: torch.Tensor) -> None:
        """Write a run's uint8 (images, height, width, channels) views into the batch's cells."""
        cell_height, cell_width = self._pixels.cell
        write = self._way_of_writing(cells)
        start = run.first_cell
        for view in views:
            images, height, width, _ = view.shape
            count = images * height * width // (cell_height * cell_width)
            write(upright(view, run.images[0].orientation), cells[start : start + count])
            start += count
        if self._pixels.cells_per_image:  # only an image that needs no padding has another after it in a run
            cells[start : run.first_cell + len(run.images) * self._pixels.cells_per_image] = 0

    def _way_of_writing(self, canvas: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], None]:
        if self._pixels.channels_last:
            return self._write_channels_last
        return self._write_patches if canvas.is_cpu and self._pixels.cell[1] < _NARROW else self._write

    def _write_patches(self, pictures: torch.Tensor, cells: torch.Tensor) -> None:
        """A patch's line is too short for vector code. So whole lines are normalised, and cut up afterwards.

        NumPy can move a patch's line as one item, where torch would go through its values.
        """
        cell_height, cell_width = self._pixels.cell
        merge, width = self._pixels.merge, pictures.shape[2]
        masked = pictures.shape[-1] == 4
        lines = (pictures.view(torch.int32) if masked else pictures).flatten(0, 1).permute(2, 0, 1)
        line_of_patch = np.dtype((np.void, cell_width * cells.element_size()))
        squares = width // (merge * cell_width)
        targets = cells.view(torch.uint8).numpy().view(line_of_patch)
        targets = targets.reshape(-1, squares, merge, merge, 3, self._pixels.frames, cell_height)
        band_height = merge * cell_height
        bands_per_slab = max(1, _SLAB_VALUES // (3 * band_height * width))
        channel, band, cell_down, y, square, cell_across, frame = range(7)
        for first in range(0, len(targets), bands_per_slab):
            slab = lines[:, first * band_height : (first + bands_per_slab) * band_height]
            planes = torch.empty((3, *slab.shape[1:]), dtype=torch.float32, device=cells.device)
            self._normalise(slab[None, :, None], planes[None, :, None], masked)
            split = planes.to(cells.dtype).view(torch.uint8).numpy().view(line_of_patch)
            split = split.reshape(3, -1, merge, cell_height, squares, merge, 1)
            in_cell_order = split.transpose(band, square, cell_down, cell_across, channel, frame, y)
            targets[first : first + bands_per_slab] = in_cell_order

    def _write_channels_last(self, pictures: torch.Tensor, cells: torch.Tensor) -> None:
        """A line of a cell is then consecutive bytes, once a fourth channel is out of the way."""
        cell_height, cell_width = self._pixels.cell
        width = pictures.shape[2]
        lines = _three_channels(pictures).view(-1, cell_height, width // cell_width, cell_width * 3)
        values = cells if cells.dtype == torch.float32 else torch.empty_like(cells, dtype=torch.float32)
        in_cell_order = lines.transpose(1, 2)
        values.view(in_cell_order.shape).copy_(in_cell_order)
        by_cell = values.view(len(cells), -1)
        by_cell.mul_(self._scale.view(3).repeat(cell_height * cell_width))
        if any(self._pixels.mean):
            by_cell.add_(self._shift.view(3).repeat(cell_height * cell_width))
        if values is not cells:
            cells.copy_(values)

    def _write(self, pictures: torch.Tensor, cells: torch.Tensor) -> None:
        masked = pictures.shape[-1] == 4 and not cells.is_cuda
        if pictures.shape[-1] == 4:
            pictures = pictures.view(torch.int32) if masked else pictures[..., :3]
        bands = self._cut_into_bands(pictures)
        # Half precision is rounded once, at the end.
        values = cells if cells.dtype == torch.float32 else torch.empty_like(cells, dtype=torch.float32)
        by_band = values.view(*bands.shape[:4], 3, self._pixels.frames, *self._pixels.cell)
        self._normalise(bands, by_band, masked)
        if values is not cells:
            cells.copy_(values)

    def _cut_into_bands(self, pictures: torch.Tensor) -> torch.Tensor:
        """A view of the pictures whose order is that of the cells.

        A square is merge x merge cells, and a band is the squares that lie side by side. So a picture's y
        splits into (band, cell down, y in the cell), and its x into (square, cell across, x in the cell).
        """
        cell_height, cell_width = self._pixels.cell
        merge = self._pixels.merge
        _, _, width, channels = pictures.shape
        squares_per_band = width // (merge * cell_width)
        # The frames are all alike, so one stands for them.
        split = pictures.reshape(-1, merge, cell_height, squares_per_band, merge, cell_width, channels, 1)
        band, cell_down, y, square, cell_across, x, channel, frame = range(8)
        return split.permute(band, square, cell_down, cell_across, channel, frame, y, x)

    def _normalise(self, levels: torch.Tensor, out: torch.Tensor, masked: bool) -> None:
        """`out` ends in (channel, frame, y, x). It is cut into slabs along its first axis."""
        size = len(out) if out.is_cuda else max(1, _SLAB_VALUES * len(out) // out.numel())
        scale = self._masked_scale if masked else self._scale
        shift = _as_lines(self._shift, out.shape[-1])
        if out.shape[-3] > 1:
            levels = levels.expand_as(out)
        slabs, sources = out.split(size), levels.split(size)
        integers = out.view(torch.int32).split(size) if masked else sources
        for slab, source, as_integers in zip(slabs, sources, integers, strict=True):
            if masked:
                torch.bitwise_and(source, self._channel_masks, out=as_integers)
            torch.addcmul(shift, slab.copy_(as_integers), scale, out=slab)


@functools.lru_cache(256)
def _as_lines(by_channel: torch.Tensor, width: int) -> torch.Tensor:
    """torch's vector code takes one repeated operand at most, so the other is written out."""
    return by_channel.expand(-1, -1, -1, width).contiguous()


def finish_padding(cells: torch.Tensor, mask: torch.Tensor, real_cells: int) -> None:
    """The cells that pad a sequence are zero after normalising, which is how the model knows them."""
    cells[real_cells:] = 0
    mask[:real_cells] = 1
    mask[real_cells:] = 0


def _three_channels(pictures: torch.Tensor) -> torch.Tensor:
    """Contiguous. On a CPU, three long copies are faster than one whose inner loop has three steps."""
    if pictures.is_cuda or (pictures.shape[-1] == 3 and pictures.stride(-1) == 1):
        return pictures[..., :3].contiguous()
    packed = pictures.new_empty((*pictures.shape[:-1], 3))
    for channel in range(3):
        packed[..., channel] = pictures[..., channel]
    return packed


def upright(pictures: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= FIRST_TRANSPOSED:
        pictures = pictures.transpose(1, 2)
    if FLIPS[orientation]:
        pictures = pictures.flip([axis + 1 for axis in FLIPS[orientation]])
    return pictures
