"""A short way for the commonest rows: plain texts, and keys that cannot matter.

`schemas.py` has the rules, and a test holds this to them. Anything unusual is left to it.
"""

from collections.abc import Mapping
from typing import Any

from gpucache.sources.evidence import is_surely_harmless
from gpucache.sources.example import Example, Turn
from gpucache.sources.image_values import as_images
from gpucache.sources.keys import Layout
from gpucache.sources.markers import place_images, resolve_markers
from gpucache.sources.messages import ROLE_OF
from gpucache.sources.source import ReadOptions
from gpucache.sources.values import as_text

_PLAIN_FIELDS = frozenset({"messages", "prompt", "response", "input", "image"})
_LIKE_JSON = ("[", "{")


def plain_example(row: Mapping[Any, Any], layout: Layout, options: ReadOptions) -> Example | None:
    read = layout.read
    if not layout.is_settled or not _PLAIN_FIELDS.issuperset(read) or options.prompt or options.response:
        return None
    for key in layout.unread:
        if not is_surely_harmless(key, row[key]):
            return None
    images = as_images(row[read["image"]]) if "image" in read else ()
    has_prompt_and_response = layout.schema == "pair" and "prompt" in read and "response" in read
    if layout.schema == "messages":
        turns = _conversation(row[read["messages"]])
    elif has_prompt_and_response and "answers" not in layout.candidates:
        more = row[read["input"]] if "input" in read else ""
        turns = _exchange(row[read["prompt"]], more, row[read["response"]])
    else:
        return None
    if turns is None or bytes in map(type, images):  # a column of embedded images is not kept
        return None

    if not images and not any("<" in (turn.parts[0] or "") for turn in turns):
        return Example(tuple(turns), (), layout.example_schema)
    turns, images = resolve_markers(turns, images)
    if len(images) > options.max_images:
        return None
    return Example(place_images(turns, len(images)), images, layout.example_schema)


def _conversation(messages: Any) -> list[Turn] | None:
    if type(messages) is not list:
        return None
    turns = []
    for message in messages:
        if type(message) is not dict or len(message) != 2:
            return None
        name = message.get("role") or message.get("from")
        text = message.get("content") or message.get("value")
        role = ROLE_OF.get(name) if type(name) is str else None
        if role is None or type(text) is not str or text.isspace():
            return None
        turns.append(Turn(role, (text if text.isascii() else as_text(text, "content"),)))
    return turns if turns and turns[-1].role == "assistant" else None


def _exchange(prompt: Any, more: Any, answer: Any) -> list[Turn] | None:
    if not (type(prompt) is type(more) is type(answer) is str) or not prompt or not answer.strip():
        return None
    if prompt.startswith(_LIKE_JSON) or answer.startswith(_LIKE_JSON):
        return None
    if more:
        prompt = f"{prompt}\n{more}"
    if not (prompt.isascii() and answer.isascii()):
        prompt, answer = as_text(prompt, "prompt"), as_text(answer, "response")
    return [Turn("user", (prompt,)), Turn("assistant", (answer,))]
