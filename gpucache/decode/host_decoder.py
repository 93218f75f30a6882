"""The CPU backend: libjpeg-turbo and SIMD resizing, both without the GIL, into reused buffers.

Pixels have four bytes, which is what the resizer's vector code and zero-copy interface take.
"""

import threading

import numpy as np
import simplejpeg
from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from gpucache._numbers import Bytes
from gpucache.decode.jobs import EncodedImage, Pass, passes
from gpucache.decode.pictures import open_stored
from gpucache.recipes.geometry import Filter

_FILTERS = {
    "bilinear": FilterType.bilinear,
    "bicubic": FilterType.catmull_rom,
    "lanczos": FilterType.lanczos3,
}
# JPEG's own reduction is nearly a box filter: harmless while the real filter has this much left to do.
_LEAST_OVERSAMPLING = 3


class _Workspace(threading.local):
    """A thread's buffers. Fresh memory would cost as much in page faults as a large decode does."""

    def __init__(self) -> None:
        self.resizer = Resizer()
        self._buffers = [np.empty(0, np.uint8), np.empty(0, np.uint8)]

    def next(self, height: int, width: int) -> Bytes:
        """A buffer that is not the one handed out last."""
        self._buffers.reverse()
        if len(self._buffers[0]) < height * width * 4:
            self._buffers[0] = np.empty(height * width * 4, np.uint8)
        return self._buffers[0][: height * width * 4].reshape(height, width, 4)


class HostDecoder:
    def __init__(self, filter: Filter) -> None:
        self._algorithm = ResizeAlg.convolution(_FILTERS[filter])
        self._whole = ResizeOptions(self._algorithm)
        self._workspace = _Workspace()

    def decode(self, image: EncodedImage, views: list[Bytes]) -> None:
        """Fill `views`, which are (height, width, 4) arrays of the sizes `image.view_sizes()`."""
        resizes = list(passes(image))
        untouched = len(resizes) == 1 and not any(_changes(each, image[1:3]) for each in resizes[0])
        picture, extent = self._unpack(image, resizes[0], views[0] if untouched else None)
        if untouched:
            return
        targets = [None] * (len(resizes) - len(views)) + views
        for both, view in zip(resizes, targets, strict=True):
            needed = [each for each in both if extent[each.axis] < 1 or _changes(each, picture.shape)]
            for each in needed:
                picture = self._resample(
                    picture, each, extent[each.axis], view if each is needed[-1] else None
                )
            if view is not None and not needed:
                view[:] = picture
                picture = view
            extent = 1.0, 1.0

    def _unpack(
        self, image: EncodedImage, first: tuple[Pass, Pass], out: Bytes | None
    ) -> tuple[Bytes, tuple[float, float]]:
        """The picture, and the share of each axis that is real: a reduced JPEG ends in a partial pixel."""
        size = image.height, image.width
        if image.data[0] != 0xFF:
            out = self._workspace.next(*size) if out is None else out
            out[:] = np.asarray(open_stored(image.data).convert("RGBX"))
            return out, (1.0, 1.0)
        room = min(size[each.axis] * (each.stop - each.start) / each.size for each in first)
        reduction = next((factor for factor in (8, 4, 2) if room >= factor * _LEAST_OVERSAMPLING), 1)
        if reduction > 1:
            height, width = -(-image.height // reduction), -(-image.width // reduction)
            least = {"min_height": height, "min_width": width, "min_factor": reduction}
            picture = simplejpeg.decode_jpeg(
                image.data, "RGBX", buffer=self._workspace.next(height, width), **least
            )
            if not _has_fine_print(picture):
                return picture, (image.height / reduction / height, image.width / reduction / width)
        out = self._workspace.next(*size) if out is None else out
        return simplejpeg.decode_jpeg(image.data, "RGBX", buffer=out), (1.0, 1.0)

    def _resample(self, picture: Bytes, along: Pass, extent: float, out: Bytes | None) -> Bytes:
        height, width = picture.shape[:2]
        if out is None:
            out = self._workspace.next(*((height, along.size) if along.axis else (along.size, width)))
        options = self._whole
        if (along.start, along.stop * extent) != (0, 1):
            # In steps that add exactly, so that the box cannot pass the picture's edge by a rounding error.
            start, stop = (
                round(share * extent * picture.shape[along.axis] * 65536) / 65536 for share in along[2:]
            )
            box = (
                CropBox(start, 0, stop - start, height)
                if along.axis
                else CropBox(0, start, width, stop - start)
            )
            options = ResizeOptions(self._algorithm, crop_box=box)
        self._workspace.resizer.resize_pil(_borrow(picture), _borrow(out), options)
        return out


def _has_fine_print(picture: Bytes) -> bool:
    """Reduction hides the ringing that a full decode clips, which puts text off by up to 4 levels."""
    green = picture[:: len(picture) // 50 | 1, :, 1].astype(np.int16)
    contrast = np.abs(green[:, 1:] - green[:, :-1]).sum() / green.size
    saturated = ((green < 8) | (green > 247)).mean()
    return bool(contrast > (4 if saturated > 0.1 else 16))


def _changes(along: Pass, shape: tuple[int, ...]) -> bool:
    return along[1:] != (shape[along.axis], 0, 1)


def _borrow(array: Bytes) -> Image.Image:
    # CMYK is the one mode of four plain channels that Pillow maps and the resizer takes.
    image = Image.frombuffer("CMYK", array.shape[1::-1], array.data, "raw", "CMYK", 0, 1)  # type: ignore[arg-type]
    image.readonly = 0
    return image
