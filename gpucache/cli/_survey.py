"""What `info` and `show` report of a cache's lengths, from its index alone."""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpucache._numbers import Ints, ceil_div
from gpucache.errors import OptionError
from gpucache.loading.samples.cached import CachedSamples
from gpucache.loading.samples.opening import samples_of
from gpucache.loading.samples.protocol import costs_of
from gpucache.plan.order import WINDOW, Order
from gpucache.plan.population import Listed
from gpucache.plan.sequences import Costs
from gpucache.plan.steps import Plan
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.registry import is_built_in, recipe_of
from gpucache.recipes.tasks.padding import padded_length
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.visions.as_stored import AsStored
from gpucache.store.cache import Cache
from gpucache.store.index import scan

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def open_samples(folder: Path, limits: Mapping[str, int | None]) -> CachedSamples:
    """Where lengths depend on code that the cache does not hold, the samples are as they are stored."""
    cache = Cache(folder)
    recipe = _recipe_for_looking(cache, limits)
    if cache.manifest.has_only_prompts:
        recipe = recipe.for_generation(with_answers=False)
    return samples_of(cache, recipe)


def _recipe_for_looking(cache: Cache, limits: Mapping[str, int | None]) -> TrainingRecipe:
    if is_built_in(cache.manifest.recipe):
        recipe = recipe_of(cache)
        if recipe.vision.knows_lengths:
            return recipe.limited(limits)
    if given := [name for name, value in limits.items() if value is not None]:
        raise OptionError(
            f"{given[0]} does not apply: the lengths in {cache.folder} are known only at load time."
        )
    return TrainingRecipe(name=cache.manifest.recipe, vision=AsStored(), task=Supervised())


@dataclass(frozen=True, kw_only=True)
class Survey:
    limits: dict[str, int]
    lengths: Ints  # the distinct lengths of the kept samples, sorted
    counts: Ints
    cut: int
    left_out: int
    batch_size: int
    padding: dict[str, float]  # its share of the computed tokens, by way of batching

    @property
    def kept(self) -> int:
        return int(self.counts.sum())

    def percentiles(self) -> dict[str, int]:
        """Each is the least length that so many of the samples do not exceed."""
        if not self.kept:
            return {}
        up_to_each_length = self.counts.cumsum()
        percentiles = {}
        for name, percent in _PERCENTILES.items():
            samples = max(1, ceil_div(self.kept * percent, 100))
            percentiles[name] = int(self.lengths[np.searchsorted(up_to_each_length, samples)])
        return percentiles

    def to_json(self) -> dict[str, Any]:
        return {
            "limits": self.limits,
            "kept": self.kept,
            "cut": self.cut,
            "left_out": self.left_out,
            "lengths": self.percentiles(),
            "padding": self.padding,
        }

    def lines(self) -> list[str]:
        limits = ", ".join(f"{name}={value}" for name, value in self.limits.items()) or "no limits"
        lines = [f"with {limits}: {self.kept:,} kept, {self.cut:,} of them cut; {self.left_out:,} left out"]
        if self.kept:
            lengths = ", ".join(f"{name} {value:,}" for name, value in self.percentiles().items())
            lines.append(f"tokens a sample: {lengths}")
        if self.padding:
            shares = ", ".join(f"{share:.0%} {name}" for name, share in self.padding.items())
            lines.append(f"padding in batches of {self.batch_size}: {shares}")
        return lines


def survey(samples: CachedSamples, batch_size: int) -> Survey | None:
    """None if the lengths are not known."""
    recipe = samples.recipe
    if not recipe.vision.knows_lengths:
        return None
    histogram = collections.Counter[int]()
    cut = left_out = 0
    picked = []
    stride = max(1, len(samples) // WINDOW)  # an even sample of about one window
    for sample_ids in scan(len(samples)):
        sizes = samples.sizes(sample_ids)
        costs = costs_of(sizes)
        cut += int((sizes.cut & sizes.kept).sum())
        left_out += int((~sizes.kept).sum())
        lengths, counts = np.unique(costs.tokens[sizes.kept], return_counts=True)
        histogram.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        picked.append(costs.take(sizes.kept & (sample_ids % stride == 0)))

    lengths, counts = np.array(sorted(histogram.items()), np.int64).reshape(-1, 2).T
    has_padding = recipe.task.pads_to_longest and any(len(costs.length) for costs in picked)
    return Survey(
        limits={name: value for name, value in recipe.limits.items() if value is not None},
        lengths=lengths,
        counts=counts,
        cut=cut,
        left_out=left_out,
        batch_size=batch_size,
        padding=_padding(recipe, Costs.join(picked), batch_size) if has_padding else {},
    )


def _padding(recipe: TrainingRecipe, costs: Costs, batch_size: int) -> dict[str, float]:
    """From the real plan."""
    population = Listed(costs)
    orders = {
        "shuffled": Order(population=population),
        "grouped": Order(population=population, group_by_length=True),
    }
    with contextlib.suppress(OptionError):
        recipe.packing()
        pack_length = recipe.max_length or padded_length(int(costs.length.max()), None)
        orders["packed"] = Order(population=population, pack_length=pack_length)
    shares = {}
    for name, order in orders.items():
        plan = Plan(order=order, batch_size=batch_size, counts_sequences=recipe.task.counts_sequences)
        computed = 0
        for step in plan.steps(plan.start(0), rank=0):
            width = padded_length(step.length, recipe.max_length) + padded_length(step.target_length, None)
            computed += len(step.sequences) * (order.pack_length or width)
        shares[name] = round(1 - int(costs.tokens.sum()) / computed, 4)
    return shares
