"""Checks every byte of a cache against its checksums."""

from collections.abc import Callable, Iterator
from pathlib import Path

from gpucache.errors import CacheError
from gpucache.store.files import File, checksum_of, open_checked
from gpucache.store.manifest import Manifest


def damaged_files(folder: Path, manifest: Manifest, advance: Callable[[int], object]) -> Iterator[str]:
    """A line for each file that is missing, of another size, or changed. `advance` counts bytes."""
    for file in manifest.files():
        try:
            with open_checked(folder, file) as stream:
                if checksum_of(stream, advance) != file.checksum:
                    yield f"{folder / file.name} fails its checksum"
        except (CacheError, OSError) as error:
            yield str(error).partition(". Copy")[0]


def is_whole(folder: Path, file: File) -> bool:
    try:
        with open_checked(folder, file) as stream:
            return checksum_of(stream) == file.checksum
    except (CacheError, OSError):
        return False
