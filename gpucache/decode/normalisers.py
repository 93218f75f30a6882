"""Turns uint8 levels into the model's values: with torch on any device, or from a table on a CPU."""

from importlib.util import find_spec
from typing import Any, Protocol

import torch
from numpy.typing import NDArray

from gpucache.recipes.geometry import Pixels

_INTEGERS = {2: torch.int16, 4: torch.int32}  # by size, as NumPy has no bfloat16


class Normaliser(Protocol):
    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        """Both end in (channel, frame, y, x), and may have any strides. `levels` has one frame for all."""


class TorchNormaliser:
    """(level / 255 - mean) / std, done as level * scale + shift."""

    def __init__(self, pixels: Pixels, device: torch.device) -> None:
        mean = torch.tensor(pixels.mean, dtype=torch.float64, device="cpu").view(3, 1, 1, 1)
        std = torch.tensor(pixels.std, dtype=torch.float64, device="cpu").view(3, 1, 1, 1)
        self._scale = (1 / (255 * std)).to(device, torch.float32)
        self._shift = (-mean / std).to(device, torch.float32)

    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        # Half precision is rounded once, at the end.
        values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        values.copy_(levels).mul_(self._scale).add_(self._shift)
        if values is not out:
            out.copy_(values)


class TableNormaliser:
    """Looks up what `TorchNormaliser` made of each level.

    On a CPU, torch takes several passes, and has no vector code for a patch's short lines or for one channel
    of a pixel.
    """

    def __init__(self, pixels: Pixels) -> None:
        from gpucache.decode._lookup import look_up

        self._look_up = look_up
        self._by_torch = TorchNormaliser(pixels, torch.device("cpu"))
        self._tables: dict[torch.dtype, NDArray[Any]] = {}

    def normalise(self, levels: torch.Tensor, out: torch.Tensor) -> None:
        if out.dtype not in self._tables:
            tables = torch.empty((3, 1, 1, 256), dtype=out.dtype, device="cpu")
            self._by_torch.normalise(torch.arange(256, device="cpu"), tables)
            self._tables[out.dtype] = _bits_of(tables)
        self._look_up(levels.numpy(), self._tables[out.dtype], _bits_of(out))


def _bits_of(values: torch.Tensor) -> NDArray[Any]:
    return values.view(_INTEGERS[values.element_size()]).numpy()


def has_lookup() -> bool:
    """False if gpucache was installed without a C compiler."""
    return find_spec("gpucache.decode._lookup") is not None


def fastest_normaliser(pixels: Pixels, device: torch.device) -> Normaliser:
    if device.type == "cpu" and has_lookup():
        return TableNormaliser(pixels)
    return TorchNormaliser(pixels, device)
