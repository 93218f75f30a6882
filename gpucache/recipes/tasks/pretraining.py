"""Pretraining: documents joined by the end token, and cut into blocks of `max_length` at load time."""

from dataclasses import dataclass
from typing import Any

from gpucache._numbers import Ints
from gpucache.errors import ModelError, OptionError, RowError
from gpucache.recipes.recipe import Recipe, Segment, Tokens, pad_id_of
from gpucache.sources.example import Example

# A long document is stored in pieces, so that reading a block never checksums a whole book.
PIECE_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Text(Recipe):
    name = "text"

    eos_id: int
    max_length: int = 1024

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> "Text":
        if tokenizer.eos_token_id is None:
            raise ModelError(
                "The recipe text joins documents with the end token. Set the tokenizer's eos_token."
            )
        return cls(processor=tokenizer, pad_id=pad_id_of(tokenizer), eos_id=tokenizer.eos_token_id)

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise OptionError("max_length must be at least 2, or a block would have nothing to predict")

    def encode(self, example: Example) -> Tokens:
        if example.schema != "text":
            raise RowError("not a document", "the recipe text takes only a text column; use --recipe chat")
        ids = self.processor.encode(example.turns[0].text, add_special_tokens=False)
        ids.append(self.eos_id)
        return Tokens(ids, spans=[(0, len(ids))])

    def block(self, ids: Ints) -> Segment:
        return Segment(ids, ids.copy())

    def require_packable(self) -> None:
        raise OptionError("pack=True does not apply to the recipe text: its blocks are already full.")
