"""The Sample source seam."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gpucache._numbers import Ints
from gpucache.decode.jobs import EncodedImage
from gpucache.plan.population import Population, Shuffle
from gpucache.plan.sequences import Costs
from gpucache.recipes.composed import Limits, TrainingRecipe
from gpucache.recipes.tasks.cut import Sizes
from gpucache.recipes.tokens import Segment

if TYPE_CHECKING:
    from gpucache.loading.samples.cached import CachedSamples


class Sample(NamedTuple):
    sample_id: int
    segment: Segment
    images: list[EncodedImage]
    prompt: str | None = None  # for a processor that runs at load time
    rejected: Segment | None = None  # of a pair, whose `segment` is then the chosen side

    @property
    def sides(self) -> tuple[Segment, ...]:
        return (self.segment,) if self.rejected is None else (self.segment, self.rejected)


class Fetched(NamedTuple):
    """Samples whose images have not been touched. Nothing may use an image's bytes before it is checked."""

    # To be gone through once. Made in advance, they would bring on full garbage collections.
    unchecked: Iterable[Sample]
    check: Callable[[int, int], None]  # the images of the samples from one place up to another

    def checked(self) -> list[Sample]:
        samples = list(self.unchecked)
        self.check(0, len(samples))
        return samples


Read = Callable[[], Fetched]
Row = dict[Any, Any]
Change = Callable[["CachedSamples"], "CachedSamples"]


@dataclass(frozen=True, kw_only=True)
class About:
    name: str  # for messages
    identity: str  # of the content; a saved position holds only for the same
    recipe: TrainingRecipe
    tokenizer: dict[str, Any]  # its fingerprint
    has_images: bool
    processor_options: Mapping[str, Any] = field(default_factory=dict)  # that it was built with
    context_length: int | None = None  # the model's, if it is known
    has_unanswered: bool = False  # which its task leaves out
    left_out: int = 0  # samples that the limits would spoil
    splits_by_content: bool = False  # its split groups are hashes, and not numbers in order
    # All else that decides which samples there are and how long, and so must not change on resuming.
    options: dict[str, Any] = field(default_factory=dict)


class SampleSource(Population, Protocol):
    """Samples by ID. It is picklable, and keeps no Python object for each. Subclass it, for the defaults.

    The calls come in this order:

    1. `about` and `len`; `for_split`, `split_groups` and `sizes`, if only some samples are wanted;
       `with_limits`, `with_processor` and `changed`, if a trainer has them.
    2. `largest_usual_pixels`, once for each decoder.
    3. `draw` and `costs`, by the plan, for each window of an epoch.
    4. `locate`, a few steps ahead, and later the `Read` that it has returned.
    5. `rows`, whenever the user asks.
    """

    @property
    def about(self) -> About: ...

    @property
    def id_count(self) -> int:
        """Every ID is below it."""

    def for_split(self, fraction: float, seed: int) -> "SampleSource":
        """The same data as samples that each lie wholly on one side of this split."""
        return self

    def split_groups(self, sample_ids: Ints) -> Ints:
        """Samples with the same number stay on one side of a split."""

    def sizes(self, sample_ids: Ints) -> Sizes:
        """Without reading a record."""

    def with_processor(self, processor: Any) -> "SampleSource":
        """The source for training with this processor. Raises ModelError if it is another model's."""

    def with_limits(self, limits: Limits) -> "SampleSource":
        """As if it had been opened with them."""

    def changed(self, change: Change) -> "SampleSource":
        """The same samples, with each cache's read as `change` has it."""

    def largest_usual_pixels(self) -> int:
        """An area that all pictures but the outliers fit."""

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        return shuffle.each_once(epoch, places, len(self))

    def costs(self, sample_ids: Ints) -> Costs:
        return costs_of(self.sizes(sample_ids))

    def locate(self, sample_ids: Ints) -> Read:
        """Has the kernel start fetching these samples' bytes. What is read is the caller's to change."""

    def rows(self, sample_ids: Ints) -> list[list[Row]]:
        """The source rows that each one has tokens of: their kept columns, `__source__` and `__row__`."""


def costs_of(sizes: Sizes) -> Costs:
    """In 64 bits, which the plan's arithmetic needs and a user's recipe need not give."""
    return Costs(
        length=np.asarray(sizes.length, np.int64),
        target_length=np.asarray(sizes.target_length, np.int64),
        supervised=np.asarray(sizes.supervised, np.int64),
        cells=np.asarray(sizes.cells, np.int64),
    )
