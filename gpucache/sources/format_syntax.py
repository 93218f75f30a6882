"""The syntax of a FORMAT: text with column names in braces."""

import string
from typing import NamedTuple

from gpucache.errors import OptionError

_NUMBERINGS = ("", "A", "0", "1")


class Slot(NamedTuple):
    column: str
    numbering: str  # what a list's first entry is labelled with, if anything


class Format(NamedTuple):
    option: str  # for messages
    text: str
    lines: tuple[tuple[str | Slot, ...], ...]
    columns: tuple[str, ...]  # one for each slot


def parse_format(option: str, text: str) -> Format:
    advice = (
        "Put only column names in braces, as in {question} or {choices:A}, and write a brace itself twice"
    )
    try:
        parsed = list(string.Formatter().parse(text))
    except (ValueError, TypeError) as error:
        raise OptionError(f"{option} {text!r} is no format: {error}. {advice}.") from None
    lines: list[list[str | Slot]] = [[]]
    for literal, column, numbering, conversion in parsed:
        first, *later = literal.split("\n")
        lines[-1].append(first)
        lines += [[line] for line in later]
        if column is None:
            continue
        if not column.strip() or conversion or numbering not in _NUMBERINGS:
            raise OptionError(f"{option} {text!r} is no format. {advice}.")
        lines[-1].append(Slot(column, numbering or ""))
    columns = tuple(piece.column for line in lines for piece in line if isinstance(piece, Slot))
    return Format(option, text, tuple(map(tuple, lines)), columns)
