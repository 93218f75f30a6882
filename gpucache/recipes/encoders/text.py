"""Documents for pretraining."""

from collections import Counter
from typing import Any

from gpucache.errors import ModelError, RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.settings import Settings


class TextEncoder(Encoder):
    """A document and the end token, all supervised."""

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
        ids = self.processor.encode(example.turns[0].text, add_special_tokens=False)
        ids.append(self._eos_id)
        return Tokens(ids, spans=[(0, len(ids))])
