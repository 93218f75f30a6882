"""Rounds a picture's faint JPEG coefficients to zero, where libjpeg would round them up to one step.

At equal error that makes a photograph smaller and faster to decode. Pillow takes no coefficients, so it is
given the picture that they stand for, in which it finds them again.
"""

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes

Floats = NDArray[np.float64]

_BLOCK = 8
_MIDDLE = 128.0  # JPEG counts levels from here
_LINES_AT_ONCE = 4 * _BLOCK  # so that memory does not follow the picture's size
_MOST_SATURATED = 0.3  # of a picture's pixels


def _in_fixed_point(factors: Floats) -> Floats:
    """With so few bits all sums are exact in float64, and every machine makes the same bytes."""
    return np.round(factors * 4096) / 4096


_FREQUENCY, _PLACE = np.indices((_BLOCK, _BLOCK))
_COSINES = np.cos((2 * _PLACE + 1) * _FREQUENCY * np.pi / (2 * _BLOCK))
_DCT = _in_fixed_point(_COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True))
_TO_YCBCR = _in_fixed_point(
    np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
)


def suits(rgb: Bytes) -> bool:
    """Pages and charts only lose by it. Their colours are at the ends of the range, where levels clip."""
    is_saturated = ((rgb < 3) | (rgb > 252)).all(axis=-1)
    return bool(is_saturated.mean() <= _MOST_SATURATED)


def quantised_ycbcr(rgb: Bytes, step: int, dead_zone: float) -> Bytes:
    """Both are (height, width, 3). The result is for a 4:4:4 JPEG with this step at every frequency.

    Coefficients below `dead_zone` steps become zero.
    """
    height, width, _ = rgb.shape
    padded = np.pad(rgb, [(0, -height % _BLOCK), (0, -width % _BLOCK), (0, 0)], "edge")  # as libjpeg does
    for top in range(0, height, _LINES_AT_ONCE):
        lines = padded[top : top + _LINES_AT_ONCE].transpose(0, 2, 1)  # y, channel, x
        coefficients = _transform_blocks(_DCT, _TO_YCBCR @ (lines - _MIDDLE))
        in_steps = coefficients / step
        kept = step * np.rint(in_steps) * (np.abs(in_steps) >= dead_zone)
        lines[:] = np.rint(_transform_blocks(_DCT.T, kept) + _MIDDLE).clip(0, 255)
    return padded[:height, :width]


def _transform_blocks(basis: Floats, lines: Floats) -> Floats:
    """Across and then down, within each block of (y, channel, x)."""
    across = lines.reshape(len(lines), -1, _BLOCK) @ basis.T
    down = basis @ across.reshape(len(lines) // _BLOCK, _BLOCK, -1)
    return down.reshape(lines.shape)
