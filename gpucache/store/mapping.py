"""A read-only mapping of a file that holds no descriptor.

Python's own keeps one open, so under the usual limit of 1,024 files a large cache would have to keep
remapping its shards.
"""

import ctypes
import mmap
import os
import weakref

# One call reads at most the device's read-ahead window, which is this by default.
_READ_AHEAD_BYTES = 128 << 10
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Mapping:
    """Views of `memory` keep it mapped, so none can dangle."""

    def __init__(self, descriptor: int, size: int, *, random_access: bool) -> None:
        self._size = size
        if size == 0:  # which cannot be mapped
            self.memory = memoryview(b"")
            return
        self._address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self._address == _FAILED:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number))
        buffer = (ctypes.c_ubyte * size).from_address(self._address)
        weakref.finalize(buffer, _libc.munmap, self._address, size).atexit = False
        self.memory = memoryview(buffer).cast("B").toreadonly()
        if random_access:
            _libc.madvise(self._address, size, mmap.MADV_RANDOM)

    def read_ahead(self, start: int, end: int) -> None:
        """Have the kernel start reading a range that is needed soon."""
        start -= start % mmap.PAGESIZE
        end = min(end, self._size)
        while start < end:
            _libc.madvise(self._address + start, min(_READ_AHEAD_BYTES, end - start), mmap.MADV_WILLNEED)
            start += _READ_AHEAD_BYTES
