"""Sets of byte-distinct files, made once from a few photographs and kept in the scratch folder."""

import argparse
import io
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpucache import build_cache
from gpucache.bench import photos

FILES = 5120
Picture = tuple[bytes, str]


@dataclass(frozen=True)
class PhotoSet:
    folder: Path
    count: int

    @property
    def manifest(self) -> Path:
        return self.folder / "train.jsonl"

    def rows(self) -> list[dict[str, str]]:
        lines = self.manifest.read_text(encoding="utf-8").splitlines()
        return [json.loads(line) for line in lines[: self.count]]

    def paths(self) -> list[str]:
        return [str(self.folder / row["img"]) for row in self.rows()]

    def first(self, count: int) -> "PhotoSet":
        return replace(self, count=min(count, self.count))

    def cache(self, name: str = "raw", **options: Any) -> Path:
        """Built on first use, with these options."""
        out = self.folder / f"cache-{name}"
        if not (out / "manifest.json").exists():
            build_cache(self.manifest, out=out, **{"model": "bytes", "quiet": True, **options})
        return out


def pictures(options: argparse.Namespace) -> list[Picture]:
    return photos.photographs(options.photos) if options.photos else list(photos.generated(128))


def photo_set(
    options: argparse.Namespace, count: int = FILES, change: Callable[[bytes], bytes] = bytes
) -> PhotoSet:
    made = PhotoSet(options.scratch / f"{change.__name__}-{count}", count)
    if not (done := made.folder / ".done").exists():
        photos.write_dataset(made.folder, [(change(jpeg), name) for jpeg, name in pictures(options)], count)
        done.touch()
    return made


def twelve_megapixels(jpeg: bytes) -> bytes:
    """Enlarged, with a sensor's noise so that it does not compress far better than a phone's picture."""
    pixels = np.asarray(_resized(jpeg, (4000, 3000)), np.int16)
    noise = np.random.default_rng(0).integers(-3, 4, (3000, 4000, 1), np.int16)
    return _encoded(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)))


def thumbnail(jpeg: bytes) -> bytes:
    return _encoded(_resized(jpeg, (32, 32)))


def _resized(jpeg: bytes, size: tuple[int, int]) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB").resize(size, Image.Resampling.BICUBIC)


def _encoded(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=90)
    return content.getvalue()
