"""Encoder-decoder models such as T5."""

from collections import Counter
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import ADDED_STOP_NOTE, single_exchange
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example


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
        if example.images:
            raise RowError("unexpected image", "seq2seq takes none; use a vision-language model")
        prompt, response = single_exchange(example, "seq2seq")
        source = self.processor(prompt)["input_ids"]
        target = self.processor(text_target=response)["input_ids"]
        if not source:
            raise RowError("empty prompt", "the encoder needs one; fill it in or remove the row")
        if self.added_stop is not None:
            target = [*target, self.added_stop]
            notes[ADDED_STOP_NOTE.format(self.processor.eos_token)] += 1
        return Tokens([*source, *target], spans=[(len(source), len(source) + len(target))])

    def _last_of_text(self) -> int:
        return int(self.processor.encode("a", add_special_tokens=False)[-1])
