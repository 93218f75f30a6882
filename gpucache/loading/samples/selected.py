"""Those of a cache's samples that the split, `limit` and the task's limits leave."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpucache._numbers import Flags, Ints
from gpucache.loading.samples.protocol import About, SampleSource
from gpucache.loading.samples.subset import SubsetOf
from gpucache.plan.population import Shuffle
from gpucache.plan.selection import Selection
from gpucache.plan.split import bar_for, in_validation, scores
from gpucache.recipes.composed import Limits
from gpucache.store.index import scan


class Choice(NamedTuple):
    split: str | None  # "train" or "val"
    val_fraction: float | None
    split_seed: int
    limit: int | None


@dataclass(frozen=True)
class Selected(SubsetOf):
    selection: Selection
    choice: Choice
    left_out: int  # of those that were chosen, because the task's limits spoil them

    @property
    def about(self) -> About:
        about = self.whole.about
        chosen: dict[str, Any] = {
            "split": self.choice.split,
            "val_fraction": self.choice.val_fraction,
            "split_seed": self.choice.split_seed,
            "limit": self.choice.limit,
        }
        if self.choice.split and about.splits_by_content:
            chosen["split_by"] = "content"  # a cache of format 1 with the same identity has other sides
        return dataclasses.replace(about, left_out=self.left_out, options={**about.options, **chosen})

    def __len__(self) -> int:
        return self.selection.count

    def draw(self, epoch: int, places: Ints, shuffle: Shuffle) -> Ints:
        return self.selection.find(shuffle.each_once(epoch, places, len(self)))

    def with_limits(self, limits: Limits) -> "Selected":
        return select(self.whole.with_limits(limits), self.choice, keeps_all=False)


def select(whole: SampleSource, choice: Choice, *, keeps_all: bool) -> Selected:
    """`keeps_all` promises that the task's limits leave no sample out, which spares a scan."""
    if choice.val_fraction is not None:
        whole = whole.for_split(choice.val_fraction, choice.split_seed)
    wanted = choice.limit or len(whole)
    if keeps_all and choice.split is None:
        return Selected(whole, Selection(len(whole)).first(wanted), choice, left_out=0)
    left_out = 0
    on_chosen_side = _side_chooser(whole, choice, keeps_all=keeps_all)

    def masks() -> Iterator[Flags]:
        nonlocal left_out
        still_wanted = wanted
        for sample_ids in scan(len(whole)):
            chosen = on_chosen_side(sample_ids)
            if not keeps_all:
                kept = whole.sizes(sample_ids).kept
                before_the_limit = (chosen & kept).cumsum() < still_wanted
                left_out += int((chosen & ~kept & before_the_limit).sum())
                chosen &= kept
            yield chosen
            still_wanted -= int(chosen.sum())
            if still_wanted <= 0:
                return

    selection = Selection.from_scan(masks()).first(wanted)
    return Selected(whole, selection, choice, left_out)


def _side_chooser(whole: SampleSource, choice: Choice, *, keeps_all: bool) -> Callable[[Ints], Flags]:
    """Says which of some samples are on the chosen side."""
    fraction, seed = choice.val_fraction, choice.split_seed
    if fraction is None:
        return lambda sample_ids: np.ones(len(sample_ids), bool)
    wants_held_out = choice.split == "val"
    if not whole.about.splits_by_content:
        return lambda sample_ids: (
            in_validation(whole.split_groups(sample_ids), fraction, seed) == wants_held_out
        )

    def scores_of(sample_ids: Ints) -> Ints:
        return scores(whole.split_groups(sample_ids), seed)

    kept = (ids if keeps_all else ids[whole.sizes(ids).kept] for ids in scan(len(whole)))
    bar = bar_for(fraction, map(scores_of, kept))
    return lambda sample_ids: (scores_of(sample_ids) < bar) == wants_held_out
