"""The host's whole share of the work: plan, read, checksum and collate."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpucache._iterators import in_lists, several_at_a_time
from gpucache._numbers import clamp
from gpucache.errors import OptionError
from gpucache.loading.collation import Collation
from gpucache.loading.lengths import LengthWarning
from gpucache.loading.samples.protocol import Read, Sample, SampleSource
from gpucache.plan.order import Order
from gpucache.plan.population import IN_ORDER, Shuffle
from gpucache.plan.steps import Plan, Position, Step

# Enough to keep a disk or a network busy, and to make a fetch's fixed cost small.
_SAMPLES_AHEAD = 512
_STEPS_AHEAD = 2, 16  # the fewest and the most
# A step that is collated alone runs cold, and a whole fetch of them keeps the decoders waiting.
_STEPS_COLLATED_TOGETHER = 4


class Collated(NamedTuple):
    batch: dict[str, Any]
    after: Position


class _Fetch(NamedTuple):
    steps: list[Step]
    read: Read


class Reader:
    """The options are those of `GpuCachedLoader`."""

    def __init__(
        self,
        source: SampleSource,
        *,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pack: bool = False,
        group_by_length: bool = False,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        about = source.about
        if group_by_length:
            about.recipe.require_lengths("group_by_length=True")
        self._collation = Collation(about, several_ranks=world_size > 1, packed=pack)
        if pack and about.recipe.max_length is None:
            raise OptionError("pack=True needs max_length, the length of a pack.")
        order = Order(
            population=source,
            shuffle=Shuffle(seed) if shuffle else IN_ORDER,
            group_by_length=group_by_length,
            pack_length=about.recipe.max_length if pack else None,
        )
        self.plan = Plan(
            order=order,
            batch_size=batch_size,
            world_size=world_size,
            drop_last=drop_last,
            dummy_length=self._collation.dummy_length,
            counts_sequences=about.recipe.task.counts_sequences,
        )
        if drop_last and len(source) < self.plan.global_batch:
            raise OptionError(
                f"drop_last=True leaves no step: there are {len(source)} samples, and a step takes "
                f"{self.plan.global_batch}. Lower batch_size, or leave drop_last out."
            )
        may_be_few_packs = pack and len(source) < self.plan.global_batch * (about.recipe.max_length or 0)
        if drop_last and may_be_few_packs and next(self.plan.steps(self.plan.start(0), rank), None) is None:
            raise OptionError(
                f"drop_last=True leaves no step: the {len(source)} samples fill fewer packs than the "
                f"{self.plan.global_batch} of a step. Lower batch_size or max_length, or leave drop_last out."
            )
        self._length_warning = LengthWarning(about, self._collation.dummy_length)
        self._source = source
        self._rank = rank

    def read_from(self, position: Position) -> Iterator[Collated]:
        """The rest of the epoch.

        Several steps are fetched at once, and the kernel gets the next ones' bytes while these are used. That
        also halves the time that the GIL is held, because decoding evicts this code from the core's caches.
        """
        steps = self._steps_from(position)
        most_steps = clamp(_SAMPLES_AHEAD // self.plan.batch_size, *_STEPS_AHEAD)
        # Nothing overlaps the first batch, so it waits for no other, and the fetches start small.
        if first := self._fetch(steps, 1):
            yield from self._read(first)
        fetch = self._fetch(steps, 1)
        while fetch:
            following = self._fetch(steps, min(most_steps, 2 * len(fetch.steps)))
            yield from self._read(fetch)
            fetch = following

    def _steps_from(self, position: Position) -> Iterator[Step]:
        """What comes after the epoch's last step is the next epoch."""
        steps = itertools.chain(self.plan.steps(position, self._rank), [None])
        for step, following in itertools.pairwise(steps):
            assert step is not None
            yield step if following else step._replace(after=self.plan.start(position.epoch + 1))

    def _fetch(self, steps: Iterator[Step], count: int) -> _Fetch | None:
        taken = list(itertools.islice(steps, count))
        if not taken:
            return None
        sample_ids = np.concatenate([members for step in taken for members in step.sequences])
        return _Fetch(taken, self._source.locate(sample_ids))

    def _read(self, fetch: _Fetch) -> Iterator[Collated]:
        """A step's images are checked last, as going through them evicts all else from the core's caches."""
        unchecked, check = fetch.read()
        counts = [sum(map(len, step.sequences)) for step in fetch.steps]
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        samples_by_step = in_lists(unchecked, counts)
        steps = several_at_a_time(map(self._collate, fetch.steps, samples_by_step), _STEPS_COLLATED_TOGETHER)
        for collated, (start, stop) in zip(steps, bounds, strict=True):
            check(start, stop)
            yield collated

    def _collate(self, step: Step, samples: list[Sample]) -> Collated:
        self._length_warning.look_at(step)
        return Collated(self._collation.of_step(samples, step), step.after)
