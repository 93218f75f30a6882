import ctypes
import mmap
import os
import time

import numpy as np
import pytest

from gpucache.store import read_ahead
from gpucache.store.files import MappedFile, seal

PAGE = mmap.PAGESIZE


def resident_pages(file):
    flags = np.zeros(len(file.bytes) // PAGE, np.uint8)
    arguments = ctypes.c_void_p(file.address), ctypes.c_size_t(len(file.bytes)), flags.ctypes
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return set(np.flatnonzero(flags & 1).tolist())


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="it drops a file from the page cache")
@pytest.mark.parametrize("together", [True, False])
def test_exactly_the_pages_of_the_ranges_are_fetched(tmp_path, monkeypatch, together):
    if together and not read_ahead._may_advise_together():  # noqa: SLF001
        pytest.skip("this kernel refuses process_madvise")
    monkeypatch.setattr(read_ahead, "_may_advise_together", lambda: together)
    monkeypatch.setattr(read_ahead, "_MOST_RANGES_PER_CALL", 2)
    (tmp_path / "shard").write_bytes(os.urandom(1024 * PAGE))
    file = MappedFile(tmp_path, seal(tmp_path / "shard"), random_access=True)
    with file.path.open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if resident_pages(file):
        pytest.skip("this file system keeps its files in memory")

    starts, ends = np.array([[900 * PAGE - 1, 900 * PAGE + 1], [10 * PAGE + 5, 110 * PAGE], [0, 1]]).T
    read_ahead.read_ahead(file.address + starts, file.address + ends)
    expected, deadline = {899, 900, *range(10, 110), 0}, time.monotonic() + 30
    while not resident_pages(file) >= expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resident_pages(file) == expected
