"""`--store pixels`: an image as the recipe's first resize leaves it, upright and not encoded."""

import math

import numpy as np

from gpucache.builder.images.check import StoredImage
from gpucache.decode.host_decoder import HostDecoder
from gpucache.decode.jobs import FLIPS
from gpucache.recipes.geometry import Geometry, Resize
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
    image = stored.to_decode(Geometry(resizes=(Resize(height, width),), tokens=()))
    pixels = np.empty((*image.view_sizes()[0], 4), np.uint8)
    decoder.decode(image, [pixels])
    upright = np.flip(pixels.swapaxes(0, 1) if image.transposed else pixels, FLIPS[image.orientation])
    notes = stored.notes if NOTE in stored.notes else (*stored.notes, NOTE)
    return StoredImage(pack_planes(upright), height, width, orientation=1, notes=notes)
