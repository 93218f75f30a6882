"""Images as rows give them: paths, bytes, base64 or Pillow's objects."""

import base64
import binascii
import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from gpucache.errors import RowError
from gpucache.sources.example import ImageRef
from gpucache.sources.values import as_list, is_blank, listed

# How JPEG, PNG, GIF, WebP and BMP files begin once in base64.
_BASE64_STARTS = ("/9j/", "iVBORw0K", "R0lGOD", "UklGR", "Qk")
_SHORTEST_BASE64 = 48
_LONGEST_PATH = 2048
_ENTRIES_SEARCHED = 32
_LIST_OF_TEXTS = ('["', "['")
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"II*\0", b"MM\0*")
IMAGE_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".heif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def holds_images(value: Any, *, is_named_so: bool = False) -> bool:
    """Text with spaces in it may be a sentence that ends in a file's name, unless its key says otherwise."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        if value.startswith(_LIST_OF_TEXTS):
            return holds_images(listed(value), is_named_so=is_named_so)
        if _is_base64(value) or value.startswith("data:image"):
            return True
        if len(value) > _LONGEST_PATH or not value.partition("?")[0].strip().lower().endswith(IMAGE_SUFFIXES):
            return False
        return is_named_so or "/" in value or len(value.split()) == 1
    if isinstance(value, bytes):
        return value.startswith(_IMAGE_STARTS)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return any(holds_images(each, is_named_so=is_named_so) for each in value[:_ENTRIES_SEARCHED])
    return isinstance(value, Image.Image)


def as_images(value: Any) -> tuple[ImageRef, ...]:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object
    is_json_list = isinstance(value, str) and value.lstrip().startswith(_LIST_OF_TEXTS)
    if isinstance(value, list | tuple) or is_object_array or is_json_list:
        return tuple(as_image(image) for image in as_list(value, "image") if not is_blank(image))
    return () if is_blank(value) else (as_image(value),)


def as_image(value: Any) -> ImageRef:
    if isinstance(value, Mapping):  # the hub's {"bytes", "path"}, or OpenAI's {"url"}
        value = value.get("bytes") or value.get("path") or value.get("url") or value.get("data")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return _embedded(value) or str(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Image.Image):
        return _lossless(value)
    raise RowError("malformed row", f"an image is a {type(value).__name__}; give a path, bytes or base64")


def _is_base64(text: str) -> bool:
    return len(text) >= _SHORTEST_BASE64 and text.startswith(_BASE64_STARTS) and "." not in text


def _embedded(text: str) -> bytes | None:
    """The image in a data URI or in bare base64. None for a path."""
    if not _is_base64(text) and not text.startswith("data:"):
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
