"""Chat models: the base of the vision families, and the whole recipe for text-only ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from gpucache._numbers import Ints
from gpucache._versions import require_transformers
from gpucache.errors import OptionError, RowError
from gpucache.recipes.encoders.template import TemplateEncoder, TrainOn, tokenizer_of
from gpucache.recipes.recipe import (
    IGNORE,
    Recipe,
    Segment,
    Tokens,
    pad_id_of,
    pad_rows,
    padded_length,
)
from gpucache.sources.example import Example

# Tested to confine attention by position IDs. Recurrent, linear-attention and ALiBi models do not.
PACKABLE = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "granite",
        "llama",
        "mistral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "smollm3",
    }
    | {"idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm"}
)


@dataclass(frozen=True, kw_only=True)
class Chat(Recipe):
    name = "chat"
    processors: ClassVar[tuple[str, ...]] = ()  # the classes in transformers that a family reproduces

    encoder: Callable[[Example], Tokens] | None = field(default=None, compare=False, repr=False)
    train_on: TrainOn = "assistant"
    model_type: str | None = None  # unknown when the model was given as an object

    @classmethod
    def from_processor(cls, processor: Any, train_on: TrainOn) -> "Chat | None":
        """The recipe for this processor, or None if its settings are beyond the family's."""
        return cls(**cls.common_fields(processor, train_on))

    @staticmethod
    def common_fields(processor: Any, train_on: TrainOn, **encoder_options: Any) -> dict[str, Any]:
        return {
            "processor": processor,
            "encoder": TemplateEncoder(processor, train_on, **encoder_options),
            "pad_id": pad_id_of(tokenizer_of(processor)),
            "train_on": train_on,
        }

    def encode(self, example: Example) -> Tokens:
        if example.images and self.pixels is None:
            raise RowError("unexpected image", "this model takes no images; use a vision-language model")
        assert self.encoder is not None
        return self.encoder(example)

    def require_packable(self) -> None:
        require_packable_model(self.model_type)
        require_transformers("pack=True", OptionError)

    def packed_batch(self, rows: Sequence[Sequence[Segment]], length: int) -> dict[str, Any]:
        """With no mask and no cache, transformers reads each restart of the positions as a boundary."""
        width = padded_length(max(length, self.max_length or 0), self.max_length)
        padded = [self._with_padding(row, width) for row in rows]
        ids = [[each.ids for each in row] for row in padded]
        labels = [[np.concatenate([[IGNORE], each.labels[1:]]) for each in row] for row in padded]
        batch = {
            "input_ids": pad_rows(ids, width, self.pad_id),
            "labels": pad_rows(labels, width, IGNORE),
            "position_ids": np.stack([np.concatenate([*map(self.positions, row)], -1) for row in padded], -2),
            "use_cache": False,
        }
        if len(rows) > 1:  # FlashAttention finds the boundaries by itself only in a batch of one row
            lengths = [len(piece) for row in ids for piece in row]
            for side in "qk":
                batch[f"cu_seq_lens_{side}"] = np.cumsum([0, *lengths], dtype=np.int32)
                batch[f"max_length_{side}"] = max(lengths)
        return batch

    def positions(self, segment: Segment) -> Ints:
        return np.arange(len(segment.ids))

    def _with_padding(self, row: Sequence[Segment], width: int) -> Sequence[Segment]:
        missing = width - sum(len(each.ids) for each in row)
        return [*row, Segment(np.full(missing, self.pad_id), np.full(missing, IGNORE))] if missing else row


def require_packable_model(model_type: str | None) -> None:
    if model_type is not None and model_type not in PACKABLE:
        raise OptionError(
            f"pack=True is refused for {model_type} models, which are not known to keep packed samples "
            "apart. Use group_by_length=True."
        )
