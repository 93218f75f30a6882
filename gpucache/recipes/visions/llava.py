"""LLaVA-1.5: the short edge is resized, the centre is cropped, and every image has the same tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.recipes.encoders.template import TrainOn
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.recipe import Segment
from gpucache.recipes.visions.family import VisionChat, colour_settings, edge


@dataclass(frozen=True, kw_only=True)
class Llava(VisionChat):
    name = "chat/llava"
    processors = ("LlavaProcessor",)

    short_edge: int
    crop_height: int
    crop_width: int
    image_tokens: int

    @classmethod
    def from_processor(cls, processor: Any, train_on: TrainOn) -> "Llava | None":
        if (settings := cls.image_settings(processor)) is None:
            return None
        reserved = (processor.image_token,)
        return cls(
            **cls.common_fields(processor, train_on, image_id=settings["image_id"], reserved=reserved),
            **settings,
        )

    @staticmethod
    def image_settings(processor: Any) -> dict[str, Any] | None:
        images, patch = processor.image_processor, processor.patch_size
        colours = colour_settings(images, ("CLIPImageProcessor", "LlavaImageProcessor"))
        if colours is None or not patch or not images.do_center_crop or getattr(images, "do_pad", False):
            return None
        short_edge = edge(images.size, "shortest_edge")
        height, width = edge(images.crop_size, "height"), edge(images.crop_size, "width")
        if not short_edge or short_edge < max(height, width) or edge(images.size, "longest_edge"):
            return None
        dropped = processor.vision_feature_select_strategy == "default"  # the class token
        return {
            **colours,
            "image_id": processor.tokenizer.convert_tokens_to_ids(processor.image_token),
            "short_edge": short_edge,
            "crop_height": height,
            "crop_width": width,
            "image_tokens": (height // patch) * (width // patch)
            + processor.num_additional_image_tokens
            - dropped,
        }

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.crop_height, self.crop_width))

    def image_geometry(self, height: int, width: int) -> Geometry:
        tall, wide = (int(self.short_edge * side / min(height, width)) for side in (height, width))
        top, left = (tall - self.crop_height) // 2, (wide - self.crop_width) // 2
        # Only the part that survives the crop is resized.
        box = top / tall, left / wide, (top + self.crop_height) / tall, (left + self.crop_width) / wide
        return Geometry(
            (Resize(self.crop_height, self.crop_width, box),), ((self.image_id, self.image_tokens),)
        )

    def packed_batch(self, rows: Sequence[Sequence[Segment]], length: int) -> dict[str, Any]:
        """A step's packs end to end, as a batch of one.

        Under FlashAttention, several need their boundaries as arguments, which LLaVA also hands to CLIP.
        """
        packs = [super(Llava, self).packed_batch([row], length) for row in rows]
        arrays = ("input_ids", "labels", "position_ids")
        return {**packs[0], **{key: np.concatenate([pack[key] for pack in packs], axis=1) for key in arrays}}
