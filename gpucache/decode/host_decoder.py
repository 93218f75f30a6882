"""Decodes and resizes on the calling thread, without the GIL and into reused buffers.

Pixels have four bytes, which is what the resizer's vector code and zero-copy interface take.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import simplejpeg

from gpucache._numbers import Bytes, ceil_div
from gpucache.decode.jobs import EncodedImage, passes, shape_of
from gpucache.decode.pictures import is_jpeg, open_stored
from gpucache.decode.resizers import PILLOW_FILTERS, Step, fastest_resizer
from gpucache.decode.routes import WHOLE, Route, Stop, box_of, route_for, size_after, stops_from
from gpucache.decode.workspace import Picture, Workspace
from gpucache.recipes.geometry import Filter
from gpucache.store.planes import is_planes, planes_of

_GIANT_PIXELS = 32_000_000


class HostDecoder:
    """Thread-safe, and free of torch, so that the build's workers can use it too."""

    def __init__(self, filter: Filter) -> None:
        self._workspace = Workspace(fastest_resizer(), filter)
        self._pillow_filter = PILLOW_FILTERS[filter]

    def decode(self, image: EncodedImage, views: Sequence[Bytes]) -> None:
        """Fill `views`, which are (height, width, 4) arrays of the sizes `image.view_sizes()`."""
        _run(self.steps(image, [Picture.of(view, self._workspace.resizer) for view in views]))

    def views_in(self, blocks: Sequence[Bytes]) -> Iterator[Sequence[Picture]]:
        """Each image's, as `steps` takes them, from an (images, height, width, 4) array for each view."""
        return zip(*map(self._workspace.pictures_in, blocks), strict=True)

    def steps(self, image: EncodedImage, views: Sequence[Picture]) -> list[Step]:
        """Those of `decode`, to be run on this thread, with no other image's in between.

        Decoding evicts Python from the core's caches, and it then holds the GIL several times as long. So
        get the steps of many images first, and then run them all.
        """
        route = route_for(shape_of(image), len(views))
        if is_jpeg(image.data):
            if route.reduction > 1:
                return [partial(self._decode_reduced, image, route, views)]
            decode = partial(simplejpeg.decode_jpeg, image.data, "RGBX")
        elif is_planes(image.data):
            decode = partial(_interleave, planes_of(image.data))
        elif image.height * image.width > _GIANT_PIXELS:
            return [partial(self._decode_giant, image, views)]
        else:
            decode = partial(_decode_by_pillow, image.data)
        return self._whole_steps(decode, route.stops, views)

    def _whole_steps(
        self, decode: Callable[..., object], stops: Sequence[Stop], views: Sequence[Picture]
    ) -> list[Step]:
        first, *later = stops
        if not later:
            return [partial(decode, buffer=views[0].pixels)]
        picture = self._picture_at(first, views)
        return [partial(decode, buffer=picture.pixels), *self._resizing_steps(picture.wrapped, later, views)]

    def _resizing_steps(self, wrapped: Any, stops: Sequence[Stop], views: Sequence[Picture]) -> list[Step]:
        resizer, steps = self._workspace.resizer, []
        for stop in stops:
            target = self._picture_at(stop, views).wrapped
            steps.append(resizer.resizing(wrapped, stop.box, target))
            wrapped = target
        return steps

    def _picture_at(self, stop: Stop, views: Sequence[Picture]) -> Picture:
        return self._workspace.next_picture(stop.size) if stop.view is None else views[stop.view]

    def _decode_reduced(self, image: EncodedImage, route: Route, views: Sequence[Picture]) -> None:
        """At an eighth, a quarter or half of the size, unless the picture shows that this would do harm."""
        reduction = route.reduction
        decode = partial(simplejpeg.decode_jpeg, image.data, "RGBX")
        size = height, width = ceil_div(image.height, reduction), ceil_div(image.width, reduction)
        picture = self._workspace.next_picture(size)
        reduced = decode(buffer=picture.pixels, min_height=height, min_width=width, min_factor=reduction)
        if _has_fine_print(reduced):
            _run(self._whole_steps(decode, route.stops, views))
            return
        extent = image.height / reduction / height, image.width / reduction / width
        _, *stops = stops_from(size, extent, passes(image), len(views))
        _run(self._resizing_steps(picture.wrapped, stops, views))

    def _decode_giant(self, image: EncodedImage, views: Sequence[Picture]) -> None:
        """The first resize is from Pillow's own copy. Getting a PNG into our buffer would take three more."""
        picture, size = open_stored(image.data), (image.height, image.width)
        resizes = passes(image)
        for one_pass in resizes[0]:
            box, size = box_of(one_pass, 1.0, size), size_after(one_pass, size)
            picture = picture.resize(size[::-1], self._pillow_filter, box)
        resized = np.array(picture.convert("RGBX"))
        if len(views) == len(resizes):
            views[0].pixels[:] = resized
            views = views[1:]
        first, *stops = stops_from(size, WHOLE, resizes[1:], len(views))
        if first.view is not None:
            views[first.view].pixels[:] = resized
        _run(self._resizing_steps(self._workspace.resizer.wrap(resized), stops, views))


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
