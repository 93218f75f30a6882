"""A build's job: how it treats images, and how it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.drift import special_tokens
from gpucache.recipes.fingerprint import fingerprint
from gpucache.store.settings import POLICY_DEFAULTS, Provenance, Settings, stored_policies


@dataclass(frozen=True, kw_only=True)
class ImagePolicy:
    """Recorded in the manifest: changing any of it makes a cache stale."""

    store: str = POLICY_DEFAULTS["store"]
    exif: str = POLICY_DEFAULTS["exif"]
    max_image_pixels: int = POLICY_DEFAULTS["max_image_pixels"]
    max_image_bytes: int = POLICY_DEFAULTS["max_image_bytes"]

    def __post_init__(self) -> None:
        require_choice("store", self.store, ("raw", "fit", "pixels"))
        require_choice("exif", self.exif, ("apply", "ignore"))
        require_integers(1, max_image_pixels=self.max_image_pixels, max_image_bytes=self.max_image_bytes)


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that a worker needs, and the options that only the coordinator reads."""

    out: Path
    model: str
    recipe: BuildRecipe
    # What the recipe was made with, beyond its own settings: a processor's overrides, or LLaMA-Factory's
    # options.
    recipe_options: Mapping[str, Any] = field(default_factory=dict)
    images: ImagePolicy = field(default_factory=ImagePolicy)
    storage_options: Mapping[str, Any] = field(default_factory=dict)
    media_dir: str | None = None
    allow_urls: bool = False
    workers: int | None = None
    ray_address: str | None = None
    max_rejected: float = 0.05
    context_length: int | None = None
    overwrite: bool = False
    compares_pictures: bool = True  # with the stock processor's, in the self-check
    quiet: bool = False

    def __post_init__(self) -> None:
        require_integers(1, workers=self.workers)
        if not 0 <= self.max_rejected <= 1:
            raise OptionError(f"max_rejected is a fraction from 0 to 1, not {self.max_rejected!r}")

    def policies(self) -> Settings:
        return stored_policies(
            {
                "store": self.images.store,
                "exif": self.images.exif,
                "max_image_pixels": self.images.max_image_pixels,
                "max_image_bytes": self.images.max_image_bytes,
                "processor_options": dict(self.recipe_options),
            }
        )

    def provenance(self) -> Provenance:
        encoder = self.recipe.encoder
        return Provenance(
            recipe=self.recipe.training.name,
            settings=self.recipe.training.settings(),
            tokenizer=fingerprint(encoder.processor),
            policies=self.policies(),
            encoder_version=encoder.version,
            special_tokens=special_tokens(encoder.processor, templated=encoder.uses_template),
        )
