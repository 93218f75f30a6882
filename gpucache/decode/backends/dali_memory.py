"""Bounds DALI's memory, which is outside torch's allocator and only grows until the backend is closed.

| Kept for         | What                                                   | Bounded by         |
|------------------|--------------------------------------------------------|--------------------|
| each thread      | nvJPEG's buffers, grown to the largest picture it met  | `decoder_threads`  |
| the pipeline     | the hardware decoder's room for one full call          | `buffer_arguments` |
| the largest call | decoded pictures, and every pass of their resizes      | `split_into_calls` |
"""

import functools
import math
from collections.abc import Iterator, Sequence

from gpucache._numbers import clamp
from gpucache.decode.jobs import EncodedImage, Shape, passes_for, shape_of
from gpucache.recipes.geometry import REMEMBERED_SIZES

MOST_IMAGES_PER_CALL = 64
_MOST_BYTES_PER_CALL = 256_000_000
_MOST_PIXELS_ON_THREADS = 50_000_000  # of all threads together
# Buffers are reserved for pictures up to this size. They grow when a larger one really comes.
_MOST_RESERVED_PIXELS = 1_000_000


def decoder_threads(threads: int, largest_pixels: int) -> int:
    return clamp(_MOST_PIXELS_ON_THREADS // max(1, largest_pixels), 1, threads)


def buffer_arguments(largest_pixels: int) -> dict[str, int]:
    """What the `mixed` decoder reserves at its start, so that ordinary pictures cause no allocation later."""
    pixels = min(largest_pixels, _MOST_RESERVED_PIXELS)
    return {
        "device_memory_padding": 6 * pixels,  # a 16-bit coefficient for each channel
        "host_memory_padding": 3 * pixels,  # pinned, and held twice
        "preallocate_height_hint": math.isqrt(pixels),
        "preallocate_width_hint": math.isqrt(pixels),
    }


def split_into_calls(images: Sequence[EncodedImage]) -> Iterator[slice]:
    """Consecutive stretches of `images`, each within the limits of one call or else a single image."""
    start = call_bytes = 0
    for number, image in enumerate(images):
        image_bytes = _working_bytes(shape_of(image))
        full = number - start == MOST_IMAGES_PER_CALL or call_bytes + image_bytes > _MOST_BYTES_PER_CALL
        if full and number > start:
            yield slice(start, number)
            start, call_bytes = number, 0
        call_bytes += image_bytes
    yield slice(start, len(images))


@functools.lru_cache(REMEMBERED_SIZES)
def _working_bytes(shape: Shape) -> int:
    """Every operator keeps its RGB output, and the running resize a float32 copy of its smaller side."""
    height, width, _, _ = shape
    size = [height, width]
    kept_pixels = pixels = height * width
    float_pixels = 0
    for resize in passes_for(*shape):
        for one_pass in resize:
            size[one_pass.axis] = one_pass.size
            pixels_before, pixels = pixels, math.prod(size)
            kept_pixels += pixels
            float_pixels = max(float_pixels, min(pixels_before, pixels))
    return 3 * kept_pixels + 12 * float_pixels
