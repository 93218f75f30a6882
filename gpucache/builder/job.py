"""How a build treats images, and how it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.recipes.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class ImagePolicy:
    """Recorded in the manifest: changing any of it makes a cache stale."""

    store: str = "raw"
    exif: str = "apply"
    max_image_pixels: int = 200_000_000
    max_image_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        require_choice("store", self.store, ("raw", "fit"))
        require_choice("exif", self.exif, ("apply", "ignore"))
        require_integers(1, max_image_pixels=self.max_image_pixels, max_image_bytes=self.max_image_bytes)


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a worker needs, and the options that only the coordinator reads."""

    out: Path
    model: str
    recipe: Recipe
    images: ImagePolicy = field(default_factory=ImagePolicy)
    processor_options: Mapping[str, Any] = field(default_factory=dict)
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    media_dir: str | None = None
    allow_urls: bool = False
    workers: int | None = None
    ray_address: str | None = None
    max_rejected: float = 0.05
    overwrite: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        require_integers(1, workers=self.workers)
        if not 0 <= self.max_rejected <= 1:
            raise OptionError(f"max_rejected is a fraction from 0 to 1, not {self.max_rejected!r}")

    def policies(self) -> dict[str, Any]:
        fixed = {"transparency": "on white", "sixteen_bit": "scaled", "animation": "first frame"}
        return {**vars(self.images), **fixed, "processor_options": dict(self.processor_options)}
