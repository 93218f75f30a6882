"""A generation prompt's tokens, without tokenising again what it has in common with the sample."""

from collections.abc import Collection, Sequence
from typing import Any

from gpucache._memo import Memo
from gpucache.recipes.tokens import Span

_TOKENS_SEARCHED = 12  # before an answer, for a control token
_LONGEST_ENDING = 200  # characters
_ENDINGS_REMEMBERED = 256


class PromptEndings:
    """A control token is never merged with its neighbours, so what follows one can be tokenised apart."""

    def __init__(self, tokenizer: Any, control_ids: Collection[int], media_tokens: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._control_ids = control_ids
        self._media_tokens = media_tokens
        self._known = Memo[str, tuple[int, ...]](_ENDINGS_REMEMBERED)

    def find(
        self, prompt: str, text: str, ids: Sequence[int], offsets: Sequence[Span], answer_start: int
    ) -> tuple[int, tuple[int, ...]] | None:
        """How many of the sample's `ids` the prompt begins with, and its others. None if that is in doubt."""
        has_closing_token = offsets[-1][1] == 0  # that the tokenizer has added
        for place in reversed(range(max(0, answer_start - _TOKENS_SEARCHED), answer_start)):
            start, end = offsets[place]
            if has_closing_token or ids[place] not in self._control_ids or not prompt.startswith(text[:end]):
                continue
            ending = prompt[start:]
            if len(ending) > _LONGEST_ENDING or any(token in ending for token in self._media_tokens):
                return None
            rest = self._tokenised(ending)
            return (place, rest) if end > start and rest[:1] == (ids[place],) else None
        return None

    def _tokenised(self, ending: str) -> tuple[int, ...]:
        if ending not in self._known:
            self._known.keep(ending, tuple(self._tokenizer.encode(ending, add_special_tokens=False)))
        return self._known[ending]


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of what both begin with."""
    for place, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return place
    return min(len(first), len(second))
