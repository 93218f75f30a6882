"""What the families of chat models have in common, and how it is read from an image processor."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpucache.recipes.chat.margins import NO_MARGINS, Margins
from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD, Filter, Pixels
from gpucache.recipes.visions.protocol import Vision

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


@dataclass(frozen=True, kw_only=True)
class Family(Vision):
    """A vision that reproduces some of transformers' processors.

    Give `name`, `processors`, `from_processor`, `pixels` and `geometry`, and list it in `registry.FAMILIES`.
    """

    name: ClassVar[str]
    processors: ClassVar[tuple[str, ...]]  # their classes' names
    margins: ClassVar[Margins] = NO_MARGINS

    image_id: int  # of the placeholder that the template writes
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    filter: Filter = "bicubic"

    @classmethod
    def from_processor(cls, processor: Any) -> "Family | None":
        """None if the processor's settings are beyond the family's."""
        raise NotImplementedError

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        """The model's media tokens, which in a user's text stay text."""
        return (processor.image_token,)

    def cut_into(self, cell: tuple[int, int], **layout: Any) -> Pixels:
        return Pixels(cell=cell, mean=tuple(self.mean), std=tuple(self.std), filter=self.filter, **layout)


def filter_of(images: Any) -> Any:
    """Our name for an image processor's filter, if we have one."""
    resample: Any = getattr(images, "resample", None)
    resample = getattr(resample, "value", resample)  # Pillow's number, or torchvision's name
    return _FILTERS.get(resample, resample)


def colour_settings(images: Any, class_prefixes: str | tuple[str, ...]) -> dict[str, Any] | None:
    """`mean`, `std` and `filter`, or None unless this is a resizing image processor of these classes."""
    if not any(cls.__name__.startswith(class_prefixes) for cls in type(images).__mro__):
        return None
    filter = filter_of(images)
    if filter not in _FILTERS.values() or not images.do_resize:
        return None
    mean, std = 0.0, 1.0
    if images.do_normalize:
        mean, std = images.image_mean, images.image_std
    # Ours apply to levels divided by 255, whatever the processor rescales by.
    scale = 255 * (images.rescale_factor if images.do_rescale else 1)
    return {
        "mean": tuple((np.broadcast_to(mean, 3) / scale).tolist()),
        "std": tuple((np.broadcast_to(std, 3) / scale).tolist()),
        "filter": filter,
    }
