"""The examples in a cache of LLaMA-Factory's, read again as those of any other source.

Its records hold what its converters made of a row: the system prompt and the tools as the first two turns,
its own names for the roles, tool calls as text, and `<image>` where a picture goes.
"""

from collections import Counter
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.example import Example, Turn
from gpucache.sources.preferences import read_row
from gpucache.sources.source import ReadOptions

_AS_DOCUMENT = ReadOptions(wants_documents=True)
_AS_QUESTION = ReadOptions(unanswered=True)
_AS_CONVERSATION = ReadOptions()


def from_factory(stored: Example, stage: str, notes: Counter[str]) -> Example | RowError:
    if stored.schema == "text":  # a long document, which is stored as such
        return stored
    if stage == "pt":
        row, options = _document(stored), _AS_DOCUMENT
    else:
        row, options = _conversation(stored), _AS_QUESTION if stored.unanswered else _AS_CONVERSATION
    try:
        (example,) = read_row(row, options, notes).examples
    except RowError as error:
        return RowError(error.kind, error.detail)
    # Reading has made plain text of the references.
    images = {str(image): image for image in stored.images}
    if not images.keys() >= set(example.images):
        return RowError("malformed row", "its text names an image that the cache lacks; build from its file")
    return example._replace(images=tuple(images[str(image)] for image in example.images))


def _document(stored: Example) -> dict[str, Any]:
    _, _, document, *_ = stored.turns
    return {"text": document.text}


def _conversation(stored: Example) -> dict[str, Any]:
    system, tools, *turns = stored.turns
    messages = [_message(turn) for turn in turns]
    row = {"messages": messages, "system": system.text, "tools": tools.text, "images": stored.images}
    if stored.rejected is not None:
        row["chosen"] = [messages.pop()]
        row["rejected"] = [_message(turn) for turn in stored.rejected.turns]
    return row


def _message(turn: Turn) -> dict[str, str]:
    # Elsewhere "function" is the role of a tool's result.
    return {"role": "function_call" if turn.role == "function" else turn.role, "content": turn.text}
