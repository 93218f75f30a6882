"""Which of an example's turns and tokens are supervised."""

from collections.abc import Sequence
from typing import Literal

from gpucache.errors import RowError
from gpucache.recipes.tokens import Span
from gpucache.sources.example import Example

TrainOn = Literal["assistant", "last", "all"]


def supervised_turns(example: Example, train_on: TrainOn) -> list[int]:
    answers = [number for number, turn in enumerate(example.turns) if turn.role == "assistant"]
    if not answers:
        raise RowError("nothing to learn from", "there is no assistant turn; for documents use --recipe text")
    return answers[-1:] if train_on == "last" else answers


def single_exchange(example: Example, recipe: str) -> tuple[str, str]:
    """The prompt and the response of an example that has nothing else."""
    roles = [turn.role for turn in example.turns]
    if roles != ["user", "assistant"]:
        raise RowError(
            "not one prompt and one response",
            f"{recipe} cannot take the turns {roles[:6]}; use --recipe chat",
        )
    prompt, response = example.turns
    return prompt.text, response.text


def without_slots(spans: Sequence[Span], slots: Sequence[int]) -> list[Span]:
    """The spans, cut apart at each slot."""
    pieces: list[Span] = []
    for start, end in spans:
        for slot in slots:
            if start <= slot < end:
                pieces.append((start, slot))
                start = slot + 1
        pieces.append((start, end))
    return [(start, end) for start, end in pieces if start < end]
