"""Keeps the model's media tokens as text where a user has typed them."""

import re
from collections.abc import Sequence
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.chat.renderer import Renderer
from gpucache.recipes.tokens import Span
from gpucache.sources.example import Example

_BLANK = "\uf8fe"  # a character for private use


class MediaText:
    def __init__(self, tokenizer: Any, renderer: Renderer, media_tokens: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._renderer = renderer
        self._pattern = re.compile("|".join(map(re.escape, media_tokens)) or "(?!)")

    def is_in(self, example: Example) -> bool:
        if any(self._pattern.search(turn.text) for turn in example.turns):
            return True
        return self._pattern.search(example.details()) is not None

    def blanked_out(self, example: Example, text: str, *, prompting: bool = False) -> str:
        """The example's rendered `text`, with only those media tokens left that the template has written."""
        turns = [
            turn._replace(parts=tuple(self._blanked(list(turn.parts))), fields=self._blanked(turn.fields))
            for turn in example.turns
        ]
        blanked = self._renderer.render(turns, self._blanked(example.variables), prompting=prompting)
        if len(blanked) != len(text):
            raise RowError(
                "reserved token", "the template treats a media token in the text specially; reword the text"
            )
        return blanked

    def respell(
        self, text: str, blanked: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Replace each media token that has been blanked out with ordinary tokens."""
        new_ids, new_offsets = [], []
        for token, (start, end) in zip(ids, offsets, strict=True):
            literal = text[start:end]
            from_example = blanked[start:end] != literal and self._pattern.search(literal)
            for new_token in self._spell(literal, token) if from_example else [token]:
                new_ids.append(new_token)
                new_offsets.append((start, end))
        return new_ids, new_offsets

    def _blanked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda match: _BLANK * len(match[0]), value)
        if isinstance(value, list):
            return [self._blanked(each) for each in value]
        if isinstance(value, dict):
            return {key: self._blanked(each) for key, each in value.items()}
        return value

    def _spell(self, literal: str, token: int) -> list[int]:
        encode = self._tokenizer.encode
        ids: list[int] = encode(literal, add_special_tokens=False, split_special_tokens=True)
        if token in ids:  # an added token that is not marked special, which only cutting it in two can hide
            head, tail = literal[:2], literal[2:]
            ids = encode(head, add_special_tokens=False) + encode(tail, add_special_tokens=False)
        return ids
