"""A picture as `--store pixels` keeps it: a header, and then its red, green and blue planes of uint8."""

import struct

import numpy as np

from gpucache._numbers import Bytes

FEATURE = "planes"  # in the manifest's `requires`
_SIGNATURE = b"\0planes\0"  # neither a JPEG nor a PNG begins with a zero
_HEADER = struct.Struct("<8sII")  # the signature, the height and the width


def pack_planes(pixels: Bytes) -> bytes:
    """From (height, width, channels), of which the first three count."""
    height, width, _ = pixels.shape
    return _HEADER.pack(_SIGNATURE, height, width) + np.stack([pixels[..., c] for c in range(3)]).tobytes()


def packed_size(height: int, width: int) -> int:
    return _HEADER.size + 3 * height * width


def is_planes(data: Bytes) -> bool:
    return data.item(0) == 0


def planes_of(data: Bytes) -> Bytes:
    """A view, of (3, height, width)."""
    _, height, width = _HEADER.unpack_from(data.data)
    return data[_HEADER.size :].reshape(3, height, width)
