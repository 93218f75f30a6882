"""Several sources as one, each drawn a fixed number of times an epoch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import OptionError
from gpucache.loading.samples.protocol import About, Change, Fetched, Read, Row, Sample, SampleSource
from gpucache.loading.samples.shared_recipe import leading_part, shared_recipe
from gpucache.plan.mixing import apportion, groups_of, in_turn, interleaved
from gpucache.plan.population import Shuffle
from gpucache.recipes.composed import Limits
from gpucache.recipes.processors import load_processor, tokenizer_of
from gpucache.recipes.tasks.cut import Sizes
from gpucache.store.settings import digest

T = TypeVar("T")


@dataclass(frozen=True)
class Mixed(SampleSource):
    """A part's IDs follow those of the part before it."""

    parts: tuple[SampleSource, ...]
    weights: tuple[float, ...] | None = None  # by default their sizes
    samples: int | None = None  # by default the sum of their sizes
    in_turn: bool = True  # without shuffling, one part follows another; if False, they alternate

    @functools.cached_property
    def counts(self) -> list[int]:
        sizes = [len(part) for part in self.parts]
        weights = self.weights or sizes
        counts = apportion(weights, self.samples or sum(sizes))
        for part, weight, count in zip(self.parts, weights, counts, strict=True):
            if not len(part):
                raise OptionError(f"No sample of {part.about.name} is left. Raise max_length.")
            if weight and not count:
                raise OptionError(
                    f"{part.about.name} would never be drawn in epochs of {sum(counts):,} samples. Raise its "
                    "weight or samples."
                )
        return counts

    @functools.cached_property
    def about(self) -> About:
        abouts = [part.about for part in self.parts]
        return dataclasses.replace(
            leading_part(abouts),
            name=" + ".join(about.name for about in abouts),
            identity=digest([about.identity for about in abouts]),
            recipe=shared_recipe(abouts),
            left_out=sum(about.left_out for about in abouts),
            options={"counts": self.counts, "parts": [about.options for about in abouts]},
        )

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def id_count(self) -> int:
        return sum(self._id_counts)

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        """A part is an endless chain of its own epochs, or laps, of which ours takes the next `count`."""
        if self.in_turn and shuffle.seed is None:
            part_numbers, earlier_draws = in_turn(self.counts, places)
        else:
            part_numbers, earlier_draws = interleaved(self.counts, epoch, places, shuffle)
        sample_ids = np.empty_like(places)
        for number, members in groups_of(part_numbers):
            part, own_shuffle = self.parts[number], shuffle.apart("part", number)
            laps, places_in_lap = np.divmod(epoch * self.counts[number] + earlier_draws[members], len(part))
            for lap, of_lap in groups_of(laps):
                drawn = part.draw(lap, places_in_lap[of_lap], own_shuffle)
                sample_ids[members[of_lap]] = self._first_ids[number] + drawn
        return sample_ids

    def split_groups(self, sample_ids: Ints) -> Ints:
        answers, back = self._ask(sample_ids, lambda part, ids: part.split_groups(ids))
        return np.concatenate(answers)[back]

    def sizes(self, sample_ids: Ints) -> Sizes:
        answers, back = self._ask(sample_ids, lambda part, ids: part.sizes(ids))
        return Sizes(*(np.concatenate(column)[back] for column in zip(*answers, strict=True)))

    def with_processor(self, processor: Any) -> SampleSource:
        """A part of another recipe has only text, and so only the tokenizer to agree with."""
        processor, name = load_processor(processor), self.about.recipe.name
        return self._of(
            part.with_processor(processor if part.about.recipe.name == name else tokenizer_of(processor))
            for part in self.parts
        )

    def with_limits(self, limits: Limits) -> SampleSource:
        return self._of(part.with_limits(limits) for part in self.parts)

    def changed(self, change: Change) -> SampleSource:
        return self._of(part.changed(change) for part in self.parts)

    def largest_usual_pixels(self) -> int:
        return max(part.largest_usual_pixels() for part in self.parts)

    def locate(self, sample_ids: Ints) -> Read:
        part_numbers, ids_by_part = self._deal(sample_ids)
        reads = {number: self.parts[number].locate(ids) for number, ids in ids_by_part.items()}
        return functools.partial(_read, reads, part_numbers, sample_ids)

    def rows(self, sample_ids: Ints) -> list[list[Row]]:
        answers, back = self._ask(sample_ids, lambda part, ids: part.rows(ids))
        joined = list(itertools.chain.from_iterable(answers))
        return [joined[place] for place in back.tolist()]

    @functools.cached_property
    def _id_counts(self) -> list[int]:
        return [part.id_count for part in self.parts]

    @functools.cached_property
    def _first_ids(self) -> list[int]:
        return list(itertools.accumulate(self._id_counts, initial=0))

    def _of(self, parts: Iterable[SampleSource]) -> "Mixed":
        return dataclasses.replace(self, parts=tuple(parts))

    def _deal(self, sample_ids: Ints) -> tuple[Ints, dict[int, Ints]]:
        """The part of each sample, and for each of those parts its own IDs of them."""
        part_numbers, own_ids = in_turn(self._id_counts, sample_ids)
        return part_numbers, {number: own_ids[members] for number, members in groups_of(part_numbers)}

    def _ask(self, sample_ids: Ints, question: Callable[[SampleSource, Ints], T]) -> tuple[list[T], Ints]:
        """Each part's answer on its own IDs, and the order that restores ours to the answers end to end."""
        part_numbers, ids_by_part = self._deal(sample_ids)
        answers = [question(self.parts[number], ids) for number, ids in ids_by_part.items()]
        return answers, np.argsort(np.argsort(part_numbers, kind="stable"))


def _read(reads: Mapping[int, Read], part_numbers: Ints, sample_ids: Ints) -> Fetched:
    """Each sample from its part's read, and under the mixture's ID."""
    by_part = {number: read() for number, read in reads.items()}
    numbers = part_numbers.tolist()
    places_in_part = np.empty_like(part_numbers)
    for _, members in groups_of(part_numbers):
        places_in_part[members] = np.arange(len(members))

    def samples() -> Iterator[Sample]:
        remaining = {number: iter(part.unchecked) for number, part in by_part.items()}
        for number, sample_id in zip(numbers, sample_ids.tolist(), strict=True):
            sample = next(remaining[number])
            images = [image._replace(sample_id=sample_id) for image in sample.images]
            yield sample._replace(sample_id=sample_id, images=images)

    def check(start: int, stop: int) -> None:
        for number, place in zip(numbers[start:stop], places_in_part[start:stop].tolist(), strict=True):
            by_part[number].check(place, place + 1)

    return Fetched(samples(), check)
