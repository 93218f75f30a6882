"""Fresh host memory, placed where the code that uses it runs fastest."""

import numpy as np

from gpucache._numbers import Bytes

_PAGE = 4096
_PIXEL = 4  # bytes


def from_a_page_start(size: int) -> Bytes:
    """Normalising is five times slower if it writes just ahead of where it reads, counted within a page.

    The processor then takes each load for one of the last stores, and waits for it.
    """
    memory = np.empty(size + _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + size]


def for_pictures(size: int) -> Bytes:
    """One pixel past a page's start, so that few lines begin on a multiple of 32 bytes.

    libjpeg-turbo writes such a line past the caches and waits for it, though we are about to read it.
    """
    return from_a_page_start(_PIXEL + size)[_PIXEL:]
