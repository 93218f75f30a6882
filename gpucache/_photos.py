"""Generated pictures that compress and decode as photographs do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes


def photo_like(height: int, width: int, seed: int, tint: Sequence[int] = (0, 0, 0)) -> Bytes:
    """Noise whose amplitude falls with frequency as a natural scene's does, with smoother colour."""
    rng = np.random.default_rng(seed)
    lowest = 1 / max(height, width)
    frequency = np.hypot(np.fft.fftfreq(height)[:, np.newaxis], np.fft.rfftfreq(width)) + lowest

    def noise(falloff: float) -> NDArray[Any]:
        spectrum = np.fft.rfft2(rng.normal(size=(height, width))) / frequency**falloff
        values = np.fft.irfft2(spectrum, (height, width))
        return np.asarray((values - values.mean()) / (values.std() + 1e-9))

    colour = np.stack([noise(1.6) for _ in range(3)], axis=-1)
    brightness = noise(1.15)[..., np.newaxis]
    return np.asarray((120 + 45 * brightness + 14 * colour + tint).clip(0, 255), np.uint8)
