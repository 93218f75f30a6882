"""What a template writes around an answer, learned once from made-up conversations.

Nothing here assumes that a conversation begins as its first turns alone do. Only the stretches between two
turns' texts are compared.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gpucache.recipes.chat import probes
from gpucache.recipes.chat.renderer import Renderer
from gpucache.sources.example import Turn

_ANSWER = probes.STAND_INS["assistant"]
_FOLLOWERS = {
    "user": (probes.OTHER_USER, probes.OTHER_ANSWER),
    "tool": (probes.RESULT, probes.OTHER_ANSWER),
    "assistant": (probes.OTHER_ANSWER,),
    "system": (probes.OPENING, probes.OTHER_USER),
}
# Texts are compared in whole pieces, so that `<think>` and `</think>` have no `<` in common.
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_LAST_TAG = re.compile(r"<(\w+)>\s*\Z")


class Opening(NamedTuple):
    """What comes before an answer, and is not the assistant's to generate."""

    header: str  # every answer has this
    prompt: str  # the generation prompt from the header on. It may go further, as into `<think>`


class Ending(NamedTuple):
    """What comes after an answer."""

    stop: str = ""  # the token that ends it, if the template writes one
    trailing: str = ""  # what still belongs to the answer, after the stop or else after its text
    following: str = ""  # from there to the next turn's text


class Frames:
    def __init__(self, renderer: Renderer, control_tokens: Collection[str]) -> None:
        self._renderer = renderer
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._openings: dict[str, Opening] = {}
        self._writes_kind: dict[type, bool] = {}
        self._endings: dict[tuple[bool, str | None], Ending] = {}

        self.writes_calls = probes.ARGUMENT in renderer.probe([probes.USER, probes.CALL])
        self.writes_results = probes.STAND_INS["tool"] in renderer.probe(probes.ENDING_WITH["tool"])
        self._after_last = self._after(_ANSWER, [probes.USER, probes.ANSWER])
        self.writes_last_stop = self._control.search(self._after_last) is not None
        # Some write the generation prompt whether it is asked for or not.
        prompt = self._after(probes.STAND_INS["user"], [probes.USER], prompting=True)
        self._always_prompts = len(self._control.findall(prompt)) > 1 and self._after_last.endswith(prompt)

    def opening(self, previous_role: str) -> Opening:
        role = "tool" if previous_role == "tool" else "user"
        if role not in self._openings:
            self._openings[role] = self._learn_opening(role)
        return self._openings[role]

    def ending(self, *, is_call: bool, next_role: str | None) -> Ending:
        """With no next role, an empty ending means that the answer runs to the end of the text."""
        key = is_call, next_role
        if key not in self._endings:
            self._endings[key] = self._learn_ending(is_call, next_role)
        return self._endings[key]

    def writes_result(self, content: Any) -> bool:
        """Some write only text, and for an object or a list nothing."""
        kind = type(content)
        if kind not in self._writes_kind:
            stand_in = probes.STAND_INS["tool"]
            of_kinds: dict[type, Any] = {dict: {"x": stand_in}, list: [{"x": stand_in}]}
            data = of_kinds.get(kind, probes.NUMBER)
            result = probes.RESULT._replace(fields={**probes.RESULT.fields, "content": data})
            text = self._renderer.probe([probes.USER, probes.CALL, result])
            self._writes_kind[kind] = any(
                sign in text for sign in (stand_in, ascii(stand_in), str(probes.NUMBER))
            )
        return self._writes_kind[kind]

    def stops_at_next_role(self) -> str:
        """The token that opens a user's turn, if that is all that ends an answer before it."""
        return "" if self.writes_last_stop else self.ending(is_call=False, next_role="user").stop

    def _learn_opening(self, role: str) -> Opening:
        context, stand_in = probes.ENDING_WITH[role], probes.STAND_INS[role]
        prompted = self._after(stand_in, context, prompting=True)
        closing = _shared_start(prompted, self._after(stand_in, context))
        continuations = [
            [probes.ANSWER],
            [probes.ANSWER, *_FOLLOWERS["user"]],
            [probes.REASONED_ANSWER],
            *([[probes.CALL]] if self.writes_calls else []),
        ]
        shared = prompted
        for continuation in continuations:
            if between := self._after(stand_in, [*context, *continuation]):
                shared = _shared_start(shared, between)
        # A tag that the answer must close is the answer's, unless the whole prompt matches.
        last_tag = _LAST_TAG.search(shared)
        after_thought = self._after(probes.THOUGHT, [*context, probes.REASONED_ANSWER])
        if last_tag and f"</{last_tag[1]}>" in after_thought:
            shared = shared[: last_tag.start()]

        start = len(closing)
        if not shared[start:].strip():  # it has no header, so the other turn's closing serves as one
            controls = list(self._control.finditer(shared))
            start = controls[-1].start() if controls else 0
        return Opening(header=shared[start:].lstrip(), prompt=prompted[start:].lstrip())

    def _learn_ending(self, is_call: bool, next_role: str | None) -> Ending:
        if next_role is None and not self._always_prompts:
            return Ending()
        answer, stand_in = (probes.CALL, probes.ARGUMENT) if is_call else (probes.ANSWER, _ANSWER)
        at_the_end = self._after(stand_in, [probes.USER, answer])
        between = at_the_end
        if next_role is not None:
            between = self._after(stand_in, [probes.USER, answer, *_FOLLOWERS[next_role]])
        if not between and next_role not in ("user", None):  # the made-up turns were refused
            return self.ending(is_call=is_call, next_role="user")._replace(following="")

        closing = _shared_start(at_the_end, between)
        stop = self._stop_in(between, closing, next_role, is_whole=closing == at_the_end)
        if stop is None:
            return Ending("", closing, between[len(closing) :])
        rest = between[stop.end() :]
        trailing = rest[: len(rest) - len(rest.lstrip("\n"))] if self.writes_last_stop else ""
        return Ending(stop[0], trailing, rest[len(trailing) :])

    def _stop_in(
        self, between: str, closing: str, next_role: str | None, *, is_whole: bool
    ) -> re.Match[str] | None:
        """`closing` is the start of `between` that the last answer has too; `is_whole`, if it has no more."""
        if self._always_prompts:
            return self._control.search(between)
        controls = list(self._control.finditer(closing))
        if controls and self.writes_last_stop and (is_whole or self._closes_every_answer_alike()):
            return controls[-1]
        # An earlier answer has a stop of its own, or the next role's token is one.
        stop = self._control.search(between, len(closing))
        if stop is None or between[len(closing) : stop.start()].strip():
            return None
        return stop if self.writes_last_stop or next_role != "assistant" else None

    def _closes_every_answer_alike(self) -> bool:
        between = self._after(_ANSWER, [probes.USER, probes.ANSWER, *_FOLLOWERS["user"]])
        return self._control.search(_shared_start(self._after_last, between)) is not None

    def _after(self, stand_in: str, turns: Sequence[Turn], *, prompting: bool = False) -> str:
        """What the template writes from this stand-in to the next, or to the end."""
        _, found, rest = self._renderer.probe(turns, prompting=prompting).rpartition(stand_in)
        return re.split(probes.ANY_STAND_IN, rest, maxsplit=1)[0] if found else ""


def _shared_start(first: str, second: str) -> str:
    shared = []
    for piece, other in zip(_PIECE.findall(first), _PIECE.findall(second), strict=False):
        if piece != other:
            break
        shared.append(piece)
    return "".join(shared)
