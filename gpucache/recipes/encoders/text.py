"""Documents for pretraining."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucache.errors import ModelError, RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import MOST_CHARACTERS
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.settings import Settings

_PIECE_CHARACTERS = 1_000_000
_SEAM_CONTEXT = 2000
_SEAMS_TRIED = 20
_WORD_EDGE = re.compile(r"\b")


class TextEncoder(Encoder):
    """A document and the end token, all supervised."""

    takes_any_length = True

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise ModelError(
                "The recipe text joins documents with the end token. Set the tokenizer's eos_token."
            )
        self.processor = tokenizer
        self._eos_id = tokenizer.eos_token_id

    def settings(self) -> Settings:
        return {"eos_id": self._eos_id}

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        if example.schema != "text":
            raise RowError("not a document", "the recipe text takes only a text column; use --recipe chat")
        text = example.turns[0].text
        if len(text) <= _PIECE_CHARACTERS:
            ids = [*self._encode(text), self._eos_id]
            return Tokens(ids, spans=[(0, len(ids))])
        pieces = [np.array(self._encode(piece), np.uint32) for piece in self._pieces(text)]
        joined = np.concatenate([*pieces, np.array([self._eos_id], np.uint32)])
        return Tokens(joined, spans=[(0, len(joined))])

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.processor.encode(text, add_special_tokens=False)
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        """A tokenizer's memory grows with the text, so it is cut where that changes no token."""
        start = 0
        while len(text) - start > _PIECE_CHARACTERS:
            seam = self._seam_after(text, start + _PIECE_CHARACTERS)
            if seam is None:
                break
            yield text[start:seam]
            start = seam
        if len(text) - start > MOST_CHARACTERS:
            detail = (
                f"it cannot be cut into pieces of under {MOST_CHARACTERS:,} characters; divide it into rows"
            )
            raise RowError("too long to tokenise", detail)
        yield text[start:]

    def _seam_after(self, text: str, start: int) -> int | None:
        edges = (match.start() for match in _WORD_EDGE.finditer(text, start, start + _SEAM_CONTEXT))
        for seam in [*itertools.islice(edges, _SEAMS_TRIED), start]:
            left, right = text[seam - _SEAM_CONTEXT : seam], text[seam : seam + _SEAM_CONTEXT]
            if self._encode(left) + self._encode(right) == self._encode(left + right):
                return seam
        return None
