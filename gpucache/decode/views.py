"""A run's uint8 pictures, on their way from a backend to whatever finishes them."""

import numpy as np
import torch

from gpucache._numbers import Bytes
from gpucache.decode.jobs import FIRST_TRANSPOSED, FLIPS


def upright(pictures: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= FIRST_TRANSPOSED:
        pictures = pictures.transpose(1, 2)
    if FLIPS[orientation]:
        pictures = pictures.flip([axis + 1 for axis in FLIPS[orientation]])
    return pictures


def upright_planes(pictures: torch.Tensor, orientation: int) -> list[Bytes]:
    """Pictures on the host, each as (3, height, width). Nothing is copied."""
    all_planes = list(pictures.numpy()[..., :3].transpose(0, 3, 1, 2))
    if orientation >= FIRST_TRANSPOSED:
        all_planes = [planes.swapaxes(1, 2) for planes in all_planes]
    if FLIPS[orientation]:
        all_planes = [np.flip(planes, [axis + 1 for axis in FLIPS[orientation]]) for planes in all_planes]
    return all_planes
