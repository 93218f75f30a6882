"""VisualGLM-6B: one 224 x 224 picture, a prompt and an answer, each with its own limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import ModelError, OptionError, RowError
from gpucache.recipes.geometry import CLIP_MEAN, CLIP_STD, Geometry, Pixels, Resize
from gpucache.recipes.recipe import IGNORE, Recipe, Segment, Sizes, Tokens, pad_rows, single_exchange
from gpucache.sources.example import Example
from gpucache.store.index import IndexView

IMAGE_LENGTH = 32
_PIXELS = Pixels(key="image", cell=(224, 224), mean=CLIP_MEAN, std=CLIP_STD)


@dataclass(frozen=True, kw_only=True)
class VisualGlm(Recipe):
    """Stored as `<img>`, the slot, the prompt, [gMASK] | <sop>, the answer, <eop>; labels from the bar."""

    name = "visualglm"
    limits = ("max_source_length", "max_target_length")

    pre_image: int
    max_source_length: int = 64
    max_target_length: int = 256

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "VisualGlm":
        join = getattr(tokenizer, "build_inputs_with_special_tokens", None)
        joined = list(join([11], [12])) if join else []
        if len(joined) != 5 or joined[0::3] != [11, 12] or joined[2] != tokenizer.bos_token_id:
            raise ModelError(
                "The recipe visualglm needs a tokenizer that joins its inputs as ChatGLM-6B's does: prompt, "
                f"[gMASK], <sop>, answer, <eop>. {type(tokenizer).__name__} does not; use --recipe chat."
            )
        opening = tokenizer.encode("<img>", add_special_tokens=False)
        return cls(processor=tokenizer, pad_id=tokenizer.pad_token_id, pre_image=len(opening))

    def __post_init__(self) -> None:
        shortest = self.pre_image + IMAGE_LENGTH + 1
        if self.max_source_length < shortest:
            raise OptionError(f"max_source_length must be at least {shortest}, or it would cut the image")
        if self.max_target_length < 3:
            raise OptionError("max_target_length must be at least 3, or it would leave no answer")

    def encode(self, example: Example) -> Tokens:
        if len(example.images) != 1:
            raise RowError("not one image", f"visualglm cannot take {len(example.images)}; use --recipe chat")
        prompt, answer = single_exchange(example, self.name)
        opening, question, target = (
            self.processor.encode(text, add_special_tokens=False)
            for text in ("<img>", f"</img>问：{prompt}\n答：", answer)
        )
        source = [*opening, self.pad_id, *question]
        ids = self.processor.build_inputs_with_special_tokens(source, list(target))
        return Tokens(ids, spans=[(len(source) + 1, len(ids))], slots=[self.pre_image])

    @property
    def pixels(self) -> Pixels:
        return _PIXELS

    def image_geometry(self, height: int, width: int) -> Geometry:
        return Geometry((Resize(224, 224),), ((self.pad_id, IMAGE_LENGTH),))

    def measure(self, outline: IndexView) -> Sizes:
        target = (outline.spans["end"] - outline.spans["start"]).astype(np.int64)
        supervised = np.minimum(target, self.max_target_length)
        return Sizes(
            length=np.minimum(self._source_length(outline), self.max_source_length) + supervised,
            target_length=np.zeros_like(target),
            supervised=supervised,
            cells=np.ones_like(target),
            kept=np.ones(len(target), bool),
            cut=(self._source_length(outline) > self.max_source_length) | (target > self.max_target_length),
        )

    def notes(self, outline: IndexView) -> dict[str, int]:
        note = f"prompts that lose their closing 答： at max_source_length={self.max_source_length}"
        return {note: int((self._source_length(outline) > self.max_source_length).sum())}

    def _source_length(self, outline: IndexView) -> Ints:
        return outline.spans["start"].astype(np.int64) + IMAGE_LENGTH - 1

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        stored, (bos, end), slot = tokens.ids, tokens.spans[0], self.pre_image
        question_end = min(bos - 1, self.max_source_length - IMAGE_LENGTH)
        answer_end = min(end - 1, bos + self.max_target_length - 1)
        pieces = (
            stored[:slot],
            geometries[0].ids,
            stored[slot + 1 : question_end],
            stored[bos - 1 : answer_end],
        )
        ids = np.concatenate((*pieces, stored[-1:]), dtype=np.int64)
        labels = ids.copy()
        labels[: question_end + IMAGE_LENGTH] = IGNORE
        return Segment(ids, labels, geometries)

    def batch(self, rows: Sequence[Sequence[Segment]], length: int, target_length: int) -> dict[str, Any]:
        width = self.max_source_length + self.max_target_length
        return {
            "input_ids": pad_rows([[row[0].ids] for row in rows], width, self.pad_id),
            "labels": pad_rows([[row[0].labels] for row in rows], width, IGNORE),
            "pre_image": self.pre_image,
        }
