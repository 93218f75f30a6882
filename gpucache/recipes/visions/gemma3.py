"""Gemma 3: the picture is stretched to one size, and every image has the same tokens."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.recipes.chat.margins import Margins
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.processors import size_entry
from gpucache.recipes.tokens import Sequences
from gpucache.recipes.visions.family import Family, colour_settings


@dataclass(frozen=True, kw_only=True)
class Gemma3(Family):
    """The template's placeholder is the token that begins an image."""

    name = "gemma3"
    processors = ("Gemma3Processor",)
    margins = Margins(before="\n\n", after="\n\n")
    image_tokens_may_see_ahead = True

    soft_id: int
    end_id: int
    height: int
    width: int
    soft_tokens: int

    @classmethod
    def from_processor(cls, processor: Any) -> "Gemma3 | None":
        images, tokenizer = processor.image_processor, processor.tokenizer
        colours = colour_settings(images, "Gemma3ImageProcessor")
        height, width = size_entry(images.size, "height"), size_entry(images.size, "width")
        if colours is None or getattr(images, "do_pan_and_scan", False) or not (height and width):
            return None
        token_id = tokenizer.convert_tokens_to_ids
        return cls(
            **colours,
            image_id=token_id(tokenizer.boi_token),
            soft_id=token_id(tokenizer.image_token),
            end_id=token_id(tokenizer.eoi_token),
            height=height,
            width=width,
            soft_tokens=processor.image_seq_length,
        )

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        tokenizer = processor.tokenizer
        return tokenizer.boi_token, tokenizer.image_token, tokenizer.eoi_token

    @functools.cached_property
    def pixels(self) -> Pixels:
        return self.cut_into((self.height, self.width))

    def geometry(self, height: int, width: int) -> Geometry:
        tokens = (self.image_id, 1), (self.soft_id, self.soft_tokens), (self.end_id, 1)
        return Geometry(resizes=(Resize(self.height, self.width),), tokens=tokens)

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        batch["token_type_ids"] = (batch["input_ids"] == self.soft_id).astype(np.int64)
        return batch
