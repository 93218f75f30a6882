"""GLM-4.1V, GLM-4.5V, GLM-4.6V and GLM-OCR: as Qwen-VL, but for the budget and for thin pictures."""

from dataclasses import dataclass
from typing import Any

from gpucache.recipes.geometry import Geometry
from gpucache.recipes.visions.qwen_vl import QwenVl


@dataclass(frozen=True, kw_only=True)
class Glm4v(QwenVl):
    name = "glm-4v"
    processors = ("Glm4vProcessor", "Glm46VProcessor")
    image_processors = ("Glm4vImageProcessor", "Glm46VImageProcessor")
    around_image = "<|begin_of_image|>", "<|end_of_image|>"

    @staticmethod
    def reserved_tokens(processor: Any) -> tuple[str, ...]:
        around_video = "<|begin_of_video|>", "<|end_of_video|>"
        return processor.image_token, processor.video_token, *Glm4v.around_image, *around_video

    def geometry(self, height: int, width: int) -> Geometry:
        if min(height, width) < self.token_edge:
            scale = self.token_edge / min(height, width)
            height, width = int(height * scale), int(width * scale)
        return self.geometry_within_budget(height, width, counted_times=self.frames)
