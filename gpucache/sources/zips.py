"""Files inside a local zip file, named as if it were a folder: `images.zip/cat.jpg`."""

import errno
import functools
import os
import zipfile
import zlib
from typing import NamedTuple


class Member(NamedTuple):
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo

    def read(self, most: int) -> bytes:
        """Its content, or more than `most` bytes of it if it is longer."""
        try:
            with self.archive.open(self.info) as stream:
                return stream.read(most + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise OSError(errno.EIO, f"the zip file cannot be read ({error})", self.info.filename) from None


def find_member(location: str) -> Member:
    """For a path that leads through a file. Raises OSError unless that is a zip file that has the rest."""
    path, rest = location, ""
    while not os.path.isfile(path) and os.path.dirname(path) != path:
        path, name = os.path.split(path)
        rest = f"{name}/{rest}"
    status = os.stat(path)
    try:
        archive, top_folder = _opened(path, (os.getpid(), status.st_size, status.st_mtime_ns))
    except (zipfile.BadZipFile, IsADirectoryError):
        if path.lower().endswith(".zip"):
            raise OSError(errno.EIO, f"{path} is a broken zip file", location) from None
        raise NotADirectoryError(errno.ENOTDIR, "not a folder", location) from None
    name = os.path.normpath(rest)
    # A zip file of a folder has that folder's name in front of everything, and rows seldom do.
    for spelling in (name, f"{top_folder}/{name}"):
        if spelling in archive.NameToInfo:
            return Member(archive, archive.getinfo(spelling))
    raise FileNotFoundError(errno.ENOENT, "not in the zip file", location)


@functools.lru_cache(maxsize=8)
def _opened(path: str, version: object) -> tuple[zipfile.ZipFile, str]:
    """`version` has the process in it, because a fork would share the position in the file."""
    archive = zipfile.ZipFile(path)
    tops = {name.partition("/")[0] for name in archive.namelist()} - {"__MACOSX"}
    return archive, tops.pop() if len(tops) == 1 else ""
