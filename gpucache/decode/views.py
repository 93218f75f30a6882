"""A run's uint8 pictures, on their way from a backend to whatever finishes them."""

import numpy as np
import torch

from gpucache._numbers import Bytes
from gpucache.decode.jobs import ACROSS, DOWN, FIRST_TRANSPOSED, FLIPS
from gpucache.decode.stream import SideStream

_PLANE_AXES = {DOWN: -2, ACROSS: -1}  # from the end, since an array may hold one picture or several


class LoosePictures:
    """Pictures of one size, each a (3, height, width) array on the host. A CPU can finish them from there."""

    def __init__(self, all_planes: list[Bytes], stream: SideStream) -> None:
        self.all_planes = all_planes
        self._stream = stream
        self._gathered: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        channels, height, width = self.all_planes[0].shape
        return len(self.all_planes), height, width, channels

    def gathered(self) -> torch.Tensor:
        """On the device, still in planes. Both sides of a pair ask, and share one upload."""
        if self._gathered is None:
            count, height, width, _ = self.shape
            staged = self._stream.staging((3, count * height, width))
            np.concatenate(self.all_planes, axis=1, out=staged.numpy())
            self._gathered = self._stream.upload(staged).view(3, count, height, width).permute(1, 2, 3, 0)
        return self._gathered


# A tensor is (images, height, width, channels), on the stream's device. The channels are RGB, and a fourth is
# ignored. Three may lie in planes.
Pictures = torch.Tensor | LoosePictures


def as_tensor(pictures: Pictures) -> torch.Tensor:
    return pictures.gathered() if isinstance(pictures, LoosePictures) else pictures


def upright(pictures: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= FIRST_TRANSPOSED:
        pictures = pictures.transpose(1, 2)
    if FLIPS[orientation]:
        pictures = pictures.flip([axis + 1 for axis in FLIPS[orientation]])
    return pictures


def upright_planes(pictures: Pictures, orientation: int) -> list[Bytes]:
    """Pictures on the host, in arrays of ([pictures,] 3, height, width). Nothing is copied."""
    if isinstance(pictures, LoosePictures):
        arrays = pictures.all_planes
    else:
        arrays = [pictures.numpy()[..., :3].transpose(0, 3, 1, 2)]
    if orientation >= FIRST_TRANSPOSED:
        arrays = [array.swapaxes(-2, -1) for array in arrays]
    if axes := tuple(_PLANE_AXES[axis] for axis in FLIPS[orientation]):
        arrays = [np.flip(array, axes) for array in arrays]
    return arrays
