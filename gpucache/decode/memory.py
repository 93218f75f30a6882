"""Host tensors whose memory is used again once nothing refers to it.

The kernel zeroes every fresh page, which costs as much as writing the pixels does.
"""

import collections
import math
import weakref
from collections.abc import Callable

import torch

from gpucache._numbers import Bytes
from gpucache.decode.buffers import from_a_page_start

_MOST_SPARE = 8


class HostMemory:
    """Takes no lock, because a buffer can come back on any thread, in the middle of `empty` too."""

    def __init__(self, allocate: Callable[[int], Bytes] = from_a_page_start) -> None:
        self._allocate = allocate
        self._spare: collections.deque[Bytes] = collections.deque(maxlen=_MOST_SPARE)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer = self._take(size)
        # The tensor's storage, and so every view of it, keeps this slice alive.
        lent = buffer[:size].reshape(*shape[:-1], shape[-1] * dtype.itemsize)
        weakref.finalize(lent, self._spare.append, buffer).atexit = False
        as_bytes = torch.from_numpy(lent)
        return as_bytes if dtype == torch.uint8 else as_bytes.view(dtype)

    def _take(self, size: int) -> Bytes:
        for _ in range(len(self._spare)):
            try:
                buffer = self._spare.popleft()
            except IndexError:
                break
            if size <= len(buffer) <= 2 * size:
                return buffer
            self._spare.append(buffer)
        # With room for a larger batch. NumPy asks for huge pages, and untouched ones cost nothing.
        return self._allocate(size + size // 4)
