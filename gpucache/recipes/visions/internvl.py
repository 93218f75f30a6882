"""InternVL: the picture is stretched to the nearest grid of tiles, which a thumbnail follows."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import size_entry
from gpucache.recipes.visions.family import Family, colour_settings


@dataclass(frozen=True, kw_only=True)
class InternVl(Family):
    name = "internvl"
    processors = ("InternVLProcessor",)

    begin_id: int
    end_id: int
    tile: int
    min_tiles: int
    max_tiles: int
    tile_tokens: int

    @classmethod
    def from_processor(cls, processor: Any) -> "InternVl | None":
        images, token_id = processor.image_processor, processor.tokenizer.convert_tokens_to_ids
        colours = colour_settings(images, "GotOcr2ImageProcessor")
        tile = size_entry(images.size, "height")
        if colours is None or not tile or tile != size_entry(images.size, "width"):
            return None
        # The processor's own argument overrules the image processor's setting.
        is_tiled = getattr(processor, "images_kwargs", {}).get("crop_to_patches", True)
        return cls(
            **colours,
            image_id=token_id(processor.image_token),
            begin_id=token_id(processor.start_image_token),
            end_id=token_id(processor.end_image_token),
            tile=tile,
            min_tiles=images.min_patches if is_tiled else 1,
            max_tiles=images.max_patches if is_tiled else 1,
            tile_tokens=processor.image_seq_length,
        )

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        return (
            processor.image_token,
            processor.video_token,
            processor.start_image_token,
            processor.end_image_token,
        )

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.tile, self.tile))

    def geometry(self, height: int, width: int) -> Geometry:
        across, down = self._nearest_grid(height, width)
        views = [Resize(down * self.tile, across * self.tile)]
        if across * down > 1:
            views.append(Resize(self.tile, self.tile))
        tokens = (
            (self.begin_id, 1),
            (self.image_id, self.tile_tokens * self.pixels.cells(*views)),
            (self.end_id, 1),
        )
        return Geometry(resizes=tuple(views), tokens=tokens, outputs=len(views))

    def chains(self, geometry: Geometry) -> Sequence[Geometry]:
        """The thumbnail is made from the original, not from the tiles."""
        return [Geometry(resizes=(view,), tokens=()) for view in geometry.views]

    def _nearest_grid(self, height: int, width: int) -> tuple[int, int]:
        """Of grids with the same shape, the largest that the picture fills by more than half."""
        nearest, least_distance = (1, 1), math.inf
        for across, down in self._grids:
            distance = abs(width / height - across / down)
            is_filled = 2 * height * width > across * down * self.tile**2
            if distance < least_distance or (distance == least_distance and is_filled):
                nearest, least_distance = (across, down), distance
        return nearest

    @functools.cached_property
    def _grids(self) -> list[tuple[int, int]]:
        """The fewest tiles first."""
        counts = range(1, self.max_tiles + 1)
        grids = itertools.product(counts, counts)
        return sorted(
            (grid for grid in grids if self.min_tiles <= math.prod(grid) <= self.max_tiles), key=math.prod
        )
