"""Build a cache once, then feed vision-language fine-tuning from it.

The names exported here, `gpucache.integrations` and `gpucache.recipes` are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gpucache.errors import (
    CacheError,
    DataError,
    DecodeError,
    GpuCacheError,
    ModelError,
    OptionError,
    StaleCacheError,
)

if TYPE_CHECKING:
    from gpucache.builder.build import build_cache
    from gpucache.loading.batch import Batch
    from gpucache.loading.collator import Collator
    from gpucache.loading.dataset import CachedDataset
    from gpucache.loading.decoder import Decoder
    from gpucache.loading.loader import GpuCachedLoader
    from gpucache.loading.mixture import Mixture

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "CacheError",
    "CachedDataset",
    "Collator",
    "DataError",
    "DecodeError",
    "Decoder",
    "GpuCacheError",
    "GpuCachedLoader",
    "Mixture",
    "ModelError",
    "OptionError",
    "StaleCacheError",
    "build_cache",
]

# Imported on first use, so that `import gpucache` does not load torch.
_MODULES = {
    "Batch": "loading.batch",
    "CachedDataset": "loading.dataset",
    "Collator": "loading.collator",
    "Decoder": "loading.decoder",
    "GpuCachedLoader": "loading.loader",
    "Mixture": "loading.mixture",
    "build_cache": "builder.build",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'gpucache' has no attribute {name!r}")
    return getattr(import_module(f"gpucache.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
