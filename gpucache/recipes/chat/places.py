"""Where each turn's own text lies in a rendered conversation.

Searching for the text would be fooled by an answer that repeats its prompt. So the conversation is rendered
again with marks in it, and their places count only if the text is the same once they are taken out.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpucache._memo import Memo
from gpucache.errors import RowError
from gpucache.recipes.chat.renderer import Renderer
from gpucache.recipes.chat.shapes import SHAPES_REMEMBERED, Shape, plain_shape
from gpucache.sources.example import Example, Turn

_NONCHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # which Unicode keeps for such uses
_TAG_OR_WORD = re.compile(r"<[^<>]*>|/\w+|(\w+)")


class Places(NamedTuple):
    """By turn. One that has no text, or that the template leaves out, is in neither."""

    starts: dict[int, int]  # not for answers, whose beginning a template may take apart
    ends: dict[int, int]


class _Skeleton(NamedTuple):
    """What the template writes of one shape of conversation: a frame, a text, a frame, and so on."""

    frames: list[str]
    texts: list[tuple[int, int]]  # the number of a turn, and of its part


class PlaceFinder:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._skeletons = Memo[Shape, _Skeleton](SHAPES_REMEMBERED)

    def find(self, example: Example, text: str) -> Places:
        places = (
            self._from_skeleton(example, text)
            or self._from_marks(example, text, _edges)
            # A template may ask how a text begins or ends, as for `<tool_response>` and `/nothink`.
            or self._from_marks(example, text, _inside_words)
        )
        if places is None:
            detail = "the turns cannot be told apart in what it writes; give another --chat-template"
            raise RowError("template rewrites turns", detail)
        return places

    def _from_skeleton(self, example: Example, text: str) -> Places | None:
        """Spares most rows the second rendering: their texts only fill gaps that are already known."""
        turns = example.turns
        if (shape := plain_shape(turns, example.variables)) is None:
            return None
        skeleton = self._skeleton(turns, shape)
        places = Places({}, {})
        pieces = [skeleton.frames[0]]
        length = len(skeleton.frames[0])
        for (number, part), frame in zip(skeleton.texts, skeleton.frames[1:], strict=True):
            own_text = turns[number].parts[part] or ""
            if turns[number].role != "assistant":
                places.starts.setdefault(number, length)
            places.ends[number] = length + len(own_text)
            pieces += own_text, frame
            length += len(own_text) + len(frame)
        return places if "".join(pieces) == text else None

    def _skeleton(self, turns: Sequence[Turn], shape: Shape) -> _Skeleton:
        if shape not in self._skeletons:
            self._skeletons.keep(shape, self._render_skeleton(turns))
        return self._skeletons[shape]

    def _render_skeleton(self, turns: Sequence[Turn]) -> _Skeleton:
        fence = _NONCHARACTERS[0]
        numbered = []
        for number, turn in enumerate(turns):
            parts = [text and f"{fence}{number},{part}{fence}" for part, text in enumerate(turn.parts)]
            numbered.append(Turn(turn.role, tuple(parts)))
        pieces = re.split(f"{fence}([0-9]+),([0-9]+){fence}", self._render(numbered, Example(())))
        texts = [(int(number), int(part)) for number, part in zip(pieces[1::3], pieces[2::3], strict=True)]
        return _Skeleton(pieces[::3], texts)

    def _from_marks(
        self, example: Example, text: str, choose: Callable[[str], tuple[int, int]]
    ) -> Places | None:
        """`choose` says where in a text its two marks go."""
        fence = next((character for character in _NONCHARACTERS if character not in text), "\0")
        marked = [
            _marked(turn, f"{fence}{number}", fence, choose) for number, turn in enumerate(example.turns)
        ]
        rendered = self._render([each.turn for each in marked], example)
        pieces = re.split(f"{fence}([0-9]+)([(.)]){fence}", rendered)
        if "".join(pieces[::3]) != text:
            return None
        places = Places({}, {})
        length = 0
        for before, digits, side in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            length += len(before)
            number = int(digits)
            if side in "(.":
                places.starts.setdefault(number, length)
            if side in ".)":
                rest = marked[number].after_last_mark
                places.ends[number] = length + shared_length(rest, text, length)
        return places

    def _render(self, turns: Sequence[Turn], example: Example) -> str:
        try:
            return self._renderer.render(turns, example.variables)
        except RowError:
            return ""


class _Marked(NamedTuple):
    turn: Turn
    after_last_mark: str = ""


def _marked(turn: Turn, label: str, fence: str, choose: Callable[[str], tuple[int, int]]) -> _Marked:
    """With "(" where its text begins and ")" where it ends. Content that is an object gets a "." for both."""
    content = turn.fields.get("content")
    if isinstance(content, dict) and content and choose is _edges:
        (first_key, value), *others = content.items()
        content = dict([(f"{first_key}{label}.{fence}", value), *others])
        turn = turn._replace(fields={**turn.fields, "content": content})

    texts = {part: text for part, text in enumerate(turn.parts) if text and not text.isspace()}
    if not texts:
        return _Marked(turn)
    first, last = min(texts), max(texts)
    start, _ = choose(texts[first])
    _, end = choose(texts[last])
    after_last_mark = texts[last][end:]
    texts[last] = f"{texts[last][:end]}{label}){fence}{after_last_mark}"
    if turn.role != "assistant":
        texts[first] = f"{texts[first][:start]}{label}({fence}{texts[first][start:]}"
    parts = tuple(texts.get(part, text) for part, text in enumerate(turn.parts))
    return _Marked(turn._replace(parts=parts), after_last_mark)


def _edges(text: str) -> tuple[int, int]:
    """Inside the white space, which many templates trim."""
    return len(text) - len(text.lstrip()), len(text.rstrip())


def _inside_words(text: str) -> tuple[int, int]:
    words = [match for match in _TAG_OR_WORD.finditer(text) if match[1]]
    return (words[0].end(), words[-1].end()) if words else _edges(text)


def shared_length(wanted: str, text: str, start: int) -> int:
    """How much of `wanted` the text has from `start` on."""
    return len(os.path.commonprefix([wanted, text[start : start + len(wanted)]]))  # noqa: RUF071
