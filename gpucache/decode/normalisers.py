"""Turns uint8 levels into the model's values: with torch on any device, or with our own loop on a CPU."""

from importlib.util import find_spec
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from gpucache.recipes.geometry import Pixels


class Normaliser(Protocol):
    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        """Both end in (channel, frame, y, x), with any strides. `out` is float32; `levels` has one frame."""


class TorchNormaliser:
    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        factors = torch.from_numpy(_factors(pixels)).to(device)
        self._scale = factors[:, 0].reshape(3, 1, 1, 1)
        self._shift = factors[:, 1].reshape(3, 1, 1, 1)

    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(levels)
        if out.is_cpu:  # where addcmul has no vector code for two repeated operands
            out.mul_(self._scale).add_(self._shift)
        else:
            torch.addcmul(self._shift, out, self._scale, out=out)


class CompiledNormaliser:
    """The same values in one pass. torch has no vector code for short lines, or for a channel of a pixel."""

    def __init__(self, pixels: Pixels) -> None:
        from gpucache.decode._normalise import normalise

        self._normalise = normalise
        self._factors = _factors(pixels)

    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        self._normalise(levels.numpy(), self._factors, out.numpy())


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
