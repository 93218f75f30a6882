"""The characters of a rendered conversation that the assistant must generate, in one pass over its turns."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpucache._memo import Memo
from gpucache.errors import RowError
from gpucache.recipes.chat import probes
from gpucache.recipes.chat.frames import Ending, Frames, Opening
from gpucache.recipes.chat.places import Places, shared_length
from gpucache.recipes.chat.renderer import Renderer
from gpucache.sources.example import Example, Turn

_PROMPTS_REMEMBERED = 256
_END_OF_REASONING = "</think>"


class Answer(NamedTuple):
    turn: int
    start: int
    text_end: int  # of the assistant's own text or calls, if no stop follows them
    end: int
    has_stop: bool


class AnswerFinder:
    def __init__(self, renderer: Renderer, frames: Frames) -> None:
        self._renderer = renderer
        self._frames = frames
        self._prompts = Memo[tuple[str, str], str](_PROMPTS_REMEMBERED)

    def find(self, example: Example, text: str, places: Places) -> Iterator[Answer]:
        """One for each assistant turn, supervised or not."""
        turns = example.turns
        written = [n for n, turn in enumerate(turns) if turn.role != "tool" or self._frames.writes_results]
        limits = _limits(turns, written, places, len(text))
        # A text may have been moved: the system's into a later turn, or a call's behind its result.
        ends = {n: end for n, end in places.ends.items() if n in limits and end <= limits[n]}
        places = Places(places.starts, ends)
        own_prompt = self._own_prompt(example)
        cursor = 0  # all before it belongs to earlier turns
        for previous, number, following in zip([None, *written], written, [*written[1:], None], strict=False):
            turn = turns[number]
            if turn.role != "assistant":
                cursor = max(cursor, places.ends.get(number, 0))
                continue
            previous_role = "assistant" if previous is None else turns[previous].role
            opening = self._opening(previous_role, own_prompt)
            start = _start(text, opening, cursor, places.ends.get(number, limits[number]))
            if start is None:
                goes_on = previous_role != "user"  # as part of the turn before it
                start = cursor if goes_on else _start_of_own_text(text, turn, places.ends.get(number))
            usual = self._opening("user", own_prompt)
            if opening != usual and text.startswith(usual.header, start):  # a header that no prompt showed
                start = _start(text, usual, start, len(text)) or start
            next_role = None if following is None else turns[following].role
            answer = self._answer(
                number, turn, next_role, _Room(text, start, limits[number], places, following)
            )
            cursor = answer.end
            yield answer

    def _opening(self, previous_role: str, own_prompt: str) -> Opening:
        opening = self._frames.opening(previous_role)
        if own_prompt and opening == self._frames.opening("user"):
            return opening._replace(prompt=own_prompt)
        return opening

    def _own_prompt(self, example: Example) -> str:
        """The generation prompt, if the row may change it: `/no_think` from the system does in some."""
        system = [turn for turn in example.turns[:1] if turn.role == "system"]
        if not system and not example.variables:
            return ""
        key = "".join(turn.text for turn in system), json.dumps(example.variables)
        if key not in self._prompts:
            prompted = self._renderer.render([*system, probes.USER], example.variables, prompting=True)
            _, _, after_user = prompted.rpartition(probes.STAND_INS["user"])
            _, header, rest = after_user.partition(self._frames.opening("user").header or "\0")
            self._prompts.keep(key, header + rest)
        return self._prompts[key]

    def _answer(self, number: int, turn: Turn, next_role: str | None, room: "_Room") -> Answer:
        is_call = bool(turn.tool_calls) and self._frames.writes_calls
        ending = self._frames.ending(is_call=is_call, next_role=next_role)
        text = room.text
        text_end = max(room.start, room.places.ends.get(number, 0))
        if next_role is None and not ending.stop:
            if self._frames.writes_last_stop:
                return Answer(number, room.start, text_end, len(text.rstrip(" ")), has_stop=True)
            return Answer(number, room.start, len(text.rstrip()), len(text), has_stop=False)

        # Calls and reasoning can hold the template's own tokens, and no mark shows where they end.
        has_unmarked_end = is_call or number not in room.places.ends
        if not ending.stop and next_role == "assistant" and self._frames.writes_last_stop:
            detail = "it joins answers that follow one another; join them in the row"
            raise RowError("template rewrites turns", detail)
        if not ending.stop:
            if has_unmarked_end:
                text_end = max(text_end, room.before_next_turn(ending.trailing + ending.following, text_end))
            end = text_end + shared_length(ending.trailing, text, text_end)
            return Answer(number, room.start, text_end, end, has_stop=False)

        for each in (ending, self._frames.ending(is_call=False, next_role="user")):
            after_stop = room.after_stop(each, text_end, from_next_turn=has_unmarked_end)
            if after_stop is not None:
                return Answer(number, room.start, text_end, after_stop, has_stop=True)
        detail = (
            f"the end of turn {number + 1} cannot be found in what it writes; give another --chat-template"
        )
        raise RowError("template rewrites turns", detail)


class _Room(NamedTuple):
    """The stretch of the text that an answer lies in."""

    text: str
    start: int
    limit: int
    places: Places
    next_turn: int | None

    def after_stop(self, ending: Ending, start: int, *, from_next_turn: bool) -> int | None:
        if not ending.stop:
            return None
        if from_next_turn:
            place = self.before_next_turn(ending.stop + ending.trailing + ending.following, start)
            if place < 0:
                place = self.before_next_turn(ending.stop, start)
        else:
            place = self.text.find(ending.stop, start, self.limit)
        if place < 0:
            return None
        end = place + len(ending.stop)
        return end + shared_length(ending.trailing, self.text, end)

    def before_next_turn(self, wanted: str, start: int) -> int:
        """Backwards from the next turn's text if its place is known, and otherwise forwards. -1 if absent."""
        if self.next_turn is None or self.next_turn in self.places.starts:
            return self.text.rfind(wanted, start, self.limit)
        return self.text.find(wanted, start, self.limit)


def _start(text: str, opening: Opening, cursor: int, limit: int) -> int | None:
    place = text.find(opening.header, cursor, limit)
    if place < 0:
        return None
    if text.startswith(opening.prompt, place):
        start = place + len(opening.prompt)
        # Around empty reasoning, tokenizers join two newlines into a token that the prompt does not end with.
        return start + 1 if text.startswith(f"\n\n{_END_OF_REASONING}", start - 1) else start
    start = place + len(opening.header)
    # With nothing to close, it is how DeepSeek and GLM prompt for an answer without reasoning.
    return start + len(_END_OF_REASONING) if text.startswith(_END_OF_REASONING, start) else start


def _start_of_own_text(text: str, turn: Turn, end: int | None) -> int:
    """For a header that is another in each turn, as when it holds the turn's number."""
    if end is not None and not turn.fields:
        for own_text in (turn.text, turn.text.strip()):
            if text.endswith(own_text, 0, end):
                return end - len(own_text)
    detail = "the start of an answer cannot be found in what it writes; give another --chat-template"
    raise RowError("template rewrites turns", detail)


def _limits(turns: Sequence[Turn], written: Sequence[int], places: Places, length: int) -> dict[int, int]:
    """For each turn, the first known place that belongs to a later one."""
    limits = {}
    limit = length
    for number in reversed(written):
        limits[number] = limit
        if turns[number].role != "system":  # which a template may move anywhere
            limit = min(limit, places.starts.get(number, places.ends.get(number, limit)))
    return limits
