"""Finds the file that a row's image path means."""

import os
import stat
import sys
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from gpucache._memo import Memo
from gpucache.builder.job import Job
from gpucache.builder.read.cache_rows import CachedImage
from gpucache.errors import RowError
from gpucache.sources.example import ImageRef
from gpucache.sources.storage import Stat, Storage, is_url, local_stat

MISSING = "missing image"
UNREADABLE = "unreadable image"
_FOLDERS_REMEMBERED = 4096


class ImageFile(NamedTuple):
    key: bytes  # the same for every mention of one image
    locations: tuple[str, ...]  # where it is; if missing, everywhere it is not; if embedded, empty
    size: int
    version: str = ""
    content: bytes | None = None
    error: RowError | None = None
    cached_hash: int | None = None  # if it is another cache's, which has no location and no content here
    missed: tuple[str, ...] = ()  # the places that were tried before it was found
    is_linked: bool = False  # its location is not the file's own path
    used_working_folder: bool = False

    @property
    def location(self) -> str:
        return self.locations[0] if self.locations else ""


class MediaFinder:
    """Looks under `media_dir`, then beside the manifest, then in the working folder."""

    def __init__(self, job: Job) -> None:
        self._storage = Storage(job.storage_options)
        self._media_dir = job.media_dir
        self._allow_urls = job.allow_urls
        self._real_folders = Memo[str, str](_FOLDERS_REMEMBERED)
        self.working_folder = os.getcwd()

    def find(self, reference: ImageRef, base: str) -> ImageFile:
        if isinstance(reference, bytes):
            return ImageFile(xxhash.xxh3_128_digest(reference), (), len(reference), content=reference)
        if isinstance(reference, CachedImage):
            return ImageFile(_key(f"\0{base} {reference}"), (), reference.size, cached_hash=reference.hash)
        reference = reference.removeprefix("file://")
        if is_url(reference) and not self._allow_urls:
            error = RowError(MISSING, f"{reference[:200]} is a URL; pass --allow-urls to fetch it")
            return ImageFile(_key(reference), (), 0, error=error)
        tried: list[str] = []
        used_working_folder = False
        for location, is_in_working_folder in self._candidates(reference, base):
            used_working_folder = used_working_folder or is_in_working_folder
            if location in tried:
                continue
            tried.append(location)
            try:
                real, status = self._resolve(location)
            except (FileNotFoundError, NotADirectoryError, ValueError):
                continue
            except OSError as failure:
                return ImageFile(_key(location), (location,), 0, error=unreadable(location, failure))
            if status.kind == "file":
                return ImageFile(
                    _key(real),
                    (location,),
                    status.size,
                    status.version,
                    missed=tuple(tried[:-1]),
                    is_linked=real != location,
                    used_working_folder=used_working_folder,
                )
            error = RowError("not an image", f"{location} is a folder or a device; name an image file")
            return ImageFile(_key(real), (location,), status.size, status.version, error=error)
        error = RowError(
            MISSING,
            f"tried {', '.join(location[:300] for location in tried)}; fix the path or give --media-dir",
        )
        return ImageFile(
            _key(tried[0]), tuple(tried), 0, error=error, used_working_folder=used_working_folder
        )

    def _candidates(self, reference: str, base: str) -> Iterator[tuple[str, bool]]:
        """Each place, and whether it follows from the working folder."""
        folders = [*filter(None, (self._media_dir, base)), self.working_folder]
        for spelling in _spellings(reference):
            for folder in folders:
                location = spelling if is_url(spelling) else os.path.join(folder, spelling)
                is_in_working_folder = folder == self.working_folder and location != spelling
                yield (location if is_url(location) else _for_file_system(location)), is_in_working_folder

    def _resolve(self, location: str) -> tuple[str, Stat]:
        if is_url(location):
            return location, self._storage.stat(location)
        try:
            status = os.lstat(location)
        except NotADirectoryError:  # it may lead into a zip file
            return os.path.normpath(location), self._storage.stat(location)
        if stat.S_ISLNK(status.st_mode):
            return os.path.realpath(location), self._storage.stat(location)
        folder, _, name = location.rpartition("/")
        return f"{self._real_folder(folder or '/')}/{name}", local_stat(status)

    def _real_folder(self, folder: str) -> str:
        return self._real_folders.get(folder) or self._real_folders.keep(folder, os.path.realpath(folder))


def unreadable(location: str, failure: OSError) -> RowError:
    return RowError(
        UNREADABLE, f"{location}: {failure.strerror}; make it readable and run the same command again"
    )


def _spellings(reference: str) -> Iterator[str]:
    yield reference
    tidied = reference.strip().replace("\\", "/")
    yield tidied
    yield unicodedata.normalize("NFC", tidied)
    yield unicodedata.normalize("NFD", tidied)  # as macOS writes names


def _for_file_system(path: str) -> str:
    """Names on disk are UTF-8, even under a locale that cannot spell them."""
    if path.isascii() or sys.getfilesystemencoding() == "utf-8":
        return path
    return os.fsdecode(path.encode("utf-8", "surrogateescape"))


def _key(location: str) -> bytes:
    return xxhash.xxh3_128_digest(location.encode("utf-8", "surrogatepass"), seed=1)
