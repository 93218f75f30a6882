"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any size in steps of patch x merge, as a flat list of patches."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpucache._numbers import Ints
from gpucache._versions import transformers_version
from gpucache.errors import RowError
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import size_entry
from gpucache.recipes.tokens import Segment, Sequences, first_views, unsupervised
from gpucache.recipes.visions.family import Family, colour_settings
from gpucache.recipes.visions.protocol import consecutive_cells

MAX_ASPECT_RATIO = 200
_QWEN3_PATCH = 16
# From this version of transformers on the models need `mm_token_type_ids`. Older ones refuse it.
_TOKEN_TYPES_SINCE = (5, 3)


@dataclass(frozen=True, kw_only=True)
class QwenVl(Family):
    name = "qwen-vl"
    processors: ClassVar[tuple[str, ...]] = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    image_processors: ClassVar[tuple[str, ...]] = ("Qwen2VLImageProcessor",)
    around_image: ClassVar[tuple[str, str]] = "<|vision_start|>", "<|vision_end|>"
    limits = ("max_pixels",)
    tokens_before_slot = 1

    vision_start_id: int
    vision_end_id: int
    patch: int = 14
    merge: int = 2
    frames: int = 2
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    @classmethod
    def from_processor(cls, processor: Any) -> "QwenVl | None":
        images, token_id = processor.image_processor, processor.tokenizer.convert_tokens_to_ids
        colours = colour_settings(images, cls.image_processors)
        if colours is None:
            return None
        start, end = cls.around_image
        return cls(
            **colours,
            image_id=token_id(processor.image_token),
            vision_start_id=token_id(start),
            vision_end_id=token_id(end),
            patch=images.patch_size,
            merge=images.merge_size,
            frames=images.temporal_patch_size,
            min_pixels=size_entry(images.size, "shortest_edge") or images.min_pixels,
            max_pixels=size_entry(images.size, "longest_edge") or images.max_pixels,
        )

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        return processor.image_token, "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.patch, self.patch), merge=self.merge, frames=self.frames)

    @property
    def may_serve_recurrent_models(self) -> bool:
        return self.patch == _QWEN3_PATCH  # Qwen3.5 has the processor of Qwen3-VL

    @property
    def smallest_picture(self) -> tuple[int, int]:
        return self.token_edge, self.token_edge

    def geometry(self, height: int, width: int) -> Geometry:
        return self.geometry_within_budget(height, width, counted_times=1)

    def geometry_within_budget(self, height: int, width: int, *, counted_times: int) -> Geometry:
        """Each pixel counts so many times against `min_pixels` and `max_pixels`."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            detail = f"{width} x {height} is beyond the model's {MAX_ASPECT_RATIO} to 1; crop or pad it"
            raise RowError("extreme aspect ratio", detail)
        edge = self.token_edge
        down, across = round(height / edge), round(width / edge)
        counted_pixels = counted_times * down * across * edge**2
        if counted_pixels > self.max_pixels:
            shrink = math.sqrt(counted_times * height * width / self.max_pixels)
            down = max(1, math.floor(height / shrink / edge))
            across = max(1, math.floor(width / shrink / edge))
        elif counted_pixels < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (counted_times * height * width))
            down, across = math.ceil(height * grow / edge), math.ceil(width * grow / edge)
        return Geometry(
            resizes=(Resize(down * edge, across * edge),), tokens=((self.image_id, down * across),)
        )

    def dummy(self, geometry: Geometry) -> Segment:
        ids = np.concatenate([[self.vision_start_id], geometry.ids, [self.vision_end_id]])
        return unsupervised(ids, [geometry], attended=False)

    def positions(self, segment: Segment) -> Ints:
        """Four lines: a count of the tokens, and then M-RoPE's time, height and width.

        For text all three go up by one a token. An image's tokens share its first one's time, and count down
        and across from there. The text after it goes on from the highest of those, so it is set back by the
        tokens that the image has beyond its longer edge.
        """
        positions = np.tile(np.arange(len(segment.ids)), (4, 1))
        rope = positions[1:]
        image_places = np.flatnonzero(segment.ids == self.image_id)
        tokens_seen = 0
        for geometry in segment.geometries:
            (view,) = geometry.views
            down, across = view.height // self.token_edge, view.width // self.token_edge
            start = image_places[tokens_seen]
            end = start + down * across
            rope[:, start:end] = rope[0, start] + np.indices((1, down, across)).reshape(3, -1)
            rope[:, end:] -= down * across - max(down, across)
            tokens_seen += down * across
        return positions

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        if transformers_version() >= _TOKEN_TYPES_SINCE:
            batch["mm_token_type_ids"] = (batch["input_ids"] == self.image_id).astype(np.int64)
        if views := first_views(sequences):
            grids = [(1, view.height // self.patch, view.width // self.patch) for view in views]
            batch["image_grid_thw"] = np.array(grids)
        return batch

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        return consecutive_cells(cells_per_sequence, (3 * self.frames * self.patch**2,))

    @property
    def token_edge(self) -> int:
        """The pixels along the edge of the square that one token stands for."""
        return self.patch * self.merge
