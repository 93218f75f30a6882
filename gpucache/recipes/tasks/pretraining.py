"""Pretraining: documents end to end, cut into blocks of `max_length` at load time."""

from dataclasses import dataclass
from typing import Any

from gpucache.errors import OptionError
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut
from gpucache.recipes.tasks.padding import decoder_only_batch, padded_length
from gpucache.recipes.tasks.protocol import Packing, Task, Turns
from gpucache.recipes.tasks.supervised import cut_at
from gpucache.recipes.tokens import Sequences, Tokens
from gpucache.recipes.visions.protocol import Vision
from gpucache.sources.example import Turn

# A long document is stored in pieces, so that reading a block never checksums a whole book.
_PIECE_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Pretraining(Task):
    limits = ("max_length",)
    reads = "blocks"
    pads_to_longest = False

    pad_id: int = 0
    max_length: int = 1024

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise OptionError("max_length must be at least 2, or a block would have nothing to predict")

    def records(self, tokens: Tokens, turns: Turns) -> list[tuple[Tokens, Turns]]:
        length = len(tokens.ids)
        if length <= _PIECE_TOKENS:
            return [(tokens, turns)]
        text = "".join(turn.text for turn in turns)
        pieces: list[tuple[Tokens, Turns]] = []
        for start in range(0, length, _PIECE_TOKENS):
            end = min(start + _PIECE_TOKENS, length)
            # Each piece keeps its share of the text, though not exactly that of its tokens.
            share = text[len(text) * start // length : len(text) * end // length]
            pieces.append(
                (Tokens(tokens.ids[start:end], spans=[(0, end - start)]), (Turn("text", (share,)),))
            )
        return pieces

    @property
    def block_length(self) -> int:
        return self.max_length

    def cut(self, samples: Expansion) -> Cut:
        return cut_at(samples, self.max_length)

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        return decoder_only_batch(sequences, padded_length(length, self.max_length), self.pad_id)

    def packing(self, vision: Vision) -> Packing:
        raise OptionError("pack=True does not apply to the recipe text: its blocks are already full.")
