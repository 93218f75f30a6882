"""The Encoder seam."""

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gpucache.errors import RowError
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.prompts import Prompt
from gpucache.store.settings import FIRST_ENCODER_VERSION, Settings

if TYPE_CHECKING:
    from gpucache.recipes.encoders.template import TemplateEncoder


class Encoding(NamedTuple):
    tokens: Tokens
    prompt: Prompt | None = None


class Encoder(Protocol):
    """Turns an example into token IDs, supervised spans and slots. Subclass it, for the defaults.

    A build calls, in this order:

    1. `settings`, and reads `processor`, `version` and `uses_template`, to see whether earlier work holds.
    2. `template`, to compare a few rows with the stock processor.
    3. `encode_with_prompt` or `encode_question`, for every row, in workers that are forked or sent a pickle.
    """

    processor: Any  # or a tokenizer
    # Raise it when the same example comes to give other tokens. Caches of another version are then stale.
    version: int = FIRST_ENCODER_VERSION
    uses_template: bool = False  # whether another chat template makes a cache stale
    takes_details: bool = False  # tools, calls, reasoning and exempt turns. If not, it never gets them
    takes_pairs: bool = False  # and then nothing else
    takes_any_length: bool = False  # if not, it never gets a text that a tokenizer needs gigabytes for
    stays_text: tuple[str, ...] = ()  # special tokens that it spells out where a row has them

    def settings(self) -> Settings:
        """What else decides the tokens."""
        return {}

    def template(self) -> "TemplateEncoder | None":
        """None if it calls the tokenizer just as the stock code does, so that there is nothing to compare."""
        return None

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        """Raise RowError to reject the row. `notes` are counts for the build's summary."""

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        """Override it if a model can generate from its samples."""
        return Encoding(self.encode(example, notes))

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        """Of an example that has no answer, so that nothing is supervised."""
        raise RowError("nothing to learn from", "it has no answer, which this recipe needs; remove the row")


def only_a_prompt(tokens: Tokens) -> Encoding:
    return Encoding(tokens, Prompt(len(tokens.ids), (), tokens.slots, answer=(), text=tokens.prompt))
