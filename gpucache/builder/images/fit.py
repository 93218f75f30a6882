"""`--store fit`: an image re-encoded no larger than the recipe's first resize."""

import io

import numpy as np
import simplejpeg
from PIL import Image

from gpucache._numbers import Bytes
from gpucache.builder.images import dead_zone
from gpucache.builder.images.check import StoredImage, encode_png
from gpucache.decode.host_decoder import HostDecoder
from gpucache.recipes.geometry import Geometry

# The coarseness falls until the mean error, in levels of 255, is within this.
_TOLERANCE = 1.9
_AIM = 1.85  # a little lower, which saves tries
# Its whole part is the step for all frequencies: at equal error, a quarter fewer bytes than the tables made
# for the eye. Its fraction widens the dead zone, up to where the next step would do as much harm.
_COARSEST, _FINEST = 8.9, 2
_DEAD_ZONE, _WIDENING = 0.8, 0.25  # in steps
_TYPICAL_BYTES_PER_PIXEL = 0.6
_MOST_OPTIMIZED_BYTES_PER_PIXEL = 1.9  # Pillow fails beyond 2, which noise reaches


def needed_size(upright_size: tuple[int, int], geometry: Geometry) -> tuple[int, int]:
    """Upright, and before any crop, so that the loader's geometry applies unchanged."""
    height, width = map(min, upright_size, geometry.resizes[0].size_before_crop)
    return height, width


def estimated_bytes(upright_size: tuple[int, int], raw_bytes: int, geometry: Geometry) -> int:
    height, width = needed_size(upright_size, geometry)
    if (height, width) == upright_size:
        return raw_bytes
    return min(raw_bytes, round(height * width * _TYPICAL_BYTES_PER_PIXEL))


def shrink(stored: StoredImage, geometry: Geometry, decoder: HostDecoder) -> StoredImage:
    """The original is kept where it is no larger: a copy would cost more and be worse."""
    size = needed_size(stored.upright_size, geometry)
    if size == stored.upright_size:
        return stored
    pixels = stored.resized(size, decoder)
    height, width, _ = pixels.shape
    content = _encode(np.ascontiguousarray(pixels[..., :3]))
    halves_the_pixels = 2 * height * width <= stored.height * stored.width
    if len(content) >= len(stored.content) and not halves_the_pixels:
        return stored
    return StoredImage(content, height, width, stored.orientation, (*stored.notes, "images shrunk to fit"))


def _encode(pixels: Bytes) -> bytes:
    height, width, _ = pixels.shape
    has_dead_zone = dead_zone.suits(pixels)
    coarseness = _COARSEST
    while coarseness >= _FINEST:
        step = int(coarseness)
        if has_dead_zone:
            ycbcr = dead_zone.quantised_ycbcr(pixels, step, _DEAD_ZONE + _WIDENING * (coarseness - step))
            picture = Image.frombytes("YCbCr", (width, height), ycbcr.tobytes())
        else:
            picture = Image.fromarray(pixels)
            coarseness = step  # its fraction does nothing here, and would have the same step tried again
        content = _jpeg(picture, step, optimize=False)
        error = np.abs(simplejpeg.decode_jpeg(content).astype(np.int16) - pixels).mean()
        if error <= _TOLERANCE:
            # Huffman tables of its own change no pixel, and make it smaller and faster to decode.
            may_optimize = len(content) < _MOST_OPTIMIZED_BYTES_PER_PIXEL * width * height
            return _jpeg(picture, step, optimize=True) if may_optimize else content
        coarseness *= _AIM / error
    return encode_png(Image.fromarray(pixels))


def _jpeg(picture: Image.Image, step: int, *, optimize: bool) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, "JPEG", qtables=[[step] * 64], subsampling="4:4:4", optimize=optimize)
    return stream.getvalue()
