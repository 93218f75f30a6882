"""Decodes and resizes one image on the calling thread, without the GIL and into reused buffers.

Pixels have four bytes, which is what the resizer's vector code and zero-copy interface take.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg

from gpucache._numbers import Bytes, ceil_div
from gpucache.decode.jobs import ACROSS, EncodedImage, Pass, passes
from gpucache.decode.pictures import is_jpeg, open_stored
from gpucache.decode.resizers import PILLOW_FILTERS, Box, Resizer, fastest_resizer
from gpucache.recipes.geometry import Filter

# JPEG's own reduction is nearly a box filter: harmless while the real filter has this much left to do.
_LEAST_OVERSAMPLING = 3
_BOX_STEPS = 65536  # to a pixel; a power of two, so that a box cannot pass the edge by a rounding error
_WHOLE = (1.0, 1.0)
_GIANT_PIXELS = 32_000_000


class _Decoded(NamedTuple):
    picture: Bytes
    extent: tuple[float, float]  # the share of each axis that is real: a reduced JPEG ends in a partial pixel


class _Workspace(threading.local):
    """A thread's buffers. Fresh memory would cost as much in page faults as a large decode does."""

    def __init__(self, make_resizer: Callable[[Filter], Resizer], filter: Filter) -> None:
        self.resizer = make_resizer(filter)
        self._buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]

    def next_buffer(self, height: int, width: int) -> Bytes:
        """A buffer that is not the one handed out last."""
        size = height * width * 4
        self._buffers.reverse()
        if len(self._buffers[0]) < size:
            self._buffers[0] = np.empty(size, np.uint8)
        return self._buffers[0][:size].reshape(height, width, 4)


class HostDecoder:
    """Thread-safe, and free of torch, so that the build's workers can use it too."""

    def __init__(self, filter: Filter) -> None:
        self._workspace = _Workspace(fastest_resizer(), filter)
        self._pillow_filter = PILLOW_FILTERS[filter]

    def decode(self, image: EncodedImage, views: list[Bytes]) -> None:
        """Fill `views`, which are (height, width, 4) arrays of the sizes `image.view_sizes()`."""
        resizes = list(passes(image))
        stored_size = image.height, image.width
        if len(resizes) == 1 and not any(_changes(one_pass, stored_size) for one_pass in resizes[0]):
            _decode_whole(image, views[0])
            return
        # The model sees only the last resizes. The earlier ones have no view to fill.
        unseen_resizes = len(resizes) - len(views)
        no_views: list[Bytes | None] = [None] * unseen_resizes
        steps = list(zip(resizes, no_views + views, strict=True))
        if image.height * image.width > _GIANT_PIXELS and not is_jpeg(image.data):
            first_resize, first_view = steps.pop(0)
            picture, extent = self._resized_by_pillow(image, first_resize), _WHOLE
            if first_view is not None:
                first_view[:] = picture
        else:
            picture, extent = self._decode_reduced(image, resizes[0])
        for resize, view in steps:
            picture = self._resize(picture, extent, resize, view)
            extent = _WHOLE

    def _resized_by_pillow(self, image: EncodedImage, resize: tuple[Pass, Pass]) -> Bytes:
        """From Pillow's own copy. Getting a PNG into a buffer of ours would take three more."""
        picture = open_stored(image.data)
        for one_pass in resize:
            width, height = picture.size
            size = (one_pass.size, height) if one_pass.axis == ACROSS else (width, one_pass.size)
            picture = picture.resize(size, self._pillow_filter, _box(one_pass, 1.0, height, width))
        return np.array(picture.convert("RGBX"))

    def _decode_reduced(self, image: EncodedImage, first_resize: tuple[Pass, Pass]) -> _Decoded:
        """At an eighth, a quarter or half of the size where that does no harm, and otherwise whole."""
        reduction = _harmless_reduction(image, first_resize)
        if reduction > 1:
            height, width = ceil_div(image.height, reduction), ceil_div(image.width, reduction)
            picture = simplejpeg.decode_jpeg(
                image.data,
                "RGBX",
                buffer=self._workspace.next_buffer(height, width),
                min_height=height,
                min_width=width,
                min_factor=reduction,
            )
            if not _has_fine_print(picture):
                return _Decoded(picture, (image.height / reduction / height, image.width / reduction / width))
        picture = self._workspace.next_buffer(image.height, image.width)
        _decode_whole(image, picture)
        return _Decoded(picture, _WHOLE)

    def _resize(
        self, picture: Bytes, extent: tuple[float, float], resize: tuple[Pass, Pass], view: Bytes | None
    ) -> Bytes:
        """The result is in `view`, if there is one."""
        needed = [
            one_pass for one_pass in resize if extent[one_pass.axis] < 1 or _changes(one_pass, picture.shape)
        ]
        if view is not None and not needed:
            view[:] = picture
            return view
        for one_pass in needed:
            height, width, _ = picture.shape
            if view is not None and one_pass is needed[-1]:
                out = view
            elif one_pass.axis == ACROSS:
                out = self._workspace.next_buffer(height, one_pass.size)
            else:
                out = self._workspace.next_buffer(one_pass.size, width)
            self._workspace.resizer.resize(picture, _box(one_pass, extent[one_pass.axis], height, width), out)
            picture = out
        return picture


def _decode_whole(image: EncodedImage, out: Bytes) -> None:
    if is_jpeg(image.data):
        simplejpeg.decode_jpeg(image.data, "RGBX", buffer=out)
    else:
        out[:] = np.asarray(open_stored(image.data).convert("RGBX"))


def _harmless_reduction(image: EncodedImage, resize: tuple[Pass, Pass]) -> int:
    shrinkage = min(_shrinkage(image, one_pass) for one_pass in resize)
    for reduction in (8, 4, 2):
        if shrinkage >= reduction * _LEAST_OVERSAMPLING and is_jpeg(image.data):
            return reduction
    return 1


def _shrinkage(image: EncodedImage, one_pass: Pass) -> float:
    """How many stored pixels become one, along the pass's axis."""
    length = image.width if one_pass.axis == ACROSS else image.height
    pixels_used = length * (one_pass.stop - one_pass.start)
    return pixels_used / one_pass.size


def _has_fine_print(picture: Bytes) -> bool:
    """Reduction hides the ringing that a full decode clips, which puts text off by up to 4 levels."""
    stride = len(picture) // 50 | 1  # odd, so that it does not keep step with JPEG's blocks
    green = picture[::stride, :, 1].astype(np.int16)
    contrast = np.abs(green[:, 1:] - green[:, :-1]).sum() / green.size
    saturated = ((green < 8) | (green > 247)).mean()
    return bool(contrast > (4 if saturated > 0.1 else 16))


def _changes(one_pass: Pass, shape: tuple[int, ...]) -> bool:
    return one_pass.size != shape[one_pass.axis] or one_pass.start != 0 or one_pass.stop != 1


def _box(one_pass: Pass, extent: float, height: int, width: int) -> Box | None:
    if one_pass.start == 0 and one_pass.stop * extent == 1:
        return None
    length = width if one_pass.axis == ACROSS else height
    start = round(one_pass.start * extent * length * _BOX_STEPS) / _BOX_STEPS
    stop = round(one_pass.stop * extent * length * _BOX_STEPS) / _BOX_STEPS
    return (start, 0, stop, height) if one_pass.axis == ACROSS else (0, start, width, stop)
