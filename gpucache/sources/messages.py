"""Conversations in the LLaVA, ShareGPT and OpenAI shapes, and where their images go."""

import re
from collections.abc import Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.example import ImageRef, Turn
from gpucache.sources.values import as_image, as_list, as_text, is_blank

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt"),
    "tool": ("tool", "observation"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
# LLaVA's files set the marker on a line of its own; chat templates add their own separator.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")


def read_turns(messages: Any, listed: tuple[ImageRef, ...]) -> tuple[list[Turn], tuple[ImageRef, ...]]:
    """The turns, and the images: those inside typed content, or else the row's `listed` ones."""
    turns: list[Turn] = []
    inline: list[ImageRef] = []
    for message in as_list(messages, "messages"):
        if not isinstance(message, Mapping):
            raise RowError("malformed row", "each message must be an object with a role and a content")
        fields = {str(key).strip().lower(): value for key, value in message.items() if value is not None}
        if not is_blank(fields.get("tool_calls") or fields.get("function_call")):
            raise RowError("unsupported field", "tool calls are not cached; write them as text")
        if fields.get("weight") == 0 or fields.get("loss") is False:
            raise RowError("unsupported field", "a turn cannot be exempt from the loss; use --train-on last")
        name = fields.get("role", fields.get("from"))
        role = _ROLE_OF.get(str(name).strip().lower())
        if role is None:
            raise RowError("unknown role", f"{name!r}; use one of {', '.join(_ROLES)}")
        content = fields.get("content", fields.get("value"))
        parts = content if isinstance(content, list | tuple) else [content]
        turns.append(Turn(role, tuple(_read_part(part, inline) for part in parts)))
    if inline and listed and tuple(inline) != listed:
        raise RowError("malformed row", "it has images both in its messages and in a field; keep one of them")
    return turns, tuple(inline) or listed


def _read_part(part: Any, inline: list[ImageRef]) -> str | None:
    """Its text, or None for an image. An image that it holds itself is added to `inline`."""
    if not isinstance(part, Mapping):
        return as_text(part, "content")
    kind = part.get("type") or next((key for key in part if part[key] is not None), None)
    if kind in ("text", "input_text", "output_text"):
        return as_text(part.get("text"), "content")
    if kind not in ("image", "image_url", "input_image"):
        raise RowError("unsupported field", f"content of type {kind!r} is not cached; remove it or the row")
    for key in ("image", "image_url", "url", "path", "base64"):
        if not is_blank(part.get(key)):
            inline.append(as_image(part[key]))
            break
    return None


def place_images(turns: list[Turn], images: int) -> tuple[Turn, ...]:
    """Turn `<image>` markers into image parts. A marker in an answer is text."""
    has_typed_images = any(None in turn.parts for turn in turns)
    if not has_typed_images:
        turns = [turn if turn.role == "assistant" else _split_at_markers(turn) for turn in turns]
    markers = sum(turn.parts.count(None) for turn in turns)
    first_user = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
    if images and not markers and first_user is not None:
        turns[first_user] = Turn("user", (None,) * images + turns[first_user].parts)
    elif markers != images:
        raise RowError("marker mismatch", f"{markers} <image> markers for {images} images; make them equal")
    return tuple(turns)


def _split_at_markers(turn: Turn) -> Turn:
    parts: list[str | None] = []
    for text in turn.parts:
        for number, piece in enumerate(_MARKER.split(text or "")):
            if number > 0:
                parts.append(None)
            if piece:
                parts.append(piece)
    return Turn(turn.role, tuple(parts))
