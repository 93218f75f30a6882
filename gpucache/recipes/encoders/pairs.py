"""Preference pairs, by way of an encoder that takes one answer at a time."""

from collections import Counter

from gpucache.errors import RowError
from gpucache.recipes.chat.prompts import shared_start
from gpucache.recipes.encoders.protocol import Encoder, Encoding
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.pairs import spans_of_pair
from gpucache.store.settings import Settings


class PairEncoder(Encoder):
    takes_pairs = True

    def __init__(self, of_each_answer: Encoder) -> None:
        self._each = of_each_answer
        self.processor = of_each_answer.processor
        self.version = of_each_answer.version
        self.uses_template = of_each_answer.uses_template
        self.takes_details = of_each_answer.takes_details
        self.takes_any_length = of_each_answer.takes_any_length
        self.stays_text = of_each_answer.stays_text

    def settings(self) -> Settings:
        return self._each.settings()

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        return self.encode_with_prompt(example, notes).tokens

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        """The chosen side comes first in the record, and so its generation prompt holds for the pair."""
        chosen, rejected = example.sides()
        tokens, prompt = self._each.encode_with_prompt(chosen, notes)
        return Encoding(joined(tokens, self._each.encode(rejected, notes)), prompt)


def joined(chosen: Tokens, rejected: Tokens) -> Tokens:
    """What both begin with is stored once, up to the first token that either learns."""
    chosen_ids, rejected_ids = list(chosen.ids), list(rejected.ids)
    if not chosen.spans or not rejected.spans:
        raise RowError("nothing to learn from", "an answer of the pair has no tokens; remove the row")
    shared = min(shared_start(chosen_ids, rejected_ids), chosen.spans[0][0], rejected.spans[0][0])
    if any(slot >= shared for slot in (*chosen.slots, *rejected.slots)):
        detail = "it writes the pair's prompt in two ways; give another --chat-template"
        raise RowError("refused by the chat template", detail)
    spans = spans_of_pair(shared, len(chosen_ids), chosen.spans, rejected.spans)
    return Tokens(chosen_ids + rejected_ids[shared:], spans, chosen.slots)
