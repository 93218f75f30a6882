"""The text to learn, from an answer that may be an object or a list of references."""

import collections
from collections.abc import Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.names import normalise
from gpucache.sources.values import as_json_text, as_text, is_blank, listed

_SEVERAL_NOTE = "rows with several answers, of which the commonest is learned"


def read_answer(value: Any, key: Any, *, is_plural: bool, notes: collections.Counter[str]) -> str:
    """`is_plural` says that the column is known to hold references, each a right answer."""
    if not is_plural and (isinstance(value, str) or is_blank(value)):
        return as_text(value, "response")
    if is_plural or normalise(key) == "answer":
        references = _references(value, is_plural)
        if references is not None:
            counts = collections.Counter(text for text in references if text.strip())
            if len(counts) > 1:
                notes[_SEVERAL_NOTE] += 1
            return max(counts, key=counts.__getitem__, default="")  # the first, on a tie

    entries = listed(value)
    if entries is None and not isinstance(value, Mapping):
        return as_text(value, "response")
    if entries is None or not all(type(entry) is str for entry in entries):
        return as_json_text(value, "response")
    if len(entries) == 1:
        return as_text(entries[0], "response")
    raise RowError(
        "malformed row",
        f"{key!r} is a list; if each entry is a right answer pass --columns answers={key}, and if together "
        f"they are the answer, a line each, pass --response '{{{key}}}'",
    )


def _references(value: Any, is_plural: bool) -> list[str] | None:
    if is_plural and isinstance(value, Mapping):  # SQuAD's
        value = value.get("text")
    entries = listed(value)
    if entries is None:
        return None
    if is_plural:  # VQA's are objects
        entries = [
            each.get("answer", each.get("text", each)) if isinstance(each, Mapping) else each
            for each in entries
        ]
    elif not all(type(entry) is str or entry is None for entry in entries):  # such as a box
        return None
    return [as_text(entry, "answers") for entry in entries]
