"""Has the kernel start reading ranges of mapped files that are needed soon."""

import ctypes
import functools
import mmap
import os

import numpy as np

from gpucache._numbers import Ints, ceil_div, places_in

# One range reads at most the device's read-ahead window, which is this by default.
_WINDOW_BYTES = 128 << 10
_MOST_RANGES_PER_CALL = 1024  # IOV_MAX

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def read_ahead(starts: Ints, ends: Ints) -> None:
    """Between these addresses. Every call hands the GIL over, so one takes many ranges where Linux allows."""
    windows = _windows(starts - starts % mmap.PAGESIZE, ends)
    if _may_advise_together():
        for first in range(0, len(windows), _MOST_RANGES_PER_CALL):
            _advise_together(windows[first : first + _MOST_RANGES_PER_CALL])
    else:
        for start, size in windows.tolist():
            _libc.madvise(start, size, mmap.MADV_WILLNEED)


def _windows(starts: Ints, ends: Ints) -> Ints:
    """A line of start and size for each, which is how C lays out a `struct iovec`."""
    counts = ceil_div(ends - starts, _WINDOW_BYTES)
    window_starts = starts.repeat(counts) + _WINDOW_BYTES * places_in(np.zeros_like(counts), counts)
    sizes = np.minimum(ends.repeat(counts) - window_starts, _WINDOW_BYTES)
    return np.stack([window_starts, sizes], axis=1)


@functools.cache
def _may_advise_together() -> bool:
    """Older kernels allow it only with CAP_SYS_NICE, and a container's filter may not at all."""
    page = np.zeros(2 * mmap.PAGESIZE, np.uint8)
    start = ceil_div(page.ctypes.data, mmap.PAGESIZE) * mmap.PAGESIZE
    return hasattr(_libc, "process_madvise") and _advise_together(
        np.array([[start, mmap.PAGESIZE]], np.int64)
    )


def _advise_together(windows: Ints) -> bool:
    """Whether it worked."""
    try:
        process = os.pidfd_open(os.getpid())
    except (AttributeError, OSError):
        return False
    try:
        ranges, count = ctypes.c_void_p(windows.ctypes.data), ctypes.c_size_t(len(windows))
        return bool(_libc.process_madvise(process, ranges, count, mmap.MADV_WILLNEED, 0) >= 0)
    finally:
        os.close(process)
