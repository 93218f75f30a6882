"""Which of an example's turns and tokens are supervised."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from gpucache.errors import RowError
from gpucache.recipes.tokens import Span
from gpucache.sources.example import Example

TrainOn = Literal["assistant", "last", "all"]

MOST_CHARACTERS = 8_000_000  # a fast tokenizer needs up to 200 bytes of memory for each
ADDED_STOP_NOTE = "answers were given the stop token {}, because the template or the tokenizer writes none"
ONLY_THE_CHOSEN = "To fine-tune on the chosen answers alone, pass --columns response=chosen --ignore rejected"


def supervised_turns(example: Example, train_on: TrainOn) -> list[int]:
    turns = enumerate(example.turns)
    answers = [number for number, turn in turns if turn.role == "assistant" and not turn.exempt]
    if not answers:
        detail = (
            "it is a document, with no question or image; add those, or for pretraining use --recipe text"
        )
        raise RowError("nothing to learn from", detail)
    return answers[-1:] if train_on == "last" else answers


def require_plain(example: Example, notes: Counter[str]) -> None:
    """For an encoder that knows only roles, texts and images."""
    if example.variables or any(turn.exempt or turn.tool_calls for turn in example.turns):
        detail = "this recipe takes no tools, tool calls or turns that are exempt from the loss"
        raise RowError("unsupported field", f"{detail}; use --recipe chat")
    for turn in example.turns:
        if turn.reasoning:
            notes["turns whose reasoning this recipe leaves out; --recipe chat takes it"] += 1


def require_pair_or_not(example: Example, *, wants_pair: bool) -> None:
    if wants_pair and example.rejected is None:
        detail = "the cache is of pairs, and this row has no rejected answer; build such rows apart"
        raise RowError("not a pair", detail)
    if example.rejected is not None and not wants_pair:
        detail = "the cache is not of pairs; build them apart, with --recipe chat"
        raise RowError("preference pair", detail)


def require_bearable_length(example: Example) -> None:
    characters = 0
    for turn in example.all_turns:
        characters += len(turn.text)
    if characters > MOST_CHARACTERS:
        detail = (
            f"its {characters:,} characters are more than {MOST_CHARACTERS:,}; divide it into several rows"
        )
        raise RowError("too long to tokenise", detail)


def all_but(spans: Sequence[Span], length: int) -> list[Span]:
    """What lies before, between and after these spans."""
    edges = [0, *itertools.chain.from_iterable(spans), length]
    return list(zip(edges[::2], edges[1::2], strict=True))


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
