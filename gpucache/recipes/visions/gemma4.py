"""Gemma 4: the picture is scaled, up or down, to a budget of patches, and padded to just that many."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import media_tokens
from gpucache.recipes.tokens import Sequences, first_views
from gpucache.recipes.visions.family import Family, colour_settings
from gpucache.recipes.visions.protocol import consecutive_cells

_PADDING_POSITION = -1


@dataclass(frozen=True, kw_only=True)
class Gemma4(Family):
    name = "gemma4"
    processors = ("Gemma4Processor",)
    image_tokens_may_see_ahead = True

    begin_id: int
    end_id: int
    patch: int
    pooling: int  # a token stands for pooling x pooling patches
    max_soft_tokens: int

    @classmethod
    def from_processor(cls, processor: Any) -> "Gemma4 | None":
        images, token_id = processor.image_processor, processor.tokenizer.convert_tokens_to_ids
        colours = colour_settings(images, "Gemma4ImageProcessor")
        if colours is None:
            return None
        return cls(
            **colours,
            image_id=token_id(processor.image_token),
            begin_id=token_id(processor.boi_token),
            end_id=token_id(processor.eoi_token),
            patch=images.patch_size,
            pooling=images.pooling_kernel_size,
            max_soft_tokens=images.max_soft_tokens,
        )

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        return *media_tokens(processor), processor.eoi_token

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.patch, self.patch), channels_last=True, cells_per_image=self._patches)

    @property
    def smallest_picture(self) -> tuple[int, int]:
        """One line of tokens that just fails to become two."""
        return 4, self.max_soft_tokens + 4

    def geometry(self, height: int, width: int) -> Geometry:
        edge = self.patch * self.pooling
        scale = math.sqrt(self._patches * self.patch**2 / (height * width))
        down, across = math.floor(scale * height / edge), math.floor(scale * width / edge)
        if down == 0:
            down, across = 1, min(width // height, self.max_soft_tokens)
        elif across == 0:
            down, across = min(height // width, self.max_soft_tokens), 1
        tokens = (self.begin_id, 1), (self.image_id, down * across), (self.end_id, 1)
        return Geometry(resizes=(Resize(down * edge, across * edge),), tokens=tokens)

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        batch["mm_token_type_ids"] = (batch["input_ids"] == self.image_id).astype(np.int64)
        if views := first_views(sequences):
            positions = np.full((len(views), self._patches, 2), _PADDING_POSITION, np.int64)
            for of_image, view in zip(positions, views, strict=True):
                y, x = np.indices((view.height // self.patch, view.width // self.patch)).reshape(2, -1)
                of_image[: len(x), 0], of_image[: len(y), 1] = x, y
            batch["image_position_ids"] = positions
        return batch

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        (cells, values), starts = consecutive_cells(cells_per_sequence, (3 * self.patch**2,))
        return (cells // self._patches, self._patches, values), starts

    @property
    def _patches(self) -> int:
        return self.max_soft_tokens * self.pooling**2
