"""A run's uint8 pictures, on their way from a backend to whatever finishes them."""

import torch

from gpucache.decode.jobs import FIRST_TRANSPOSED, FLIPS


def upright(pictures: torch.Tensor, orientation: int) -> torch.Tensor:
    if orientation >= FIRST_TRANSPOSED:
        pictures = pictures.transpose(1, 2)
    if FLIPS[orientation]:
        pictures = pictures.flip([axis + 1 for axis in FLIPS[orientation]])
    return pictures
