"""An example: what a row means, whatever container and schema it came in."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

ImageRef = str | bytes  # a path or URL as the row gives it, or the encoded image itself
Fields = Mapping[str, Any]  # of values that JSON can hold

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Arguments of `apply_chat_template` that are no variables of the template, and would change what it returns.
CALL_ARGUMENTS = frozenset(
    {
        "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages",
        "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize",
    }
)  # fmt: skip
_NO_FIELDS: Fields = {}
_LEARNED_KEYS = frozenset({"tool_calls", "content", *REASONING_KEYS})


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; "text" for a document
    parts: tuple[str | None, ...]  # None stands for the example's next image
    exempt: bool = False  # from the loss
    # The message's other keys, for the template. A `content` here is one that is not text, and overrules the
    # parts.
    fields: Fields = _NO_FIELDS

    @property
    def text(self) -> str:
        return "".join(filter(None, self.parts))

    @property
    def tool_calls(self) -> list[Any]:
        calls: list[Any] = self.fields.get("tool_calls", [])
        return calls

    @property
    def reasoning(self) -> str:
        return next((self.fields[key] for key in REASONING_KEYS if key in self.fields), "")


class Rejected(NamedTuple):
    """The worse answer of a preference pair. The example's own turns end in the chosen one."""

    prompt_turns: int  # so many of the example's come before it
    turns: tuple[Turn, ...]


class Example(NamedTuple):
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    schema: str = "messages"
    variables: Fields = _NO_FIELDS  # the row's own for the chat template, `tools` among them
    unanswered: bool = False  # its turns are only a prompt, for generation
    rejected: Rejected | None = None

    @property
    def all_turns(self) -> tuple[Turn, ...]:
        return self.turns if self.rejected is None else self.turns + self.rejected.turns

    def sides(self) -> tuple["Example", ...]:
        """With one answer each: a pair's chosen and its rejected, or else itself."""
        if self.rejected is None:
            return (self,)
        chosen = self._replace(rejected=None)
        return chosen, chosen._replace(turns=self.turns[: self.rejected.prompt_turns] + self.rejected.turns)

    def details(self, *, with_any_field: bool = False) -> str:
        """What it means beyond its roles, parts and images, as JSON. Empty for a plain example.

        A turn's fields count only if one of them is known to be learned, or `with_any_field`.
        """
        of_turns = {}
        for number, turn in enumerate(self.turns):
            if turn.exempt or (turn.fields and (with_any_field or not _LEARNED_KEYS.isdisjoint(turn.fields))):
                of_turns[number] = {"exempt": turn.exempt, "fields": turn.fields}
        rare: dict[str, Any] = {"unanswered": True} if self.unanswered else {}
        if self.rejected is not None:
            rare["rejected"] = {
                "prompt_turns": self.rejected.prompt_turns,
                "turns": [
                    {"role": turn.role, "parts": turn.parts, "exempt": turn.exempt, "fields": turn.fields}
                    for turn in self.rejected.turns
                ],
            }
        if not (of_turns or self.variables or rare):
            return ""
        return json.dumps({"turns": of_turns, "variables": self.variables, **rare})


def with_details(example: Example, details: str) -> Example:
    if not details:
        return example
    stored = json.loads(details)
    turns = list(example.turns)
    for number, of_turn in stored["turns"].items():
        turns[int(number)] = turns[int(number)]._replace(exempt=of_turn["exempt"], fields=of_turn["fields"])
    if rejected := stored.get("rejected"):
        answer = [
            Turn(turn["role"], tuple(turn["parts"]), turn["exempt"], turn["fields"])
            for turn in rejected["turns"]
        ]
        example = example._replace(rejected=Rejected(rejected["prompt_turns"], tuple(answer)))
    return example._replace(
        turns=tuple(turns), variables=stored["variables"], unanswered=stored.get("unanswered", False)
    )
