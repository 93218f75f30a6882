"""Keeps a replaced build's files for as long as a reader has it open.

A reader holds a shared lock on its build's table of samples. It never waits for that lock, and works without
it. A build that finds the lock held keeps a copy of the old manifest, and a later one deletes those files.
"""

import contextlib
import fcntl
import gc
import os
import shutil
import weakref
from pathlib import Path

from gpucache.errors import CacheError
from gpucache.store.files import OWN_NAME, new_path, open_inside
from gpucache.store.manifest import MANIFEST, Manifest, read_manifest


def hold(folder: Path, manifest: Manifest, reader: object) -> None:
    """Until `reader` is gone, in this process and in its forks."""
    with contextlib.suppress(OSError, CacheError, KeyError):
        stream = open_inside(folder / manifest.tables["samples"].name)
        weakref.finalize(reader, stream.close)
        fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)


def retire(folder: Path) -> None:
    """Call it before the manifest is replaced."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copyfile(folder / MANIFEST, new_path(folder, "retired", "json"))


def names_in_use(folder: Path) -> set[str]:
    """Of the retired manifests that a reader holds, and of the files that it needs."""
    names: set[str] = set()
    for name in os.listdir(folder):
        if not (name.startswith("retired-") and OWN_NAME.fullmatch(name)):
            continue
        with contextlib.suppress(CacheError, KeyError):
            manifest = read_manifest(folder, name)
            if _is_held(folder / manifest.tables["samples"].name):
                needed = set(manifest.files()) - set(manifest.parts)
                names.update([name], (file.name for file in needed))
    return names


def _is_held(path: Path) -> bool:
    if not _is_locked(path):
        return False
    gc.collect()  # the reader may be this process's own, and forgotten
    return _is_locked(path)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+b") as stream:  # NFS gives an exclusive lock only to a writer
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
