"""Local files, members of zip files and fsspec URLs behind one interface, with time-outs and retries."""

import errno
import glob
import os
import re
import stat
import string
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import quote

from gpucache.errors import OptionError
from gpucache.sources.remote_options import options_for
from gpucache.sources.zips import find_member

T = TypeVar("T")

TIMEOUT_SECONDS = 60
RETRY_PAUSES = (0.2, 1.0, 3.0)
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_VERSION_KEYS = ("ETag", "etag", "LastModified", "Last-Modified", "updated", "mtime")


def _forget_event_loop() -> None:
    """Older versions of fsspec would wait for good on a thread that the fork left behind."""
    if reset := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset()


os.register_at_fork(after_in_child=_forget_event_loop)


class Stat(NamedTuple):
    size: int
    version: str  # the modification time, or what the store has in its place
    kind: str  # "file", "directory" or "other"


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


class Storage:
    """Every failure to reach a file is an OSError, and absence is a FileNotFoundError."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def stat(self, location: str) -> Stat:
        if not is_url(location):
            try:
                return local_stat(os.stat(location))
            except NotADirectoryError:
                member = find_member(location).info
                return Stat(member.file_size, f"crc {member.CRC}", "file")
        info = self._remote(location, lambda system: system.info(_as_sent(location)))
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return Stat(info.get("size") or 0, version, info.get("type", "file"))

    def open(self, location: str, *, seekable: bool = False) -> BinaryIO:
        if not is_url(location):
            return open(location, "rb")
        url = _as_sent(location)
        # Plain HTTP servers may not serve ranges, so they are read as one stream.
        block_size = 0 if location.startswith("http") and not seekable else 8 << 20
        return self._remote(location, lambda system: system.open(url, "rb", block_size=block_size))  # type: ignore[no-any-return]

    def read(self, location: str, most: int) -> bytes:
        """The file's content, or more than `most` bytes of it if it is longer."""
        if not is_url(location):
            try:
                with open(location, "rb", buffering=0) as stream:
                    return stream.read()
            except NotADirectoryError:
                return find_member(location).read(most)

        def fetch(system: Any) -> bytes:
            if not location.startswith("http"):
                return bytes(system.cat_file(location))
            content = bytearray()  # a web server may not have told its size
            with system.open(_as_sent(location), "rb", block_size=0, size=most) as stream:
                while len(content) <= most and (block := stream.read(1 << 20)):
                    content += block
            return bytes(content)

        return self._remote(location, fetch)

    def glob(self, pattern: str) -> list[str]:
        if not is_url(pattern):
            return sorted(glob.glob(pattern, recursive=True))
        return self._remote(
            pattern, lambda system: sorted(map(system.unstrip_protocol, system.glob(pattern)))
        )

    def _remote(self, location: str, call: Callable[[Any], T]) -> T:
        system = self._file_system(location.partition("://")[0])
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                return call(system)
            except Exception as error:  # each file system raises its own client's errors
                if _is_absence(error):
                    raise FileNotFoundError(errno.ENOENT, "not found", location) from None
                if not pauses or isinstance(error, PermissionError):
                    cause = error.__cause__ or error
                    raise OSError(errno.EIO, f"{type(cause).__name__}: {cause}", location) from error
                time.sleep(pauses.pop(0))

    def _file_system(self, protocol: str) -> Any:
        import fsspec

        try:
            return fsspec.filesystem(protocol, **options_for(protocol, self._options, TIMEOUT_SECONDS))
        except (ImportError, ValueError) as error:
            raise OptionError(
                f"{protocol}:// cannot be read: {error}. The extra `remote` installs S3 and HTTP support."
            ) from None


def local_stat(status: os.stat_result) -> Stat:
    if stat.S_ISREG(status.st_mode):
        kind = "file"
    elif stat.S_ISDIR(status.st_mode):
        kind = "directory"
    else:
        kind = "other"
    return Stat(status.st_size, str(status.st_mtime_ns), kind)


def _is_absence(error: Exception) -> bool:
    # fsspec's HTTP client reports a refused connection or a 503 as absence too, with the truth as its cause.
    cause = error.__cause__
    if cause is not None and type(cause).__module__.startswith(("aiohttp", "asyncio", "builtins")):
        return getattr(cause, "status", None) in (404, 410) or isinstance(cause, FileNotFoundError)
    return isinstance(error, FileNotFoundError)


def _as_sent(location: str) -> str:
    """Quotes only what a web address cannot hold, such as a space."""
    return quote(location, safe=string.punctuation) if location.startswith("http") else location
