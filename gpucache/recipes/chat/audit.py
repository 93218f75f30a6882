"""Checks a sample's labels against its turns, and counts what the template has left out.

It sees only the supervised and the unsupervised text, and knows nothing of how they were found.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpucache.sources.example import Example, Turn

_TAG = re.compile(r"<[^<>]*>")
_INLINE_REASONING = re.compile(r"(?:<think>)?(.*?)</think>", re.DOTALL)
_REMEDY = "a --chat-template that writes them would keep them"


class Labelled(NamedTuple):
    """A sample's text, cut where supervision begins and ends."""

    turns: Sequence[int]  # the number of the turn that each answer should be
    answers: Sequence[str]
    contexts: Sequence[str]  # what lies before each answer, and after the last


def fault_in_labels(turns: Sequence[Turn], labelled: Labelled) -> str | None:
    """In words, the first answer that is not supervised, or the first other turn that is."""
    passed = 0  # answers
    for number, turn in enumerate(turns):
        if passed < len(labelled.turns) and labelled.turns[passed] == number:
            if not turn.tool_calls and not _holds_end_of(labelled.answers[passed], turn):
                return f"the answer in turn {number + 1} is not supervised"
            passed += 1
            continue
        for part in turn.parts:
            text = (part or "").strip()
            if text in labelled.contexts[passed]:
                continue
            for neighbour in range(max(0, passed - 1), min(passed + 1, len(labelled.turns))):
                own = _all_text(turns[labelled.turns[neighbour]])
                if labelled.answers[neighbour].count(text) > own.count(text):
                    return f"the {turn.role}'s text in turn {number + 1} is supervised"
    return None


def count_losses(example: Example, labelled: Labelled, notes: Counter[str]) -> None:
    for number, answer in zip(labelled.turns, labelled.answers, strict=True):
        turn = example.turns[number]
        if not turn.fields and "</think>" not in turn.text:
            continue
        if not _holds(answer, _reasoning(turn)):
            notes["turns whose reasoning the chat template removes; another --chat-template can keep it"] += 1
        if turn.tool_calls and not _holds_end_of(answer, turn):
            notes[f"texts beside a tool call that the chat template leaves out; {_REMEDY}"] += 1
        for call in map(_function, turn.tool_calls):
            arguments = call.get("arguments")
            if isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in answer:
                notes["tool calls whose arguments the chat template quotes twice; make them objects"] += 1

    if example.variables.get("tools"):
        context = "".join(labelled.contexts)
        if not all(_name(tool) in context for tool in example.variables["tools"]):
            notes[f"rows whose tools the chat template leaves out; {_REMEDY}"] += 1


def count_lost_calls(turn: Turn, answer: str, notes: Counter[str]) -> bool:
    """Returns whether nothing is left of the turn."""
    lost = sum(_name(call) not in answer for call in turn.tool_calls)
    if lost:
        notes[f"tool calls that the chat template leaves out, and that are not learned; {_REMEDY}"] += lost
    return lost == len(turn.tool_calls) and not turn.text.strip()


def count_lost_turn(turn: Turn, notes: Counter[str]) -> None:
    notes[f"{turn.role} turns that the chat template leaves out; {_REMEDY}"] += 1


def _holds_end_of(answer: str, turn: Turn) -> bool:
    """A template may rewrite or drop tagged reasoning, but must keep the text that comes last."""
    last_part = next((part for part in reversed(turn.parts) if part and part.strip()), "")
    if last_part.strip() in answer:
        return True
    between_tags = [text for text in _TAG.split(last_part) if text.strip()]
    return bool(between_tags) and _holds(answer, between_tags[-1])


def _holds(text: str, wanted: str) -> bool:
    return "".join(wanted.split()) in "".join(text.split())


def _reasoning(turn: Turn) -> str:
    inline = _INLINE_REASONING.match(turn.text.lstrip())
    return turn.reasoning or (inline[1] if inline else "")


def _all_text(turn: Turn) -> str:
    return turn.text + json.dumps(turn.fields, ensure_ascii=False) + turn.reasoning


def _function(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    function = call_or_tool.get("function")
    return function if isinstance(function, dict) else call_or_tool


def _name(call_or_tool: dict[str, Any]) -> str:
    return str(_function(call_or_tool).get("name", ""))
