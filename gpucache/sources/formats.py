"""`--prompt` and `--response`: text that is composed from a row's columns. Nothing in it is evaluated."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucache.errors import RowError
from gpucache.sources.choices import LETTERS, is_one_option, names_options, options_in
from gpucache.sources.example import ImageRef
from gpucache.sources.format_syntax import Format, Slot
from gpucache.sources.image_values import as_images, holds_images
from gpucache.sources.names import normalise
from gpucache.sources.values import as_json_text, as_text, is_blank, listed


class Composed(NamedTuple):
    text: str
    images: dict[Any, tuple[ImageRef, ...]]  # by column; each has a marker in the text
    empty_columns: list[str]


def compose(format: Format, row: Mapping[Any, Any], image_keys: set[Any] | None) -> Composed:
    """A line whose columns are all empty is left out. Without `image_keys`, every column is text."""
    by_name = {normalise(key): key for key in row}
    lines, empty = [], []
    images: dict[Any, tuple[ImageRef, ...]] = {}
    for line in format.lines:
        pieces, filled = [], []
        for piece in line:
            if isinstance(piece, str):
                pieces.append(piece)
                continue
            key = piece.column if piece.column in row else by_name.get(normalise(piece.column))
            if key is None and not is_one_option(piece.column):
                detail = f"{format.option} names {piece.column!r}, and the row has {list(row)[:20]}"
                raise RowError("no such column", f"{detail}; correct the name, or fill the column in")
            value = row.get(key)
            if image_keys is not None and (key in image_keys or holds_images(value)):
                images[key] = as_images(value)
                text = "<image>" * len(images[key])
            else:
                text = _text(value, piece)
            pieces.append(text)
            filled.append(bool(text.strip()))
            if not filled[-1]:
                empty.append(piece.column)
        if any(filled) or not filled:
            lines.append("".join(pieces))
    if format.columns and len(empty) == len(format.columns):
        detail = f"every column of {format.option} is empty; fill one in or remove the row"
        raise RowError("nothing to learn from", detail)
    return Composed("\n".join(lines), images, empty)


def _text(value: Any, slot: Slot) -> str:
    options = options_in(value) if slot.numbering or names_options(slot.column) else None
    if options is None:
        return as_lines(value, slot.column)
    if not slot.numbering:
        return "\n".join(text if label is None else f"{label}. {text}" for label, text in options)
    lines = []
    for number, (label, text) in enumerate(options):
        if label is None:
            label = _label(number, first=slot.numbering)
        lines.append(f"{label}. {text}")
    return "\n".join(lines)


def _label(number: int, first: str) -> str:
    """After Z come AA, BB and so on."""
    if first != "A":
        return str(number + int(first))
    alphabets_used, place = divmod(number, len(LETTERS))
    repeats = alphabets_used + 1
    return LETTERS[place] * repeats


def as_lines(value: Any, field: str) -> str:
    """Any value as text: a list of texts a line each, and other lists and objects as JSON."""
    if isinstance(value, str) or is_blank(value):
        return as_text(value, field)
    entries = listed(value)
    if entries is not None and all(type(entry) is str for entry in entries):
        return "\n".join(as_text(entry, field) for entry in entries)
    if entries is not None or isinstance(value, Mapping):
        return as_json_text(value, field)
    return as_text(value, field)
