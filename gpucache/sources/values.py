"""Field values as people store them: numbers for text, lists in a cell, flags of any type."""

import ast
import contextlib
import datetime
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from gpucache.errors import RowError
from gpucache.sources.json_stream import DECODER, JsonNumber

_MOST_DIGITS = 4000  # Python refuses to convert many more
_UNSEPARATED = re.compile(r"""['"]\s+['"]""")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    if isinstance(value, float):
        return math.isnan(value)  # how pandas says "absent"
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, list | tuple | dict | bytes) and not value)


def as_text(value: Any, field: str) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return _encodable(str(value), field)
    if is_blank(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Number | datetime.date):
        return str(value)
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        return as_text(value[0], field)
    raise RowError("malformed row", f"{field!r} is a {type(value).__name__}; make it one string")


def as_list(value: Any, field: str) -> list[Any]:
    if is_blank(value):
        return []
    entries = listed(value)
    if entries is None and isinstance(value, str):
        raise RowError("malformed row", f"{field!r} is text; make it a JSON list")
    if entries is None:
        raise RowError("malformed row", f"{field!r} is a {type(value).__name__}; make it a list")
    return entries


def listed(value: Any) -> list[Any] | None:
    """Its entries, if it is a list or a cell that spells one."""
    value = parsed(value)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def parsed(value: Any) -> Any:
    """The list or object that a cell spells, in JSON or as pandas prints it. Otherwise the value itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return DECODER.decode(value)
    # NumPy prints a list without commas, which Python would read as one joined string.
    if not _UNSEPARATED.search(value):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def as_flag(value: Any) -> bool | None:
    """None unless it says true or false, or is 1 or 0."""
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        text = {0.0: "false", 1.0: "true"}.get(float(text), text)
    return {"false": False, "true": True}.get(text)


def as_plain(value: Any) -> Any:
    """Made only of what JSON can hold, with numbers as numbers."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(each) for each in value]
    return as_plain(simplified(value))


def simplified(value: Any) -> Any:
    """One step towards `as_plain`, for a value of any other type."""
    if isinstance(value, JsonNumber) and len(value) < _MOST_DIGITS:
        return int(value) if value.lstrip("-").isdigit() else float(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, str | Number | datetime.date | datetime.time | os.PathLike | uuid.UUID):
        return str(value)
    return f"<{type(value).__name__}>"


def as_json_text(value: Any, field: str) -> str:
    return _encodable(json.dumps(as_plain(value), ensure_ascii=False), field)


def _encodable(text: str, field: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("invalid text", f"{field!r} is not valid Unicode; give the --encoding") from None
    return text
