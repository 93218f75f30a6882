"""The one stage that every backend and device shares: orientation, cells, normalisation and dtype."""

from collections.abc import Sequence

import torch

from gpucache.decode.jobs import FLIPS, Run
from gpucache.recipes.geometry import Pixels

# On a CPU, each slab goes through all of its passes while it is still in the core's cache.
_SLAB_VALUES = 1 << 20


class Finisher:
    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        self._pixels = pixels
        mean, std = (
            torch.tensor(each, dtype=torch.float64, device="cpu").view(3, 1)
            for each in (pixels.mean, pixels.std)
        )
        self._scale = (1 / (255 * std)).to(device, torch.float32)
        self._shift = (-mean / std).to(device, torch.float32)
        places = torch.tensor([1, 1 << 8, 1 << 16], dtype=torch.int32, device=device).view(3, 1)
        self._channel_masks, self._masked_scale = 255 * places.view(3, 1, 1, 1), self._scale / places

    def finish(self, run: Run, views: Sequence[torch.Tensor], canvas: torch.Tensor) -> None:
        """Write a run's uint8 (images, height, width, channels) views into the batch's pixel tensor."""
        height, width = self._pixels.cell
        cells = canvas.view(-1, 3, self._pixels.frames * height * width)
        start = run.first_cell
        for view in views:
            count = view.numel() // (view.shape[-1] * height * width)
            self._write(_upright(view, run.images[0].orientation), cells[start : start + count])
            start += count

    def _write(self, pictures: torch.Tensor, cells: torch.Tensor) -> None:
        (height, width), merge = self._pixels.cell, self._pixels.merge
        across = pictures.shape[2] // (merge * width)
        # A CPU gathers bytes one at a time, but masks whole four-byte pixels in its vector registers.
        masked = pictures.shape[-1] == 4 and not cells.is_cuda
        pictures = pictures.view(torch.int32) if masked else pictures[..., :3]
        # A band is one row of blocks. The axes become: band, block, cell row, cell column, channel, y, x.
        bands = pictures.reshape(-1, merge, height, across, merge, width, pictures.shape[-1])
        bands = bands.permute(0, 3, 1, 4, 6, 2, 5).unsqueeze(5)
        band_cells = across * merge * merge
        step = len(bands) if cells.is_cuda else max(1, _SLAB_VALUES * len(bands) // cells.numel())
        for first in range(0, len(bands), step):
            target = cells[first * band_cells : (first + step) * band_cells]
            values = (
                target if target.dtype == torch.float32 else torch.empty_like(target, dtype=torch.float32)
            )
            laid_out = values.view(-1, across, merge, merge, 3, self._pixels.frames, height, width)
            slab = bands[first : first + step]
            if masked:
                slab = torch.bitwise_and(
                    slab.expand_as(laid_out), self._channel_masks, out=laid_out.view(torch.int32)
                )
            laid_out.copy_(slab)
            values.mul_(self._masked_scale if masked else self._scale).add_(self._shift)
            if values is not target:
                target.copy_(values)


def _upright(pictures: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= 5:
        pictures = pictures.transpose(1, 2)
    return pictures.flip([axis + 1 for axis in FLIPS[orientation]]) if FLIPS[orientation] else pictures
