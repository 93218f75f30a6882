"""Turns uint8 levels into the model's values: with torch on any device, or with our own loop on a CPU."""

from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from gpucache.decode.views import Pictures, as_tensor, upright, upright_planes
from gpucache.recipes.geometry import Pixels


class Normaliser(Protocol):
    def normalise(self, pictures: Pictures, orientation: int, cells: torch.Tensor) -> None:
        """Turn the pictures upright, and cut them into the float32 (cell, channel, frame, y, x) `cells`.

        A square is merge x merge cells, and a band is the squares that lie side by side. Cells are listed by
        picture, band and square, and within a square line by line.
        """


class TorchNormaliser:
    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        self._pixels = pixels
        factors = torch.from_numpy(_factors(pixels)).to(device)
        self._scale = factors[:, 0].reshape(3, 1, 1, 1)
        self._shift = factors[:, 1].reshape(3, 1, 1, 1)

    def normalise(self, pictures: Pictures, orientation: int, cells: torch.Tensor) -> None:
        levels = self._cut_into_cells(upright(as_tensor(pictures), orientation))
        out = cells.unflatten(0, levels.shape[:-4])
        out.copy_(levels)
        if out.is_cpu:  # where addcmul has no vector code for two repeated operands
            out.mul_(self._scale).add_(self._shift)
        else:
            torch.addcmul(self._shift, out, self._scale, out=out)

    def _cut_into_cells(self, pictures: torch.Tensor) -> torch.Tensor:
        """A view of the pictures whose order is that of the cells."""
        cell_height, cell_width = self._pixels.cell
        merge = self._pixels.merge
        images, height, width, _ = pictures.shape
        bands, squares = height // (merge * cell_height), width // (merge * cell_width)
        # The frames are all alike, so one stands for them.
        split = pictures[..., :3].view(images, bands, merge, cell_height, squares, merge, cell_width, 3, 1)
        image, band, cell_down, y, square, cell_across, x, channel, frame = range(9)
        return split.permute(image, band, square, cell_down, cell_across, channel, frame, y, x)


class CompiledNormaliser:
    """The same values in one pass. torch has no vector code for short lines, or for a channel of a pixel."""

    def __init__(self, pixels: Pixels) -> None:
        from gpucache.decode._normalise import normalise

        self._normalise = normalise
        self._merge = pixels.merge
        self._factors = _factors(pixels)

    def normalise(self, pictures: Pictures, orientation: int, cells: torch.Tensor) -> None:
        self._normalise(upright_planes(pictures, orientation), self._merge, self._factors, cells.numpy())


def _factors(pixels: Pixels) -> NDArray[np.float32]:
    """(level / 255 - mean) / std is level * scale + shift. Each channel's scale and shift."""
    mean, std = (np.asarray(values, np.float64).reshape(3) for values in (pixels.mean, pixels.std))
    return np.stack([1 / (255 * std), -mean / std], axis=1).astype(np.float32)


def is_compiled() -> bool:
    """False if gpucache was installed without a C compiler."""
    return find_spec("gpucache.decode._normalise") is not None


def fastest_normaliser(pixels: Pixels, device: torch.device) -> Normaliser:
    if device.type == "cpu" and is_compiled():
        return CompiledNormaliser(pixels)
    return TorchNormaliser(pixels, device)
