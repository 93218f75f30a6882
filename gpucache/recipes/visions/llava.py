"""LLaVA-1.5: the short edge is resized, the centre is cropped, and every image has the same tokens."""

import functools
from dataclasses import dataclass
from typing import Any

from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import size_entry
from gpucache.recipes.visions.family import Family, colour_settings


@dataclass(frozen=True, kw_only=True)
class Llava(Family):
    name = "llava"
    processors = ("LlavaProcessor",)
    # Under FlashAttention several packs need their boundaries as arguments, which LLaVA also hands to CLIP.
    packs_into_one_sequence = True

    short_edge: int
    crop_height: int
    crop_width: int
    image_tokens: int

    @classmethod
    def from_processor(cls, processor: Any) -> "Llava | None":
        images, patch = processor.image_processor, processor.patch_size
        colours = colour_settings(images, ("CLIPImageProcessor", "LlavaImageProcessor"))
        if colours is None or not patch or not images.do_center_crop or getattr(images, "do_pad", False):
            return None
        short_edge = size_entry(images.size, "shortest_edge")
        height, width = size_entry(images.crop_size, "height"), size_entry(images.crop_size, "width")
        if not short_edge or short_edge < max(height, width) or size_entry(images.size, "longest_edge"):
            return None
        image_tokens = (height // patch) * (width // patch) + processor.num_additional_image_tokens
        if processor.vision_feature_select_strategy == "default":
            image_tokens -= 1  # the class token
        return cls(
            **colours,
            image_id=processor.tokenizer.convert_tokens_to_ids(processor.image_token),
            short_edge=short_edge,
            crop_height=height,
            crop_width=width,
            image_tokens=image_tokens,
        )

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.crop_height, self.crop_width))

    def geometry(self, height: int, width: int) -> Geometry:
        scaled_height = int(self.short_edge * height / min(height, width))
        scaled_width = int(self.short_edge * width / min(height, width))
        top = (scaled_height - self.crop_height) // 2
        left = (scaled_width - self.crop_width) // 2
        bottom, right = top + self.crop_height, left + self.crop_width
        # Only the part that survives the crop is resized.
        box = top / scaled_height, left / scaled_width, bottom / scaled_height, right / scaled_width
        resize = Resize(self.crop_height, self.crop_width, box)
        return Geometry(resizes=(resize,), tokens=((self.image_id, self.image_tokens),))
