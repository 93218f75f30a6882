"""JPEGs of our own, on which every correct decoder agrees.

A user's pictures cannot serve. They may all be PNGs, which never reach a GPU's decoder. Or they may be
coloured text with subsampled chroma, on which correct decoders differ by more than the tolerance.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import simplejpeg

from gpucache._numbers import Bytes
from gpucache.decode.jobs import NO_SAMPLE, EncodedImage, crops
from gpucache.recipes.geometry import WHOLE, Geometry, Resize


class _Probe(NamedTuple):
    height: int
    width: int
    subsampling: str
    colour_period: int  # in pixels


# One above the size from which a GPU also does the entropy decoding, and one below. Where chroma is
# subsampled, the colour changes so slowly that the way of upsampling it does not matter.
_PROBES = (_Probe(480, 640, "444", colour_period=40), _Probe(200, 300, "420", colour_period=400))
_CHEQUER_PIXELS = 7
_CROP = (0.0, 0.1, 1.0, 0.9)


def probe_images(like: Sequence[EncodedImage]) -> list[EncodedImage]:
    """With the resizes, views and crops that `like` needs, so that a backend sets itself up once for both."""
    resizes = max(len(image.geometry.resizes) for image in like)
    outputs = max(image.geometry.outputs for image in like)
    box = _CROP if any(crops(image.geometry) for image in like) else WHOLE
    first = Resize(224, 256, box)
    later = [Resize(224 + 16 * step, 256 - 16 * step) for step in range(1, resizes)]
    geometry = Geometry((first, *later), (), outputs)
    return [
        EncodedImage(_jpeg(probe), probe.height, probe.width, 1, geometry, NO_SAMPLE) for probe in _PROBES
    ]


@functools.cache
def _jpeg(probe: _Probe) -> Bytes:
    """Waves of colour show swapped channels, a ramp shows flips, and a grey chequer shows shifts and blur."""
    y, x = np.indices((probe.height, probe.width), np.float32)
    radians = 2 * np.pi / probe.colour_period
    colour = 40 * np.stack([np.sin(x * radians), np.cos(y * radians), -np.sin((x + y) * radians)], axis=-1)
    ramp = 40 * y / probe.height + 20 * x / probe.width
    chequer = 80 * ((y // _CHEQUER_PIXELS + x // _CHEQUER_PIXELS) % 2)
    tint = np.array([75, 60, 45], np.float32)
    levels = tint + colour + (ramp + chequer)[..., np.newaxis]
    content = simplejpeg.encode_jpeg(levels.astype(np.uint8), 90, colorsubsampling=probe.subsampling)
    return np.frombuffer(content, np.uint8)
