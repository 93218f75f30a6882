"""Decodes and resizes on the calling thread, without the GIL and into reused buffers.

Pixels have four bytes, which is what the resizer's vector code and zero-copy interface take.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import simplejpeg

from gpucache._numbers import Bytes, Size, ceil_div
from gpucache.decode.jobs import EncodedImage, passes
from gpucache.decode.pictures import is_jpeg, open_stored
from gpucache.decode.resizers import PILLOW_FILTERS, Resizer, Step, fastest_resizer
from gpucache.decode.routes import WHOLE, Stop, box_of, harmless_reduction, route, size_after
from gpucache.recipes.geometry import Filter
from gpucache.store.planes import is_planes, planes_of

_GIANT_PIXELS = 32_000_000


class _Workspace(threading.local):
    """A thread's buffers. Fresh memory would cost as much in page faults as a large decode does."""

    def __init__(self, make_resizer: Callable[[Filter], Resizer], filter: Filter) -> None:
        self.resizer = make_resizer(filter)
        self._buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]

    def next_buffer(self, size: Size) -> Bytes:
        """A buffer that is not the one handed out last."""
        buffers, needed = self._buffers, size[0] * size[1] * 4
        buffers.reverse()
        if len(buffers[0]) < needed:
            # Doubled, because steps that have yet to run keep the old ones. Untouched pages cost nothing.
            buffers[0] = np.empty(max(needed, 2 * len(buffers[0])), np.uint8)
        return np.ndarray((*size, 4), np.uint8, buffers[0])


class HostDecoder:
    """Thread-safe, and free of torch, so that the build's workers can use it too."""

    def __init__(self, filter: Filter) -> None:
        self._workspace = _Workspace(fastest_resizer(), filter)
        self._pillow_filter = PILLOW_FILTERS[filter]

    def decode(self, image: EncodedImage, views: Sequence[Bytes]) -> None:
        """Fill `views`, which are (height, width, 4) arrays of the sizes `image.view_sizes()`."""
        _run(self.steps(image, views))

    def steps(self, image: EncodedImage, views: Sequence[Bytes]) -> list[Step]:
        """Those of `decode`, to be run on this thread, with no other image's in between.

        Decoding evicts Python from the core's caches, and it then holds the GIL several times as long. So
        get the steps of many images first, and then run them all.
        """
        size, resizes = (image.height, image.width), passes(image)
        if not is_jpeg(image.data):
            if is_planes(image.data):
                return self._whole_steps(partial(_interleave, planes_of(image.data)), image, views)
            if image.height * image.width > _GIANT_PIXELS:
                return [partial(self._decode_giant, image, views)]
            return self._whole_steps(partial(_decode_by_pillow, image.data), image, views)
        if (reduction := harmless_reduction(size, resizes[0])) > 1:
            return [partial(self._decode_reduced, image, reduction, views)]
        return self._whole_steps(partial(simplejpeg.decode_jpeg, image.data, "RGBX"), image, views)

    def _whole_steps(
        self, decode: Callable[..., object], image: EncodedImage, views: Sequence[Bytes]
    ) -> list[Step]:
        first, *stops = route((image.height, image.width), WHOLE, passes(image), len(views))
        picture = self._memory_for(first, views)
        return [partial(decode, buffer=picture), *self._resizing_steps(picture, stops, views)]

    def _resizing_steps(self, picture: Bytes, stops: Sequence[Stop], views: Sequence[Bytes]) -> list[Step]:
        if not stops:
            return []
        resizer, steps = self._workspace.resizer, []
        source = resizer.wrap(picture)
        for stop in stops:
            target = resizer.wrap(self._memory_for(stop, views))
            steps.append(resizer.resizing(source, stop.box, target))
            source = target
        return steps

    def _memory_for(self, stop: Stop, views: Sequence[Bytes]) -> Bytes:
        return self._workspace.next_buffer(stop.size) if stop.view is None else views[stop.view]

    def _decode_reduced(self, image: EncodedImage, reduction: int, views: Sequence[Bytes]) -> None:
        """At an eighth, a quarter or half of the size, unless the picture shows that this would do harm."""
        decode = partial(simplejpeg.decode_jpeg, image.data, "RGBX")
        size = height, width = ceil_div(image.height, reduction), ceil_div(image.width, reduction)
        buffer = self._workspace.next_buffer(size)
        picture = decode(buffer=buffer, min_height=height, min_width=width, min_factor=reduction)
        if _has_fine_print(picture):
            _run(self._whole_steps(decode, image, views))
            return
        extent = image.height / reduction / height, image.width / reduction / width
        _, *stops = route(size, extent, passes(image), len(views))
        _run(self._resizing_steps(picture, stops, views))

    def _decode_giant(self, image: EncodedImage, views: Sequence[Bytes]) -> None:
        """The first resize is from Pillow's own copy. Getting a PNG into our buffer would take three more."""
        picture, size = open_stored(image.data), (image.height, image.width)
        resizes = passes(image)
        for one_pass in resizes[0]:
            box, size = box_of(one_pass, 1.0, size), size_after(one_pass, size)
            picture = picture.resize(size[::-1], self._pillow_filter, box)
        resized = np.array(picture.convert("RGBX"))
        if len(views) == len(resizes):
            views[0][:] = resized
            views = views[1:]
        first, *stops = route(size, WHOLE, resizes[1:], len(views))
        if first.view is not None:
            views[first.view][:] = resized
        _run(self._resizing_steps(resized, stops, views))


def _run(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def _interleave(planes: Bytes, buffer: Bytes) -> None:
    for channel, plane in enumerate(planes):
        buffer[..., channel] = plane


def _decode_by_pillow(data: Bytes, buffer: Bytes) -> None:
    buffer[:] = np.asarray(open_stored(data).convert("RGBX"))


def _has_fine_print(picture: Bytes) -> bool:
    """Reduction hides the ringing that a full decode clips, which puts text off by up to 4 levels."""
    stride = len(picture) // 50 | 1  # odd, so that it does not keep step with JPEG's blocks
    green = picture[::stride, :, 1].astype(np.int16)
    contrast = np.abs(green[:, 1:] - green[:, :-1]).sum() / green.size
    saturated = ((green < 8) | (green > 247)).mean()
    return bool(contrast > (4 if saturated > 0.1 else 16))
