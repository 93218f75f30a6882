"""A read-only mapping of a file that holds no descriptor.

Python's own keeps one open, so under the usual limit of 1,024 files a large cache would have to keep
remapping its shards.
"""

import ctypes
import mmap
import os
import weakref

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


def map_file(descriptor: int, size: int, *, random_access: bool) -> memoryview:
    """Views of it keep it mapped, so none can dangle."""
    if size == 0:  # which cannot be mapped
        return memoryview(b"")
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    if random_access:
        _libc.madvise(address, size, mmap.MADV_RANDOM)
    return memoryview(buffer).cast("B").toreadonly()
