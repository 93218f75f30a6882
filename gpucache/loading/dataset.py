"""A cache as a map-style dataset."""

import dataclasses
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.loading.samples.cached import Blocks, Item, samples_of
from gpucache.plan.selection import Selection, in_validation
from gpucache.recipes.fingerprint import require_same_model
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.registry import restore_recipe
from gpucache.recipes.visions.stock import Stock
from gpucache.store.cache import Cache
from gpucache.store.index import scan


class CachedDataset:
    """Each item is a fresh dict of `sample_id`, `input_ids`, `labels` and `images`, which stay encoded.

    It is picklable, safe under fork and spawn, and keeps no Python object per sample.

    Args:
        cache: the folder that `build_cache` wrote.
        max_length: truncates samples; for the recipe `text`, the length of a block. A sample that would be
            cut inside an image, or before its first supervised token, is left out and counted in `left_out`.
        max_source_length, max_target_length: the two limits of `visualglm` and `seq2seq`.
        max_pixels: Qwen-VL's budget for one image.
        split: "train" or "val", with `val_fraction`. Samples that share an image stay on one side.
        split_seed: chooses the split. It is apart from the loader's seed, so that reshuffling leaks nothing.
        limit: use only the first so many samples.
        processor: the training run's processor or tokenizer; a cache built for another is refused.
        recipe: your own recipe, if the cache was built with one.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str],
        *,
        max_length: int | None = None,
        max_source_length: int | None = None,
        max_target_length: int | None = None,
        max_pixels: int | None = None,
        split: str | None = None,
        val_fraction: float | None = None,
        split_seed: int = 0,
        limit: int | None = None,
        processor: Any = None,
        recipe: Recipe | None = None,
    ) -> None:
        require_integers(1, limit=limit)
        require_integers(0, split_seed=split_seed)
        split = _checked_split(split, val_fraction)
        self._cache = Cache(cache)
        built = restore_recipe(self._cache.manifest, recipe)
        limits = {
            "max_length": max_length,
            "max_source_length": max_source_length,
            "max_target_length": max_target_length,
            "max_pixels": max_pixels,
        }
        self._recipe = self._limit(built, limits)
        if processor is not None:
            self._check_processor(processor)
        self._samples = samples_of(self._cache, self._recipe)
        # Everything that decides which samples there are, and how long: a saved position depends on it.
        self._options: dict[str, Any] = {
            **{name: getattr(self._recipe, name) for name in self._recipe.limits},
            "split": split,
            "val_fraction": val_fraction and float(val_fraction),
            "split_seed": int(split_seed),
            "limit": limit and int(limit),
        }
        self.left_out = 0
        self._selection = self._select(built)

    def __len__(self) -> int:
        return self._selection.count

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        numbers = np.array([operator.index(index) for index in indices], np.int64)
        if ((numbers < -len(self)) | (numbers >= len(self))).any():
            raise IndexError(f"{indices} is out of range for {len(self)} samples")
        positions = self._selection.positions(numbers % len(self))
        return self._samples.read(positions, self._samples.locate(positions))

    def __repr__(self) -> str:
        return f"CachedDataset({str(self._cache.folder)!r}, {len(self):,} samples)"

    def _limit(self, built: Recipe, limits: dict[str, int | None]) -> Recipe:
        recipe = built.limited(limits)
        budget, stored_for = limits["max_pixels"], getattr(built, "max_pixels", 0)
        if budget and budget > stored_for and self._cache.manifest.policies["store"] == "fit":
            raise OptionError(
                f"max_pixels={budget:,} is more than the {stored_for:,} that the images in "
                f"{self._cache.folder} were shrunk for by --store fit. "
                f"Rebuild with --max-pixels {budget} --overwrite."
            )
        return recipe

    def _check_processor(self, processor: Any) -> None:
        processor = require_same_model(self._cache.manifest, self._recipe, processor, str(self._cache.folder))
        if isinstance(self._recipe, Stock) and hasattr(processor, "image_processor"):
            self._recipe = dataclasses.replace(self._recipe, processor=processor)

    def _select(self, built: Recipe) -> Selection:
        keeps_all = isinstance(self._samples, Blocks) or self._recipe.keeps_all(
            built, self._cache.manifest.safe_length
        )
        if keeps_all and self._options["split"] is None:
            selection = Selection(len(self._samples))
        else:
            selection = Selection.from_scan(self._chosen(measure=not keeps_all))
        selection.count = min(selection.count, self._options["limit"] or selection.count)
        advice = "Raise max_length" + (" or lower max_pixels" if "max_pixels" in self._recipe.limits else "")
        if not selection.count:
            options = {name: value for name, value in self._options.items() if value}
            remedy = advice if self.left_out else "Add data, or change these options"
            raise OptionError(f"No sample of {self._cache.folder} is left with {options}. {remedy}.")
        if self.left_out:
            warnings.warn(
                f"{self.left_out:,} samples of {self._cache.folder} are left out, because max_length="
                f"{self._recipe.max_length} would cut them inside an image or before their answer. Raise "
                "max_length or, for a model that has one, lower max_pixels.",
                stacklevel=3,
            )
        return selection

    def _chosen(self, *, measure: bool) -> Iterator[NDArray[np.bool_]]:
        split, wanted = self._options["split"], self._options["limit"] or len(self._samples)
        for positions in scan(len(self._samples)):
            chosen = np.ones(len(positions), bool)
            if split is not None:
                groups = self._samples.groups(positions)
                chosen = in_validation(groups, self._options["val_fraction"], self._options["split_seed"])
                chosen ^= split == "train"
            if measure:
                kept = self._samples.measure(positions).kept
                within_limit = (chosen & kept).cumsum() < wanted
                self.left_out += int((chosen & ~kept & within_limit).sum())
                chosen &= kept
            yield chosen
            if (wanted := wanted - int(chosen.sum())) <= 0:
                return


def as_dataset(cache: "str | os.PathLike[str] | CachedDataset") -> CachedDataset:
    return cache if isinstance(cache, CachedDataset) else CachedDataset(cache)


def _checked_split(split: str | None, val_fraction: float | None) -> str | None:
    if (split is None) != (val_fraction is None):
        raise OptionError("split and val_fraction go together, as in split='train', val_fraction=0.05")
    if val_fraction is None:
        return None
    require_choice("split", split, ("train", "val", "validation"))
    if not 0 < val_fraction < 1:
        raise OptionError(f"val_fraction must be between 0 and 1, not {val_fraction!r}")
    return "train" if split == "train" else "val"
