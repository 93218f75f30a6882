"""What `info` and `show` report of a cache's lengths, from its index alone."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import OptionError
from gpucache.loading.samples.cached import Blocks, Samples, samples_of
from gpucache.plan.order import WINDOW, Order
from gpucache.plan.selection import Selection
from gpucache.plan.steps import Plan
from gpucache.recipes.recipe import padded_length
from gpucache.recipes.registry import is_built_in, restore_recipe
from gpucache.recipes.tasks.visualglm import VisualGlm
from gpucache.recipes.visions.stock import Stock
from gpucache.store.cache import Cache
from gpucache.store.index import scan

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def open_samples(folder: Path, limits: Mapping[str, int | None]) -> tuple[Cache, Samples | None]:
    """The samples are None where lengths depend on code that the cache does not hold."""
    cache = Cache(folder)
    if is_built_in(cache.manifest.recipe) and cache.manifest.recipe != Stock.name:
        return cache, samples_of(cache, restore_recipe(cache.manifest).limited(limits))
    if given := [name for name, value in limits.items() if value is not None]:
        raise OptionError(f"{given[0]} does not apply: the lengths in {folder} are known only at load time.")
    return cache, None


@dataclass(frozen=True)
class Survey:
    limits: dict[str, int]
    lengths: Ints  # the distinct lengths of the kept samples, sorted
    counts: Ints
    cut: int
    left_out: int
    batch_size: int
    padding: dict[str, float]  # its share of the computed tokens, by way of batching

    def percentiles(self) -> dict[str, int]:
        reached = self.counts.cumsum()
        ranks = {
            name: max(1, -(-int(self.counts.sum()) * share // 100)) for name, share in _PERCENTILES.items()
        }
        return {
            name: int(self.lengths[np.searchsorted(reached, rank)])
            for name, rank in ranks.items()
            if len(reached)
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "limits": self.limits,
            "kept": int(self.counts.sum()),
            "cut": self.cut,
            "left_out": self.left_out,
            "lengths": self.percentiles(),
            "padding": self.padding,
        }

    def lines(self) -> list[str]:
        limits = ", ".join(f"{name}={value}" for name, value in self.limits.items()) or "no limits"
        lines = [
            f"with {limits}: {int(self.counts.sum()):,} kept, {self.cut:,} of them cut; "
            f"{self.left_out:,} left out"
        ]
        if len(self.lengths):
            lines.append(
                "tokens a sample: "
                + ", ".join(f"{name} {value:,}" for name, value in self.percentiles().items())
            )
        if self.padding:
            shares = ", ".join(f"{share:.0%} {name}" for name, share in self.padding.items())
            lines.append(f"padding in batches of {self.batch_size}: {shares}")
        return lines


def survey(samples: Samples, batch_size: int) -> Survey:
    recipe, histogram = samples.recipe, collections.Counter[int]()
    cut = left_out = 0
    picked, stride = [np.zeros((0, 4), np.int64)], max(1, len(samples) // WINDOW)
    for positions in scan(len(samples)):
        sizes = samples.measure(positions)
        cut, left_out = cut + int((sizes.cut & sizes.kept).sum()), left_out + int((~sizes.kept).sum())
        lengths, counts = np.unique((sizes.length + sizes.target_length)[sizes.kept], return_counts=True)
        histogram.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        picked.append(sizes.table()[sizes.kept & (positions % stride == 0)])
    lengths, counts = np.array(sorted(histogram.items()), np.int64).reshape(-1, 2).T
    limits = {name: value for name in recipe.limits if (value := getattr(recipe, name)) is not None}
    fixed_width = isinstance(samples, Blocks) or isinstance(recipe, VisualGlm)
    padding = {} if fixed_width or not histogram else _padding(samples, np.concatenate(picked), batch_size)
    return Survey(limits, lengths, counts, cut, left_out, batch_size, padding)


def _padding(samples: Samples, sizes: Ints, batch_size: int) -> dict[str, float]:
    """From the real plan, over an even sample of about one window."""
    limit = samples.recipe.max_length
    ways: dict[str, dict[str, Any]] = {"shuffled": {}, "grouped": {"group_by_length": True}}
    try:
        samples.recipe.require_packable()
        ways["packed"] = {"pack_length": limit or padded_length(int(sizes[:, 0].max()), None)}
    except OptionError:
        pass
    shares = {}
    for name, way in ways.items():
        plan = Plan(
            order=Order(selection=Selection(len(sizes)), measure=sizes.__getitem__, **way),
            batch_size=batch_size,
        )
        computed = sum(
            len(step.rows)
            * (
                way.get("pack_length")
                or padded_length(step.length, limit) + padded_length(step.target_length, None)
            )
            for step in plan.steps(plan.start(0), 0)
        )
        shares[name] = round(1 - int(sizes[:, :2].sum()) / computed, 4)
    return shares
