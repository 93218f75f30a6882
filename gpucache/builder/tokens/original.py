"""Gives a row's own messages to the stock template, so that the self-check does not rest on our reading."""

from collections.abc import Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.chat.renderer import Renderer
from gpucache.recipes.chat.shapes import Message
from gpucache.sources.example import Example
from gpucache.sources.values import as_plain, is_blank

_ROLES = ("system", "user", "assistant", "tool")
# With any other key a message may be in a dialect that we translate, and that the template would misread.
_MESSAGE_KEYS = {
    "role",
    "content",
    "tool_calls",
    "tool_call_id",
    "name",
    "reasoning_content",
    "thinking",
    "weight",
}


def stock_texts(renderer: Renderer, row: Mapping[Any, Any], example: Example) -> list[str]:
    """What the template writes of the row, with its content as it is, as typed parts and as strings.

    Empty if the row is not in the shape that `apply_chat_template` takes.
    """
    messages = _stock_messages(row, example)
    if messages is None:
        return []
    variables = dict(example.variables)
    if "tools" in variables and isinstance(row.get("tools"), list):
        variables["tools"] = as_plain(row["tools"])
    try:
        texts = [renderer.render_messages(messages, variables)]
    except RowError:
        return []
    for change in (_as_parts, _as_string, _as_parts_unless_tool):
        try:
            texts.append(renderer.render_messages([change(message) for message in messages], variables))
        except RowError:
            continue
    return texts


def _stock_messages(row: Mapping[Any, Any], example: Example) -> list[Message] | None:
    messages = row.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        return None
    messages = [
        {key: value for key, value in as_plain(message).items() if _is_given(key, value)}
        for message in messages
    ]
    if len(messages) != len(example.turns) or not all(map(_is_stock, messages)):
        return None
    contents = [message.get("content") for message in messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    typed_images = sum(part["type"] == "image" for part in parts)
    return messages if typed_images == len(example.images) else None


def _is_given(key: str, value: Any) -> bool:
    return value is not None if key == "content" else not is_blank(value)


def _is_stock(message: Message) -> bool:
    if message.get("role") not in _ROLES or not message.keys() <= _MESSAGE_KEYS:
        return False
    content = message.get("content", "" if "tool_calls" in message else None)
    if not isinstance(message.get("tool_calls", []), list):
        return False
    return isinstance(content, str) or bool(
        isinstance(content, list) and content and all(map(_is_stock_part, content))
    )


def _is_stock_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    is_image = part.get("type") == "image"
    return is_image or (part.get("type") == "text" and isinstance(part.get("text"), str))


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": [{"type": "text", "text": content}]}
    if isinstance(content, list):  # without the keys that a table has given every part
        parts = [
            {key: part[key] for key in ("type", "text") if part.get(key) is not None} for part in content
        ]
        return {**message, "content": parts}
    return message


def _as_string(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return {**message, "content": "".join(part["text"] for part in content)}
    return _as_parts(message) if isinstance(content, list) else message


def _as_parts_unless_tool(message: Message) -> Message:
    return _as_string(message) if message["role"] == "tool" else _as_parts(message)
