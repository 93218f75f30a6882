"""The parts that need a newer transformers than the core does."""

import functools
import sys
from importlib import metadata

from gpucache.errors import GpuCacheError

OLDEST_TRANSFORMERS = {
    "The recipe chat": (4, 38),
    "CachedTrainer": (4, 46),
    "pack=True": (5, 0),  # older versions let packed samples attend to each other
}


@functools.cache  # it is asked for each batch, and searches the installed packages
def transformers_release() -> str | None:
    """Without importing it, which takes seconds. None if it is not installed."""
    if module := sys.modules.get("transformers"):
        return str(module.__version__)
    try:
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return None


def transformers_version() -> tuple[int, int]:
    """Without transformers the model is the user's own, and counts as being of the newest."""
    release = transformers_release()
    if release is None:
        return sys.maxsize, 0
    major, minor, *_ = release.split(".")
    return int(major), int(minor)


def require_transformers(part: str, error: type[GpuCacheError]) -> None:
    oldest = OLDEST_TRANSFORMERS[part]
    if transformers_version() < oldest:
        wanted = ".".join(map(str, oldest))
        raise error(
            f"{part} needs transformers {wanted} or later, and this is {transformers_release()}. "
            f"Run `pip install 'transformers>={wanted}'`."
        )
