"""Encoder-decoder models such as T5."""

from collections import Counter
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.encoders.protocol import Encoder, Encoding
from gpucache.recipes.encoders.turns import ADDED_STOP_NOTE, single_exchange
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example, Turn


class Seq2SeqEncoder(Encoder):
    """The source followed by the target, which is the one span."""

    def __init__(self, tokenizer: Any) -> None:
        self.processor = tokenizer
        self.added_stop: int | None = None
        if tokenizer(text_target="a")["input_ids"][-1] == self._last_of_text():
            self.added_stop = getattr(tokenizer, "eos_token_id", None)

    def count_closing_tokens(self) -> int:
        """The special tokens that the tokenizer puts after a text."""
        return int(self.processor.encode("a")[::-1].index(self._last_of_text()))

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        source = self._source(example)
        target = self.processor(text_target=example.turns[-1].text)["input_ids"]
        if self.added_stop is not None:
            target = [*target, self.added_stop]
            notes[ADDED_STOP_NOTE.format(self.processor.eos_token)] += 1
        return Tokens([*source, *target], spans=[(len(source), len(source) + len(target))])

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        source = self._source(example._replace(turns=(*example.turns, Turn("assistant", ()))))
        return Encoding(Tokens(source, spans=[(len(source), len(source))]))

    def _source(self, example: Example) -> list[int]:
        if example.images:
            raise RowError("unexpected image", "seq2seq takes none; use a vision-language model")
        prompt, _ = single_exchange(example, "seq2seq")
        source: list[int] = self.processor(prompt)["input_ids"]
        if not source:
            raise RowError("empty prompt", "the encoder needs one; fill it in or remove the row")
        return source

    def _last_of_text(self) -> int:
        return int(self.processor.encode("a", add_special_tokens=False)[-1])
