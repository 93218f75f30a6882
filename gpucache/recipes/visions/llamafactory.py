"""How LLaMA-Factory's batches differ from the stock processors'. Its tokens come from its own encoder."""

import itertools
import math
from dataclasses import dataclass

from gpucache._numbers import Ints
from gpucache.recipes.chat import Chat
from gpucache.recipes.geometry import Geometry, Resize
from gpucache.recipes.recipe import IGNORE, Segment, Tokens
from gpucache.recipes.tasks.pretraining import Text
from gpucache.recipes.visions.llava import Llava
from gpucache.recipes.visions.qwen_vl import MAX_ASPECT_RATIO, QwenVl
from gpucache.sources.example import Example

_QWEN_SHORTEST_EDGE = 28
_QWEN_CUT_ASPECT_RATIO = 180


@dataclass(frozen=True, kw_only=True)
class FactoryChat(Chat):
    name = "llamafactory/chat"


@dataclass(frozen=True, kw_only=True)
class FactoryQwenVl(QwenVl):
    name = "llamafactory/qwen-vl"
    limits = ("max_length",)

    pixel_range: tuple[int, int]

    def image_geometry(self, height: int, width: int) -> Geometry:
        sizes = _into_range(height, width, *self.pixel_range)
        height, width = (max(side, _QWEN_SHORTEST_EDGE) for side in sizes[-1])
        sizes.append((height, width))
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            longest = _QWEN_CUT_ASPECT_RATIO * min(height, width)
            sizes.append((min(height, longest), min(width, longest)))
        return _after(sizes, super().image_geometry(*sizes[-1]))


@dataclass(frozen=True, kw_only=True)
class FactoryLlava(Llava):
    name = "llamafactory/llava"

    pixel_range: tuple[int, int]

    def image_geometry(self, height: int, width: int) -> Geometry:
        sizes = _into_range(height, width, *self.pixel_range)
        return _after(sizes, super().image_geometry(*sizes[-1]))


@dataclass(frozen=True, kw_only=True)
class FactoryText(Text):
    name = "llamafactory/text"

    end: str
    first_id: int | None  # overwrites each block's first token
    unlabelled_id: int  # its collator hides the pad token from the loss, even where it is the end token

    def encode(self, example: Example) -> Tokens:
        # Its examples open with a system turn and a tools turn.
        ids = self.processor.encode(example.turns[2].text + self.end, add_special_tokens=False)
        return Tokens(ids, spans=[(0, len(ids))])

    def block(self, ids: Ints) -> Segment:
        if self.first_id is not None:
            ids[0] = self.first_id
        block = super().block(ids)
        block.labels[ids == self.unlabelled_id] = IGNORE
        return block


def _into_range(height: int, width: int, fewest: int, most: int) -> list[tuple[int, int]]:
    """The picture's size, then each size that it passes through on the way into the range."""
    sizes = [(height, width)]
    for bound, passed in ((most, int.__gt__), (fewest, int.__lt__)):
        if passed(height * width, bound):
            scale = math.sqrt(bound / (width * height))
            height, width = max(1, int(height * scale)), max(1, int(width * scale))
            sizes.append((height, width))
    return sizes


def _after(sizes: list[tuple[int, int]], geometry: Geometry) -> Geometry:
    # Each resize is really done: one in place of two is off by more than a level.
    earlier = [Resize(*size) for before, size in itertools.pairwise(sizes) if size != before]
    return geometry._replace(resizes=(*earlier, *geometry.resizes))
