"""The memory that one thread decodes and resizes in, wrapped as the resizer takes it."""

import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpucache._memo import Memo
from gpucache._numbers import Bytes, Size
from gpucache.decode.buffers import for_pictures
from gpucache.decode.resizers import Resizer
from gpucache.recipes.geometry import Filter

_REMEMBERED_PICTURES = 256
_REMEMBERED_BLOCKS = 32


class Picture(NamedTuple):
    pixels: Bytes
    wrapped: Any  # as the resizer takes it

    @classmethod
    def of(cls, pixels: Bytes, resizer: Resizer) -> "Picture":
        return cls(pixels, resizer.wrap(pixels))


class Workspace(threading.local):
    """A thread's two buffers. Fresh memory would cost as much in page faults as a large decode does."""

    def __init__(self, make_resizer: Callable[[Filter], Resizer], filter: Filter) -> None:
        self.resizer = make_resizer(filter)
        self._buffers = [_Buffer(self.resizer), _Buffer(self.resizer)]
        self._blocks = Memo[tuple[int, tuple[int, ...]], list[Picture]](_REMEMBERED_BLOCKS)

    def next_picture(self, size: Size) -> Picture:
        """In the buffer that was not handed out last."""
        buffers = self._buffers
        buffers.reverse()
        return buffers[0].pictures.get(size) or buffers[0].new_picture(size)

    def pictures_in(self, block: Bytes) -> list[Picture]:
        """Those of a C-ordered (pictures, height, width, 4) array, which the caller must keep meanwhile.

        The same memory comes back run after run, so its pictures are remembered. They do not own it, or it
        could never come back.
        """
        interface = block.__array_interface__
        address, _ = interface["data"]
        if known := self._blocks.get((address, block.shape)):
            return known
        borrowed = np.asarray(types.SimpleNamespace(__array_interface__=interface))
        pictures = [Picture.of(pixels, self.resizer) for pixels in borrowed]
        return self._blocks.keep((address, block.shape), pictures)


class _Buffer:
    """It remembers the pictures that it has held, as wrapping one takes longer than all else here."""

    def __init__(self, resizer: Resizer) -> None:
        self.pictures = Memo[Size, Picture](_REMEMBERED_PICTURES)
        self._resizer = resizer
        self._memory = np.empty(0, np.uint8)

    def new_picture(self, size: Size) -> Picture:
        needed = size[0] * size[1] * 4
        if len(self._memory) < needed:
            # Doubled, because steps that have yet to run keep the old one. Untouched pages cost nothing.
            self._memory = for_pictures(max(needed, 2 * len(self._memory)))
            self.pictures.clear()
        pixels: Bytes = np.ndarray((*size, 4), np.uint8, self._memory)
        return self.pictures.keep(size, Picture.of(pixels, self._resizer))
