"""The slow path, for processors that have no recipe: the stock processor runs on every batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from gpucache._numbers import Ints
from gpucache.errors import ModelError, OptionError, RowError
from gpucache.recipes.chat import Chat
from gpucache.recipes.encoders.template import TemplateEncoder, TrainOn
from gpucache.recipes.geometry import Geometry, Resize
from gpucache.recipes.recipe import IGNORE, Segment, Tokens, spans_of
from gpucache.sources.example import Example, Turn

_CONTEXT_TOKENS = 3
_USUAL_EDGE, _USUAL_ASPECT_RATIO = 32, 10


@dataclass(frozen=True, kw_only=True)
class Stock(Chat):
    """The stored tokens serve to find the answers in what the processor returns."""

    name = "chat/stock"
    limits = ()

    processor_class: str
    add_special_tokens: bool
    dummy_prompt: str

    @classmethod
    def from_processor(cls, processor: Any, train_on: TrainOn) -> "Stock":
        if train_on == "all":
            raise cls.refusal("train_on='all'")
        names = ("image_token", "boi_token", "video_token", "audio_token")
        reserved = [str(token) for name in names if (token := getattr(processor, name, None))]
        fields = cls.common_fields(processor, train_on, reserved=reserved)
        dummy_prompt = fields["encoder"].render([Turn("user", (None, "."))])
        return cls(
            **fields,
            processor_class=type(processor).__name__,
            add_special_tokens=fields["encoder"].adds_special_tokens(dummy_prompt),
            dummy_prompt=dummy_prompt,
        )

    @staticmethod
    def refusal(option: str) -> OptionError:
        return OptionError(
            f"{option} needs each sample's length in advance, and this model has no recipe: its stock "
            "processor decides at load time. Leave the option out."
        )

    def require_packable(self) -> None:
        raise self.refusal("pack=True")

    def encode(self, example: Example) -> Tokens:
        assert isinstance(self.encoder, TemplateEncoder)
        if self.encoder.has_reserved(example):
            raise RowError(
                "reserved token", "the stock processor would take text for an image; remove the token"
            )
        tokens = self.encoder(example)
        return tokens._replace(slots=[0] * len(example.images), prompt=self.encoder.render(example.turns))

    def image_geometry(self, height: int, width: int) -> Geometry:
        # Processors have limits of their own, which must be met at build time and not in training.
        if self.processor is not None and min(height, width) < max(
            _USUAL_EDGE, max(height, width) / _USUAL_ASPECT_RATIO
        ):
            try:
                self.processor.image_processor([[Image.new("RGB", (width, height))]])
            except Exception as error:
                raise RowError("refused by the processor", f"{width} x {height}: {error}") from None
        return Geometry((Resize(height, width),), ((self.pad_id, 1),))

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        return super().segment(tokens._replace(slots=()), ())._replace(geometries=geometries)

    def process(
        self, prompts: Sequence[str], pictures: Sequence[Sequence[Image.Image]], stored: Sequence[Segment]
    ) -> dict[str, Any]:
        """The stock processor's batch, with labels."""
        batch = dict(
            self.processor(
                text=list(prompts),
                images=[list(row) for row in pictures] if any(pictures) else None,
                padding=True,
                padding_side="right",
                add_special_tokens=self.add_special_tokens,
                return_tensors="pt",
            )
        )
        ids = batch["input_ids"]
        labels = [_labels(row, segment) for row, segment in zip(ids.numpy(), stored, strict=True)]
        return {**batch, "labels": ids.new_tensor(np.stack(labels))}


def _labels(ids: Ints, stored: Segment) -> Ints:
    """Find each stored answer in `ids`, from the last back, by its tokens and the few before them."""
    labels, limit = np.full(len(ids), IGNORE), len(ids)
    for start, end in reversed(spans_of(stored.labels)):
        wanted = stored.ids[max(0, start - _CONTEXT_TOKENS) : end]
        ends = np.flatnonzero(ids[:limit] == wanted[-1])[::-1] + 1
        found = next(
            (stop for stop in ends if np.array_equal(ids[max(0, stop - len(wanted)) : stop], wanted)), None
        )
        if found is None:
            raise ModelError(
                "The processor rewrites the answer's tokens, so they cannot be labelled. Write a recipe."
            )
        limit = found - (end - start)
        labels[limit:found] = ids[limit:found]
    return labels
