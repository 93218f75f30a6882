"""The Task seam."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

from gpucache._numbers import Ints
from gpucache.errors import OptionError, RowError
from gpucache.recipes.expansion import Expansion
from gpucache.recipes.tasks.cut import Cut
from gpucache.recipes.tokens import IGNORE, Sequences, Tokens
from gpucache.recipes.visions.protocol import Vision
from gpucache.sources.example import Turn

# From packs, and the longest pack on any rank, to the model's arguments but for the pixels.
Packing = Callable[[Sequences, int], dict[str, Any]]
Turns = tuple[Turn, ...]


class Task(Protocol):
    """What is trained on. Subclass it as a frozen dataclass, whose fields are its settings.

    Only `cut` and `batch` have no default. The calls come in this order:

    1. `records` for each row, and `notes` at the end, at build time.
    2. `for_generation`, `keeps_all` and `block_length`, when a dataset is opened.
    3. `cut`, for the plan, which needs only its sizes; and again for the read, which applies it.
    4. `arranged` and `batch`, or what `packing` has returned, for each step.
    """

    limits: ClassVar[tuple[str, ...]]  # the settings that a loader may change
    gives: ClassVar[str] = "sequences"  # in words. Only tasks that give the same can share a batch
    reads: ClassVar[str] = "records"  # the sample source that it needs, by its name in `opening.py`
    generates: ClassVar[bool] = False  # its batches are for `generate`, and have no loss
    counts_sequences: ClassVar[bool] = False  # ranks are weighted by their sequences, not by their tokens
    answers: ClassVar[int] = 1  # a sample is a row of the batch for each, with the same images
    spoiled_by_limit: ClassVar[str] = "would cut them inside an image or before their answer"
    has_separate_target: ClassVar[bool] = False  # its labels are a sequence of their own
    pads_to_longest: ClassVar[bool] = True  # False if every batch has the same width

    @property
    def fills_last_step(self) -> bool:
        """False if a rank is to have only its real samples in an uneven step, or else one filler."""
        return True

    def for_model(self, config: Mapping[str, Any]) -> "Task":
        """With what it needs of the model's configuration, whenever that becomes known."""
        return self

    def for_generation(self, *, with_answers: bool) -> "Task":
        """The task that gives the same samples' prompts; `with_answers`, their references as labels."""
        raise OptionError("prompts_only needs a cache of the recipe chat or seq2seq.")

    def records(self, tokens: Tokens, turns: Turns) -> list[tuple[Tokens, Turns]]:
        """What to store of an example. Raise RowError to reject it."""
        # The first token is never predicted, because nothing comes before it.
        if not any(end > max(start, 1) for start, end in tokens.spans):
            raise RowError("nothing to learn from", "no token is supervised; add an answer or remove the row")
        return [(tokens, turns)]

    def notes(self, samples: Expansion) -> dict[str, int]:
        """Counts for the build's summary."""
        return {}

    def keeps_all(self, safe_length: int | None) -> bool:
        """Whether `cut` is sure to keep every sample. `safe_length` is the cache's, if it still holds."""
        return True

    @property
    def block_length(self) -> int | None:
        """If not None, the records are joined end to end, and a sample is a block of this many tokens."""
        return None

    def cut(self, samples: Expansion) -> Cut:
        """Truncation, for all of these samples at once."""

    def count_supervised(self, labels: Ints) -> int:
        """The tokens that one segment's loss is a mean over."""
        return int((labels[1:] != IGNORE).sum())

    def arranged(self, sequences: Sequences, length: int) -> Sequences:
        """As `batch` and the vision are to get them. Both put a sequence's segments end to end."""
        return sequences

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        """The model's arguments that follow from tokens, for sequences of at most these lengths."""

    def packing(self, vision: Vision) -> Packing | None:
        """None if samples cannot be packed. Or raise OptionError, to give a reason."""
        return None

    def doubt_about_packing(self) -> str | None:
        """A warning for those who pack."""
        return None
