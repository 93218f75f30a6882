"""What a model is given to generate a sample's last answer. A template may write that in another way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

PROMPTS = "prompts"  # the table's name in the manifest
PROMPT = np.dtype([("length", "<u4"), ("slots", "<u4")])  # the length with one token per image


class Prompt(NamedTuple):
    """The first `shared` of the sample's own tokens, and then `rest`."""

    shared: int
    rest: Sequence[int]
    slots: Sequence[int]  # they stand for the first of the sample's images
    answer: slice | Sequence[int]  # where it is among the sample's tokens, or else its own
    text: str | None = None  # for a processor that runs at load time

    @property
    def length(self) -> int:
        return self.shared + len(self.rest)


def prompt_to_stored(prompt: Prompt) -> dict[str, Any]:
    fields: dict[str, Any] = {"shared": prompt.shared, "rest": prompt.rest, "slots": prompt.slots}
    if isinstance(prompt.answer, slice):
        fields["answer"] = prompt.answer.start, prompt.answer.stop
    else:
        fields["answer_ids"] = prompt.answer
    if prompt.text is not None:
        fields["text"] = prompt.text
    return fields


def prompt_from_stored(fields: Mapping[str, Any]) -> Prompt:
    answer = slice(*fields["answer"]) if "answer" in fields else fields["answer_ids"]
    return Prompt(fields["shared"], fields["rest"], fields["slots"], answer, fields.get("text"))
