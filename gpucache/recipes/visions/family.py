"""What the vision families have in common, and how it is read from an image processor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.recipes.chat import Chat
from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD, Filter, Pixels

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True, kw_only=True)
class VisionChat(Chat):
    image_id: int
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    filter: Filter = "bicubic"

    def cut_into(self, cell: tuple[int, int], **layout: Any) -> Pixels:
        return Pixels(cell=cell, mean=tuple(self.mean), std=tuple(self.std), filter=self.filter, **layout)


def colour_settings(images: Any, family: str | tuple[str, ...]) -> dict[str, Any] | None:
    """`mean`, `std` and `filter`, or None unless this is a resizing processor of the family."""
    related = any(cls.__name__.startswith(family) for cls in type(images).__mro__)
    resample = getattr(images.resample, "value", images.resample) if related else None
    name = _FILTERS.get(resample, resample) if isinstance(resample, int) else resample
    if name not in _FILTERS.values() or not images.do_resize:
        return None
    mean, std = (images.image_mean, images.image_std) if images.do_normalize else (0.0, 1.0)
    scale = 255 * (images.rescale_factor if images.do_rescale else 1)
    return {
        "mean": tuple((np.broadcast_to(mean, 3) / scale).tolist()),
        "std": tuple((np.broadcast_to(std, 3) / scale).tolist()),
        "filter": name,
    }


def edge(size: Any, name: str) -> Any:
    """An entry of a processor's `size`, which is a dict in some versions and an object in others."""
    return size.get(name) if isinstance(size, Mapping) else getattr(size, name, None)
