"""VisualGLM-6B: a prompt and an answer in one sequence, each with its own limit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache.errors import OptionError
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut, Stretch, Stretches
from gpucache.recipes.tasks.padding import pad_ids, pad_labels
from gpucache.recipes.tasks.protocol import Task
from gpucache.recipes.tokens import Sequences
from gpucache.recipes.visions.visualglm import IMAGE_LENGTH


@dataclass(frozen=True, kw_only=True)
class VisualGlmTask(Task):
    """Cuts as the original script does: the prompt and the answer lose their ends, and the markers stay.

    <img> image prompt [gMASK]   <sop> answer <eop>
    |------- the source ------|  |- the target, which is the one span -|
    """

    limits = ("max_source_length", "max_target_length")
    gives = "VisualGLM's sequences"
    pads_to_longest = False

    pad_id: int = 0
    pre_image: int
    max_source_length: int = 64
    max_target_length: int = 256

    def __post_init__(self) -> None:
        shortest = self.pre_image + IMAGE_LENGTH + 1
        if self.max_source_length < shortest:
            raise OptionError(f"max_source_length must be at least {shortest}, or it would cut the image")
        if self.max_target_length < 3:
            raise OptionError("max_target_length must be at least 3, or it would leave no answer")

    def notes(self, samples: Expansion) -> dict[str, int]:
        note = f"prompts that lose their closing 答： at max_source_length={self.max_source_length}"
        return {note: int((samples.span_start > self.max_source_length).sum())}

    def cut(self, samples: Expansion) -> Cut:
        gmask, sop, eop = samples.span_start - 1, samples.span_start, samples.span_end - 1
        # Each limit leaves room for its side's last marker.
        prompt_end = np.minimum(gmask, self.max_source_length - 1)
        answer_end = np.minimum(eop, sop + self.max_target_length - 1)
        return Stretches(
            samples=samples,
            inputs=[
                Stretch(np.zeros_like(sop), prompt_end),
                Stretch(gmask, answer_end),
                Stretch(eop, eop + 1),
            ],
            supervised=answer_end - sop + 1,
            kept=np.ones(len(samples), bool),
        )

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        width = self.max_source_length + self.max_target_length
        return {
            "input_ids": pad_ids(sequences, width, self.pad_id),
            "labels": pad_labels(sequences, width),
            "pre_image": self.pre_image,
        }
