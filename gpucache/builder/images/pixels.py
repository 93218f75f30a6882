"""`--store pixels`: an image as the recipe's first resize leaves it, upright and not encoded."""

import math

import numpy as np

from gpucache.builder.images.check import StoredImage
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import FIRST_TRANSPOSED, FLIPS
from gpucache.recipes.geometry import Geometry
from gpucache.store.planes import pack_planes, packed_size

NOTE = "images kept as pixels"


def needed_size(upright_size: tuple[int, int], geometry: Geometry) -> tuple[int, int]:
    """Before any crop. A resize that adds pixels is all left to the loader: its passes have an order."""
    resized = geometry.resizes[0].size_before_crop
    return resized if math.prod(resized) <= math.prod(upright_size) else upright_size


def stored_bytes(upright_size: tuple[int, int], geometry: Geometry) -> int:
    return packed_size(*needed_size(upright_size, geometry))


def convert(stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
    height, width = needed_size(stored.upright_size, geometry)
    pixels = stored.resized((height, width), decoder)
    if stored.orientation >= FIRST_TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    upright = np.flip(pixels, FLIPS[stored.orientation])
    notes = stored.notes if NOTE in stored.notes else (*stored.notes, NOTE)
    return StoredImage(pack_planes(upright), height, width, orientation=1, notes=notes)
