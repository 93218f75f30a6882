"""Every error that gpucache raises on purpose."""

from collections.abc import Collection
from numbers import Integral


class GpuCacheError(Exception):
    """Base of all of gpucache's errors."""


class OptionError(GpuCacheError, ValueError):
    """An option is invalid, or does not apply to this cache."""


class DataError(GpuCacheError):
    """The input files cannot be turned into a cache."""


class ModelError(GpuCacheError):
    """The model's processor cannot be loaded or reproduced, or is not the cache's."""


class CacheError(GpuCacheError):
    """The cache is absent, damaged, too new, or cannot be written."""


class StaleCacheError(CacheError):
    """The cache was built from other data or settings, and only `overwrite` replaces it."""


class DecodeError(GpuCacheError):
    """A decoding backend cannot start, or cannot produce the right pixels."""


class RowError(DataError):
    """One row is unusable. The build lists it in `rejected.jsonl` and goes on."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind  # a few words, the same for all rows that the summary counts together
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def require_integers(minimum: int, **options: object) -> None:
    """Refuse options that are given, but are not whole numbers of at least `minimum`."""
    for name, value in options.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise OptionError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
