"""The memory that one thread decodes and resizes in, wrapped as the resizer takes it."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpucache._memo import Memo
from gpucache._numbers import Bytes, Size
from gpucache.decode.buffers import for_pictures
from gpucache.decode.resizers import Resizer
from gpucache.recipes.geometry import Filter

_REMEMBERED_PICTURES = 256


class Picture(NamedTuple):
    pixels: Bytes
    wrapped: Any  # as the resizer takes it


class Workspace(threading.local):
    """A thread's two buffers. Fresh memory would cost as much in page faults as a large decode does."""

    def __init__(self, make_resizer: Callable[[Filter], Resizer], filter: Filter) -> None:
        self.resizer = make_resizer(filter)
        self._buffers = [_Buffer(self.resizer), _Buffer(self.resizer)]

    def next_picture(self, size: Size) -> Picture:
        """In the buffer that was not handed out last."""
        buffers = self._buffers
        buffers.reverse()
        return buffers[0].pictures.get(size) or buffers[0].new_picture(size)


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
        return self.pictures.keep(size, Picture(pixels, self._resizer.wrap(pixels)))
