"""The options of a multiple-choice question, and answers that only point at one."""

import re
import string
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucache.sources.names import normalise
from gpucache.sources.values import as_json_text, as_text, is_blank, listed

LETTERS = string.ascii_uppercase
_LIST_NAME = re.compile(
    r"(\w+_)?(choices?|options?|opts|candidates|cands|endings|alternatives|answers)(_\D+)?"
)
_ONE_NAME = re.compile(
    r"(?:(?:\w+_)?(?:choice|option|opt|op|ending|candidate|answer|ans|sol)_?([a-j]|\d{1,2})|\(?([a-j])[.)]?)"
)
_POINTER = re.compile(
    r"\W*(?:(?:the )?(?:correct )?(?:option|choice|answer)(?: is)?\W*)?([a-z]|\d{1,2})\W*", re.IGNORECASE
)
_SEVERAL_LETTERS = re.compile(r"\W*([A-J])(?:\W*[A-J])+\W*")


class Option(NamedTuple):
    label: str | None  # if the data gives one
    text: str


def names_options(key: Any) -> bool:
    return _LIST_NAME.fullmatch(normalise(key)) is not None


def is_one_option(key: Any) -> bool:
    return label_of(key) is not None


def label_of(key: Any) -> str | None:
    """Of a column that holds one option: "B" for `B` or `option_b`, and "2" for `choice2`."""
    match = _ONE_NAME.fullmatch(normalise(key))
    return (match[1] or match[2]).upper() if match else None


def options_in(value: Any) -> list[Option] | None:
    """From a list, an object keyed by labels, or the hub's lists of `label` and `text`."""
    if isinstance(value, Mapping):
        texts, labels = listed(value.get("text")), listed(value.get("label"))
        pairs = zip(labels, texts, strict=False) if texts and labels else value.items()
        return [Option(str(label), _text(text)) for label, text in pairs if not is_blank(text)]
    entries = listed(value)
    if entries is None:
        return None
    return [_option(entry) for entry in entries]


def pointer_in(answer: str) -> str | None:
    """The letter or the number that is all of the answer. Of several letters, the first."""
    match = _POINTER.fullmatch(answer) or _SEVERAL_LETTERS.fullmatch(answer)
    return match[1].upper() if match else None


def points_into(pointer: str, options: list[Option]) -> bool:
    if pointer.isdigit():
        return int(pointer) <= len(options)
    return pointer in LETTERS[: len(options)] or any(pointer == option.label for option in options)


def are_listed_in(text: str, options: list[Option]) -> bool:
    """Each after a label, so that a letter or a number can point at it."""
    return all(
        re.search(rf"(?<!\w)\w\w?[^\w\s]\s*{re.escape(option.text.strip())}", text) for option in options
    )


def _option(entry: Any) -> Option:
    if isinstance(entry, Mapping) and "text" in entry:
        label = entry.get("label")
        return Option(None if label is None else str(label), _text(entry["text"]))
    return Option(None, _text(entry))


def _text(value: Any) -> str:
    return as_json_text(value, "options") if isinstance(value, Mapping | list) else as_text(value, "options")
