"""Generation: each sample up to its last answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.errors import OptionError
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut, Stretch, Stretches
from gpucache.recipes.tasks.padding import attention_mask, pad_ids, pad_labels
from gpucache.recipes.tasks.protocol import Packing, Task
from gpucache.recipes.tokens import Sequences, unsupervised
from gpucache.recipes.visions.protocol import Vision


@dataclass(frozen=True, kw_only=True)
class Prompts(Task):
    """For a decoder-only model. A segment's labels are the tokens of the answer that is left out."""

    limits = ("max_length",)
    gives = "prompts"
    reads = "prompts"
    generates = True
    counts_sequences = True
    spoiled_by_limit = "is shorter than their prompts"

    pad_id: int
    max_length: int | None
    with_answers: bool

    def for_generation(self, *, with_answers: bool) -> "Prompts":
        return Prompts(pad_id=self.pad_id, max_length=self.max_length, with_answers=with_answers)

    def keeps_all(self, safe_length: int | None) -> bool:
        return self.max_length is None

    def cut(self, samples: Expansion) -> Cut:
        """A prompt without its end would ask for something else, so one that is too long is left out."""
        zeros = np.zeros_like(samples.length)
        fits = samples.length <= (self.max_length or samples.length)
        return Stretches(
            samples=samples, inputs=[Stretch(zeros, samples.length)], supervised=zeros, kept=fits
        )

    def count_supervised(self, labels: Any) -> int:
        return 0

    def arranged(self, sequences: Sequences, length: int) -> Sequences:
        """Generation goes on from the right, so the padding and any dummy come first."""
        arranged = []
        for prompt, *dummy in sequences:
            missing = length - sum(len(segment.ids) for segment in (prompt, *dummy))
            arranged.append([unsupervised(np.full(missing, self.pad_id), attended=False), *dummy, prompt])
        return arranged

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        batch = {
            "input_ids": pad_ids(sequences, length, self.pad_id),
            "attention_mask": attention_mask(sequences, length),
        }
        if self.with_answers:
            prompts = [sequence[-1:] for sequence in sequences]
            batch["labels"] = pad_labels(prompts, max(1, *(len(prompt.labels) for (prompt,) in prompts)))
        return batch

    def packing(self, vision: Vision) -> Packing:
        raise OptionError("pack=True does not apply to prompts. Use group_by_length=True.")
