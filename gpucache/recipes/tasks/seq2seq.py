"""Encoder-decoder models such as T5: a prompt and a response, each with its own limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import OptionError, RowError
from gpucache.recipes.geometry import Geometry
from gpucache.recipes.recipe import (
    IGNORE,
    Recipe,
    Segment,
    Sizes,
    Tokens,
    pad_id_of,
    pad_rows,
    padded_length,
    single_exchange,
)
from gpucache.sources.example import Example
from gpucache.store.index import IndexView


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Recipe):
    """Stored as the source followed by the target, which is the supervised span."""

    name = "seq2seq"
    limits = ("max_source_length", "max_target_length")

    closing_tokens: int  # the special tokens at a sequence's end, which truncation keeps
    max_source_length: int | None = None
    max_target_length: int | None = None

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "Seq2Seq":
        whole, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        return cls(
            processor=tokenizer, pad_id=pad_id_of(tokenizer), closing_tokens=whole[::-1].index(bare[-1])
        )

    def __post_init__(self) -> None:
        for name in self.limits:
            if (limit := getattr(self, name)) is not None and limit <= self.closing_tokens:
                raise OptionError(
                    f"{name} must be more than {self.closing_tokens}, or it would leave no text"
                )

    def encode(self, example: Example) -> Tokens:
        if example.images:
            raise RowError("unexpected image", "seq2seq takes none; use a vision-language model")
        prompt, response = single_exchange(example, self.name)
        source = self.processor(prompt)["input_ids"]
        ids = [*source, *self.processor(text_target=response)["input_ids"]]
        if not source:
            raise RowError("empty prompt", "the encoder needs one; fill it in or remove the row")
        return Tokens(ids, spans=[(len(source), len(ids))])

    def measure(self, outline: IndexView) -> Sizes:
        source = outline.spans["start"].astype(np.int64)
        target = outline.spans["end"] - source
        length = np.minimum(source, self.max_source_length or source)
        supervised = np.minimum(target, self.max_target_length or target)
        return Sizes(
            length=length,
            target_length=supervised,
            supervised=supervised,
            cells=np.zeros_like(length),
            kept=np.ones(len(length), bool),
            cut=(length < source) | (supervised < target),
        )

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        source, target = np.split(np.array(tokens.ids, np.int64), [tokens.spans[0][0]])
        return Segment(self._cut(source, self.max_source_length), self._cut(target, self.max_target_length))

    def count_supervised(self, labels: Ints) -> int:
        return len(labels)

    def _cut(self, ids: Ints, limit: int | None) -> Ints:
        if limit is None or len(ids) <= limit:
            return ids
        return np.concatenate([ids[: limit - self.closing_tokens], ids[len(ids) - self.closing_tokens :]])

    def batch(self, rows: Sequence[Sequence[Segment]], length: int, target_length: int) -> dict[str, Any]:
        width = padded_length(length, self.max_source_length)
        target_width = padded_length(target_length, self.max_target_length)
        return {
            "input_ids": pad_rows([[row[0].ids] for row in rows], width, self.pad_id),
            "attention_mask": pad_rows([[np.ones_like(row[0].ids)] for row in rows], width, 0),
            "labels": pad_rows([[row[0].labels] for row in rows], target_width, IGNORE),
        }
