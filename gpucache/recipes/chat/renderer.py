"""From turns to the text that a chat template writes of them, as the stock call gives it."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.chat import probes
from gpucache.recipes.chat.shapes import Message, plain_shape
from gpucache.recipes.chat.shortcut import Shortcut
from gpucache.recipes.processors import has_images
from gpucache.sources.example import Fields, Turn


class Renderer:
    def __init__(self, processor: Any, options: Fields) -> None:
        self._processor = processor
        self._options = options
        self._shortcut = Shortcut(processor, options)
        # Processors' templates usually want a list of typed parts, and tokenizers' a string.
        self._wants_parts = dict.fromkeys(probes.ENDING_WITH, has_images(processor))
        for role in probes.ENDING_WITH:
            self._choose_form(role)

    def render(self, turns: Sequence[Turn], variables: Fields, *, prompting: bool = False) -> str:
        messages = self.messages(turns)
        stock = functools.partial(self.render_messages, messages, variables, prompting=prompting)
        if shape := plain_shape(turns, variables):
            return self._shortcut.render(messages, shape, prompting, stock)
        try:
            return stock()
        except RowError:
            if not any(turn.tool_calls or "content" in turn.fields for turn in turns):
                raise
        # Templates disagree on whether content may be other than text, and on whether a call's arguments are
        # an object or JSON text. A row is put into another form only if its own is refused.
        messages = [
            {**message, "content": self._content(turn)} for message, turn in zip(messages, turns, strict=True)
        ]
        try:
            return self.render_messages(messages, variables, prompting=prompting)
        except RowError:
            messages = [_with_arguments_in_other_form(message) for message in messages]
        return self.render_messages(messages, variables, prompting=prompting)

    def render_messages(self, messages: list[Message], variables: Fields, *, prompting: bool = False) -> str:
        """Always by the stock call."""
        try:
            text = self._processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting, **{**self._options, **variables}
            )
        except Exception as error:  # a template is anyone's code
            detail = f"{error}; change the row to suit it, or give another --chat-template"
            raise RowError("refused by the chat template", detail) from None
        return str(text)

    def probe(self, turns: Sequence[Turn], *, prompting: bool = False) -> str:
        """The text of made-up turns, or "" if the template refuses them."""
        variables = {"tools": [probes.TOOL]} if any(turn.tool_calls for turn in turns) else {}
        for opening in ((), (probes.OPENING,)):
            try:
                return self.render([*opening, *turns], variables, prompting=prompting)
            except RowError:
                continue
        return ""

    def messages(self, turns: Sequence[Turn]) -> list[Message]:
        messages = []
        for turn in turns:
            message = {"role": turn.role, "content": self._content(turn), **turn.fields}
            if message["content"] is None:
                del message["content"]
            messages.append(message)
        return messages

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if not self._wants_parts.get(turn.role) and None not in turn.parts:
            return turn.text
        return [
            {"type": "image"} if part is None else {"type": "text", "text": part}
            for part in turn.parts or ("",)
        ]

    def _choose_form(self, role: str) -> None:
        """Leaves the usual form of content unless only the other one comes out as text."""
        if self._writes_as_text(role):
            return
        self._wants_parts[role] = not self._wants_parts[role]
        if not self._writes_as_text(role):
            self._wants_parts[role] = not self._wants_parts[role]

    def _writes_as_text(self, role: str) -> bool:
        before, found, _ = self.probe(probes.ENDING_WITH[role]).partition(probes.STAND_INS[role])
        is_list_printed = before.endswith(('"text": "', "'text': '"))
        return bool(found) and not is_list_printed


def _with_arguments_in_other_form(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        if isinstance(call.get("function"), dict):
            calls.append({**call, "function": _in_other_form(call["function"])})
        else:
            calls.append(_in_other_form(call))
    return {**message, "tool_calls": calls}


def _in_other_form(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    if not isinstance(arguments, str):
        return {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}
    try:
        return {**function, "arguments": json.loads(arguments)}
    except ValueError:
        return function
