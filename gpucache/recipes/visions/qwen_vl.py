"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any size in steps of patch x merge, as a flat list of patches."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import RowError
from gpucache.recipes.encoders.template import TrainOn
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.recipe import IGNORE, Segment
from gpucache.recipes.visions.family import VisionChat, colour_settings, edge

MAX_ASPECT_RATIO = 200
_RESERVED = ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")


@dataclass(frozen=True, kw_only=True)
class QwenVl(VisionChat):
    name = "chat/qwen-vl"
    processors = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
    limits: ClassVar[tuple[str, ...]] = ("max_length", "max_pixels")
    tokens_before_slot = 1

    vision_start_id: int
    vision_end_id: int
    patch: int = 14
    merge: int = 2
    frames: int = 2
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    @classmethod
    def from_processor(cls, processor: Any, train_on: TrainOn) -> "QwenVl | None":
        if (settings := cls.image_settings(processor)) is None:
            return None
        reserved = (processor.image_token, *_RESERVED)
        return cls(
            **cls.common_fields(processor, train_on, image_id=settings["image_id"], reserved=reserved),
            **settings,
        )

    @staticmethod
    def image_settings(processor: Any) -> dict[str, Any] | None:
        images, token_id = processor.image_processor, processor.tokenizer.convert_tokens_to_ids
        colours = colour_settings(images, "Qwen2VLImageProcessor")
        return colours and {
            **colours,
            "image_id": token_id(processor.image_token),
            "vision_start_id": token_id("<|vision_start|>"),
            "vision_end_id": token_id("<|vision_end|>"),
            "patch": images.patch_size,
            "merge": images.merge_size,
            "frames": images.temporal_patch_size,
            "min_pixels": edge(images.size, "shortest_edge") or images.min_pixels,
            "max_pixels": edge(images.size, "longest_edge") or images.max_pixels,
        }

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.patch, self.patch), merge=self.merge, frames=self.frames)

    @property
    def smallest_picture(self) -> tuple[int, int]:
        return (self.patch * self.merge,) * 2

    def image_geometry(self, height: int, width: int) -> Geometry:
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            detail = f"{width} x {height} is beyond Qwen-VL's {MAX_ASPECT_RATIO} to 1; crop or pad it"
            raise RowError("extreme aspect ratio", detail)
        step = self.patch * self.merge
        rows, columns = round(height / step), round(width / step)
        if rows * columns * step**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / shrink / step)) for side in (height, width))
        elif rows * columns * step**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * grow / step) for side in (height, width))
        return Geometry((Resize(rows * step, columns * step),), ((self.image_id, rows * columns),))

    def canvas(self, cells_per_row: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        shape, starts = super().canvas(cells_per_row)
        return (shape[0], 3 * self.frames * self.patch**2), starts

    def dummy(self) -> Segment:
        image = super().dummy()
        ids = np.concatenate([[self.vision_start_id], image.ids, [self.vision_end_id]])
        return image._replace(ids=ids, labels=np.full(len(ids), IGNORE))

    def batch(self, rows: Sequence[Sequence[Segment]], length: int, target_length: int) -> dict[str, Any]:
        return self._with_image_keys(super().batch(rows, length, target_length), rows)

    def packed_batch(self, rows: Sequence[Sequence[Segment]], length: int) -> dict[str, Any]:
        return self._with_image_keys(super().packed_batch(rows, length), rows)

    def _with_image_keys(self, batch: dict[str, Any], rows: Sequence[Sequence[Segment]]) -> dict[str, Any]:
        if _takes_token_types():
            batch["mm_token_type_ids"] = (batch["input_ids"] == self.image_id).astype(np.int64)
        if views := [geometry.views[0] for row in rows for each in row for geometry in each.geometries]:
            batch["image_grid_thw"] = np.array(
                [(1, v.height // self.patch, v.width // self.patch) for v in views]
            )
        return batch

    def positions(self, segment: Segment) -> Ints:
        """Row 0 counts tokens; rows 1 to 3 are M-RoPE's time, height and width."""
        positions = np.tile(np.arange(len(segment.ids)), (4, 1))
        image_tokens, taken = np.flatnonzero(segment.ids == self.image_id), 0
        for geometry in segment.geometries:
            rows, columns = (side // (self.patch * self.merge) for side in geometry.views[0][:2])
            start = image_tokens[taken]
            taken, end = taken + rows * columns, start + rows * columns
            positions[1:, start:end] = positions[1, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[1:, end:] -= rows * columns - max(rows, columns)
        return positions


@functools.cache
def _takes_token_types() -> bool:
    """New versions need `mm_token_type_ids` and old ones refuse it. Importing the model takes seconds."""
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        return True
    source = Path(spec.origin).parent / "models" / "qwen2_vl" / "modeling_qwen2_vl.py"
    return not source.exists() or b"mm_token_type_ids" in source.read_bytes()
