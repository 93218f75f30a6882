"""Fresh host memory, placed where the code that uses it runs fastest."""

import numpy as np

from gpucache._numbers import Bytes

_PAGE = 4096


def from_a_page_start(size: int) -> Bytes:
    """Normalising is five times slower if it writes just ahead of where it reads, counted within a page.

    The processor then takes each load for one of the last stores, and waits for it.
    """
    memory = np.empty(size + _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + size]
