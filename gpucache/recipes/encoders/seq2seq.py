"""Encoder-decoder models such as T5."""

from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import single_exchange
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example


class Seq2SeqEncoder(Encoder):
    """The source followed by the target, which is the one span."""

    def __init__(self, tokenizer: Any) -> None:
        self.processor = tokenizer

    def count_closing_tokens(self) -> int:
        """The special tokens that the tokenizer puts after a text."""
        with_special = self.processor.encode("a")
        last_of_text = self.processor.encode("a", add_special_tokens=False)[-1]
        return int(with_special[::-1].index(last_of_text))

    def encode(self, example: Example) -> Tokens:
        if example.images:
            raise RowError("unexpected image", "seq2seq takes none; use a vision-language model")
        prompt, response = single_exchange(example, "seq2seq")
        source = self.processor(prompt)["input_ids"]
        target = self.processor(text_target=response)["input_ids"]
        if not source:
            raise RowError("empty prompt", "the encoder needs one; fill it in or remove the row")
        return Tokens([*source, *target], spans=[(len(source), len(source) + len(target))])
