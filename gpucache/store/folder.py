"""Owning a cache's folder while it is built: the mark, the lock, the atomic swap and the sweep."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from gpucache.errors import CacheError
from gpucache.store.files import OWN_NAME, new_path
from gpucache.store.manifest import MANIFEST, MARKER, Manifest, read_manifest
from gpucache.store.retired import names_in_use, retire

logger = logging.getLogger("gpucache")

_LOCK = ".gpucache.lock"
_HARMLESS = {MARKER, _LOCK, ".DS_Store", "lost+found"}


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Mark `folder` as a cache's and hold its lock, which the system releases if this process dies."""
    if folder.exists() and not folder.is_dir():
        raise CacheError(f"{folder} is a file. Give --out a new or an empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    _mark(folder)
    if not os.access(folder, os.W_OK):
        yield  # a read-only cache can still be found up to date
        return
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        logger.warning("Another process is building %s; waiting for it.", folder)
        lock.acquire(poll_interval=0.1)
    try:
        yield
    finally:
        lock.release()


def _mark(folder: Path) -> None:
    others = sorted(set(os.listdir(folder)) - _HARMLESS)
    # Looked for after the listing, because a concurrent builder writes it before anything else.
    if (folder / MARKER).exists():
        return
    if others:
        try:
            read_manifest(folder)  # a cache that was copied without its hidden files
        except CacheError:
            raise CacheError(
                f"{folder} holds other things, such as {others[0]!r}, and is never overwritten. "
                "Give --out a new or an empty folder."
            ) from None
    if os.access(folder, os.W_OK):
        (folder / MARKER).touch()


def write_atomically(path: Path, content: bytes) -> None:
    draft = new_path(path.parent, "draft", "tmp")
    with draft.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path)


def publish(folder: Path, manifest: Manifest) -> None:
    """Make `manifest` the cache, in one step that a crash cannot split."""
    retire(folder)
    _sync(folder)
    write_atomically(folder / MANIFEST, manifest.to_json())
    _sync(folder)
    sweep(folder, {file.name for file in manifest.files()})


def sweep(folder: Path, keep: set[str]) -> None:
    """Delete the files that builds wrote and that nothing refers to, an open reader included."""
    keep = keep | names_in_use(folder)
    for name in os.listdir(folder):
        if OWN_NAME.fullmatch(name) and name not in keep:
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot sync a folder
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
