"""Checks those of a build's arguments that are more than a number or a choice."""

import codecs
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from gpucache.errors import OptionError, require_choice
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.encoders.turns import TrainOn
from gpucache.sources.example import CALL_ARGUMENTS
from gpucache.sources.format_syntax import Format, parse_format
from gpucache.sources.keys import FIELDS
from gpucache.store.settings import as_json


def checked_chat_options(
    train_on: str, template: str | os.PathLike[str] | None, options: Mapping[str, Any] | None
) -> ChatOptions:
    require_choice("train_on", train_on, ("assistant", "last", "all"))
    try:
        options = as_json(dict(options or {}))
    except (TypeError, ValueError):
        raise OptionError(f"template_options must be a dict that JSON can hold, not {options!r}") from None
    if taken := sorted(CALL_ARGUMENTS.intersection(options)):
        raise OptionError(f"The template option {taken[0]} is for gpucache to set. Leave it out.")
    text = None if template is None else _template_text(os.fspath(template))
    return ChatOptions(train_on=cast(TrainOn, train_on), chat_template=text, template_options=options)


def _template_text(file_or_text: str) -> str:
    if "{%" in file_or_text or "{{" in file_or_text:
        return file_or_text
    try:
        text = Path(file_or_text).expanduser().read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{") and file_or_text.endswith(".json"):  # as a checkpoint may keep it
            text = json.loads(text)["chat_template"]
    except (OSError, ValueError, KeyError) as error:
        raise OptionError(
            f"The chat template {file_or_text} cannot be read ({error}). Give a Jinja file in UTF-8."
        ) from None
    if not isinstance(text, str) or not text.strip():
        raise OptionError(f"{file_or_text} does not hold one chat template. Give a Jinja file.")
    return text


def checked_encoding(encoding: str | None) -> str | None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise OptionError(f"encoding {encoding!r} is unknown. Try gbk, big5, shift_jis or cp1252.") from None
    return encoding and codecs.lookup(encoding).name


def checked_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """A field may be named by any of its usual keys: `img=photo` is `image=photo`."""
    field_of = {alias: name for name, aliases in FIELDS.items() for alias in (name, *aliases)}
    if not isinstance(columns, Mapping) or columns.keys() - field_of.keys():
        raise OptionError(
            f"columns maps a field to your column. The fields are {', '.join(FIELDS)}; got {columns!r}"
        )
    return {field_of[name]: column for name, column in columns.items()}


def checked_formats(
    prompt: str | None, response: str | None, columns: Mapping[str, str]
) -> tuple[Format | None, Format | None]:
    for name, text in (("prompt", prompt), ("response", response)):
        if text is not None and name in columns:
            raise OptionError(
                f"--{name} and --columns {name}= both say what the {name} is. Give one of them."
            )
    return (
        None if prompt is None else parse_format("--prompt", prompt),
        None if response is None else parse_format("--response", response),
    )


def checked_keys(ignore: str | Iterable[str] | None) -> tuple[str, ...]:
    return (ignore,) if isinstance(ignore, str) else tuple(sorted(map(str, ignore or ())))
