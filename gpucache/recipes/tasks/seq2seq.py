"""Encoder-decoder models such as T5: a source and a target, each with its own limit."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import OptionError
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut, Stretch, Stretches
from gpucache.recipes.tasks.padding import attention_mask, pad_ids, pad_labels, padded_length
from gpucache.recipes.tasks.protocol import Task
from gpucache.recipes.tokens import Sequences


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Task):
    """A sample is stored as the source followed by the target, which is its one span."""

    limits = ("max_source_length", "max_target_length")
    gives = "sources and targets"
    has_separate_target = True

    pad_id: int = 0
    closing_tokens: int  # the special tokens at a sequence's end, which truncation keeps
    added_stop: int | None = None  # ends each target, if the tokenizer does not; truncation keeps it too
    max_source_length: int | None = None
    max_target_length: int | None = None

    def __post_init__(self) -> None:
        for name in self.limits:
            limit = getattr(self, name)
            if limit is not None and limit <= self.closing_tokens:
                raise OptionError(
                    f"{name} must be more than {self.closing_tokens}, or it would leave no text"
                )

    def for_generation(self, *, with_answers: bool) -> Task:
        return Sources(**{**dataclasses.asdict(self), "with_answers": with_answers})

    def cut(self, samples: Expansion) -> Cut:
        source = Stretch(np.zeros_like(samples.length), samples.span_start)
        target = Stretch(samples.span_start, samples.span_end)
        target_closing = self.closing_tokens if self.added_stop is None else 1
        targets = _within(target, self.max_target_length, target_closing)
        return Stretches(
            samples=samples,
            inputs=_within(source, self.max_source_length, self.closing_tokens),
            targets=targets,
            supervised=np.sum([stretch.end - stretch.start for stretch in targets], axis=0),
            kept=(target.end > target.start) | self.generates,
        )

    def count_supervised(self, labels: Ints) -> int:
        return len(labels)

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        width = padded_length(length, self.max_source_length)
        return {
            "input_ids": pad_ids(sequences, width, self.pad_id),
            "attention_mask": attention_mask(sequences, width),
            "labels": pad_labels(sequences, padded_length(target_length, self.max_target_length)),
        }


@dataclass(frozen=True, kw_only=True)
class Sources(Seq2Seq):
    """For generation. An encoder's input is padded on the right, as in training."""

    gives = "sources"
    generates = True
    counts_sequences = True

    with_answers: bool

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        batch = super().batch(sequences, length, max(1, target_length))
        if not self.with_answers:
            del batch["labels"]
        return batch


def _within(whole: Stretch, limit: int | None, closing_tokens: int) -> list[Stretch]:
    """As much of the text as fits, and then the closing tokens."""
    if limit is None:
        return [whole]
    closing_start = np.maximum(whole.end - closing_tokens, whole.start)
    text_end = np.minimum(closing_start, whole.start + limit - closing_tokens)
    return [Stretch(whole.start, text_end), Stretch(closing_start, whole.end)]
