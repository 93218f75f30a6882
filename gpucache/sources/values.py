"""Field values as people store them: numbers for text, JSON in a cell, images as paths, bytes or base64."""

import base64
import binascii
import io
import math
import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from gpucache.errors import RowError
from gpucache.sources.example import ImageRef
from gpucache.sources.json_stream import DECODER

# How JPEG, PNG, GIF, WebP and BMP files begin once in base64.
_BASE64_STARTS = ("/9j/", "iVBORw0K", "R0lGOD", "UklGR", "Qk")
_SHORTEST_BASE64 = 48
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    if isinstance(value, float):
        return math.isnan(value)  # how pandas says "absent"
    return value is None or (isinstance(value, list | tuple | dict | bytes) and not value)


def as_text(value: Any, field: str) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        return _encodable(value, field)
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        return as_text(value[0], field)
    raise RowError("malformed row", f"{field!r} is a {type(value).__name__}; make it one string")


def as_list(value: Any, field: str) -> list[Any]:
    if is_blank(value):
        return []
    if isinstance(value, str):  # a table's cell
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError):
            raise RowError("malformed row", f"{field!r} is text; make it a JSON list") from None
    if not isinstance(value, list | tuple | np.ndarray):
        raise RowError("malformed row", f"{field!r} is a {type(value).__name__}; make it a list")
    return list(value)


def as_images(value: Any) -> tuple[ImageRef, ...]:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object
    is_json_list = isinstance(value, str) and value.lstrip().startswith('["')
    if isinstance(value, list | tuple) or is_object_array or is_json_list:
        return tuple(as_image(image) for image in as_list(value, "image") if not is_blank(image))
    return () if is_blank(value) else (as_image(value),)


def as_image(value: Any) -> ImageRef:
    if isinstance(value, Mapping):  # the hub's {"bytes", "path"}, or OpenAI's {"url"}
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return _embedded(value) or value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _lossless(value)
    raise RowError("malformed row", f"an image is a {type(value).__name__}; give a path, bytes or base64")


def _embedded(text: str) -> bytes | None:
    """The image in a data URI or in bare base64. None for a path."""
    looks_like_base64 = len(text) >= _SHORTEST_BASE64 and text.startswith(_BASE64_STARTS) and "." not in text
    if not looks_like_base64 and not text.startswith("data:"):
        return None
    _, _, after_header = text.rpartition(",")
    payload = "".join(after_header.split())
    try:
        return base64.b64decode(payload + "=" * (-len(payload) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise RowError("undecodable image", f"its base64 is broken ({error}); encode it again") from None


def _lossless(image: Image.Image) -> bytes:
    content = io.BytesIO()
    try:
        kind = "PNG" if image.mode in _PNG_MODES else "TIFF"
        image.save(content, kind, exif=image.getexif(), compress_level=1)
    except (OSError, ValueError) as error:
        raise RowError("undecodable image", f"{error}; replace it or remove the row") from None
    return content.getvalue()


def _encodable(text: str, field: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError("invalid text", f"{field!r} is not valid Unicode; give the --encoding") from None
    return text
