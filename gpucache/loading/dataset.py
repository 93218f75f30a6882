"""A cache as a map-style dataset."""

import copy
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.loading.items import Item, as_item
from gpucache.loading.samples.opening import samples_of
from gpucache.loading.samples.picked import by_id, by_row
from gpucache.loading.samples.protocol import SampleSource
from gpucache.loading.samples.selected import Choice, select
from gpucache.plan.population import IN_ORDER
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.registry import recipe_of
from gpucache.store.cache import Cache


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
        prompts_only: each sample up to its last answer, left-padded and without labels, for `generate`.
            One that is longer than `max_length` is left out.
        processor: the training run's processor or tokenizer; a cache built for another is refused.
        recipe: your own recipe, if the cache was built with one.
    """

    source: SampleSource
    """What the rest of gpucache reads. It is not part of the public interface."""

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
        prompts_only: bool = False,
        processor: Any = None,
        recipe: Recipe | None = None,
    ) -> None:
        choice = _checked_choice(split, val_fraction, split_seed, limit)
        opened = Cache(cache)
        built = recipe_of(opened, recipe)
        limited = built.limited(
            {
                "max_length": max_length,
                "max_source_length": max_source_length,
                "max_target_length": max_target_length,
                "max_pixels": max_pixels,
            }
        )
        _require_enough_stored_pixels(opened, built, max_pixels)
        if prompts_only:
            limited = limited.for_generation(with_answers=False)
        whole: SampleSource = samples_of(opened, limited)
        if processor is not None:
            whole = whole.with_processor(processor)
        keeps_all = limited.keeps_all(built, opened.manifest.safe_length) and not whole.about.has_unanswered
        selected = select(whole, choice, keeps_all=keeps_all)
        self.source = selected
        self.left_out = selected.left_out
        _report_losses(self)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        numbers = np.array([operator.index(index) for index in indices], np.int64)
        if ((numbers < -len(self)) | (numbers >= len(self))).any():
            raise IndexError(f"{indices} is out of range for {len(self)} samples")
        read = self.source.locate(self.source.draw(0, numbers % len(self), IN_ORDER))
        has_labels = not self.source.about.recipe.task.generates
        return [as_item(sample, has_labels=has_labels) for sample in read().checked()]

    def row(self, sample_id: int) -> dict[Any, Any]:
        """The columns that the cache keeps of a sample's source row, with `__source__` and `__row__`."""
        if not 0 <= operator.index(sample_id) < self.source.id_count:
            raise IndexError(f"{self.source.about.name} has no sample with the ID {sample_id}")
        (rows,) = self.source.rows(np.array([operator.index(sample_id)]))
        return rows[0]  # a block of text has several

    def filter(self, function: Callable[[dict[Any, Any]], object]) -> "CachedDataset":
        """The samples for whose `row` it is true. It is called now, for each sample's rows."""
        return dataset_of(by_row(self.source, function))

    def select(self, sample_ids: Iterable[int]) -> "CachedDataset":
        """The samples with these IDs, in this order."""
        return dataset_of(by_id(self.source, whole_numbers("sample_ids", sample_ids)))

    def __repr__(self) -> str:
        return f"CachedDataset({self.source.about.name!r}, {len(self):,} samples)"


def dataset_of(source: SampleSource) -> CachedDataset:
    dataset = CachedDataset.__new__(CachedDataset)
    dataset.source = source
    dataset.left_out = source.about.left_out
    _report_losses(dataset)
    return dataset


def for_measuring(cache: Path, limit: int | None = None) -> CachedDataset:
    """For commands, which take no `prompts_only`."""
    return CachedDataset(cache, limit=limit, prompts_only=Cache(cache).manifest.has_only_prompts)


def whole_numbers(name: str, values: Iterable[int]) -> Ints:
    array = np.asarray(values if hasattr(values, "__array__") else list(values))
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise OptionError(f"{name} must be a list of whole numbers. For a mask, pass np.flatnonzero(mask).")
    return array.astype(np.int64)


def _report_losses(dataset: CachedDataset) -> None:
    about, recipe = dataset.source.about, dataset.source.about.recipe
    reasons, remedies = [], []
    if about.has_unanswered:
        reasons.append("they have no answer")
        remedies.append("Those without an answer come with prompts_only=True.")
    if recipe.max_length is not None or not reasons:
        reasons.append(f"max_length={recipe.max_length} {recipe.task.spoiled_by_limit}")
        remedies.append(f"Raise max_length{' or lower max_pixels' if 'max_pixels' in recipe.limits else ''}.")
    remedy = " ".join(remedies) if dataset.left_out else "Add data, or change these options."
    if len(dataset) == 0:
        options = {name: value for name, value in about.options.items() if value}
        raise OptionError(f"No sample of {about.name} is left with {options}. {remedy}")
    if dataset.left_out:
        warnings.warn(
            f"{dataset.left_out:,} samples of {about.name} are left out, because {', or '.join(reasons)}. "
            + remedy,
            stacklevel=3,
        )


def with_max_length(dataset: CachedDataset, max_length: int) -> CachedDataset:
    """Another dataset, as if this one had been opened with it."""
    return dataset_of(dataset.source.with_limits({"max_length": max_length}))


def with_recipes(dataset: CachedDataset, change: Callable[[TrainingRecipe], TrainingRecipe]) -> CachedDataset:
    """Another dataset of the same samples, with each cache's recipe changed."""
    changed = copy.copy(dataset)
    changed.source = dataset.source.changed(lambda samples: samples_of(samples.cache, change(samples.recipe)))
    return changed


def give_processor(dataset: CachedDataset, processor: Any) -> None:
    """As if it had been given as `processor=`."""
    dataset.source = dataset.source.with_processor(processor)


def give_model(dataset: CachedDataset, config: Mapping[str, Any]) -> None:
    """The model that is really trained decides how samples are packed, whatever the cache was built for."""
    dataset.source = with_recipes(dataset, lambda recipe: recipe.for_model(config)).source


def _checked_choice(
    split: str | None, val_fraction: float | None, split_seed: int, limit: int | None
) -> Choice:
    """In plain Python numbers, because it goes into saved positions."""
    require_integers(1, limit=limit)
    require_integers(0, split_seed=split_seed)
    if (split is None) != (val_fraction is None):
        raise OptionError("split and val_fraction go together, as in split='train', val_fraction=0.05")
    if val_fraction is not None:
        require_choice("split", split, ("train", "val", "validation"))
        if not 0 < val_fraction < 1:
            raise OptionError(f"val_fraction must be between 0 and 1, not {val_fraction!r}")
        split = "train" if split == "train" else "val"
        val_fraction = float(val_fraction)
    return Choice(split, val_fraction, int(split_seed), None if limit is None else int(limit))


def _require_enough_stored_pixels(cache: Cache, built: TrainingRecipe, max_pixels: int | None) -> None:
    stored_for = built.limits.get("max_pixels") or 0
    store = cache.manifest.policies["store"]
    if max_pixels and max_pixels > stored_for and store != "raw":
        raise OptionError(
            f"max_pixels={max_pixels:,} is more than the {stored_for:,} that the images in "
            f"{cache.folder} were shrunk for by --store {store}. "
            f"Rebuild with --max-pixels {max_pixels} --overwrite."
        )
