"""The replacement for LLaMA-Factory's `get_dataset`: builds or checks a cache, and opens it."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
from llamafactory.data.parser import get_dataset_list

from gpucache.builder.coordinator import run_build
from gpucache.builder.job import ImagePolicy, Job
from gpucache.builder.read.inputs import Inputs
from gpucache.errors import OptionError, StaleCacheError
from gpucache.integrations.llamafactory.examples import read_examples, read_options
from gpucache.integrations.llamafactory.mixing import Part, for_evaluation, for_training, needs_a_mixture
from gpucache.integrations.llamafactory.recipe import PAIRS_STAGE, make_recipe, recipe_options
from gpucache.loading.dataset import CachedDataset
from gpucache.recipes.processors import model_config
from gpucache.sources.discover import open_sources
from gpucache.store.manifest import read_manifest
from gpucache.store.settings import digest, essential


def get_dataset(
    template: Any,
    model_args: Any,
    data_args: Any,
    training_args: Any,
    *,
    stage: str,
    tokenizer: Any,
    processor: Any = None,
    cache_root: Path,
    max_rejected: float,
    quiet: bool = False,
) -> dict[str, Any]:
    generates = bool(training_args.predict_with_generate)

    def parts_of(names: Sequence[str], *, with_prompts: bool) -> list[Part]:
        listings = get_dataset_list(names, data_args.dataset_dir)
        for name, listing in zip(names, listings, strict=True):
            require_supported(name, listing, stage)
        groups = [[listing] for listing in listings] if needs_a_mixture(listings, data_args) else [listings]
        return [part_of(group, with_prompts) for group in groups]

    def part_of(listings: Sequence[Any], with_prompts: bool) -> Part:
        model = model_args.model_name_or_path
        recipe = make_recipe(
            stage,
            template,
            tokenizer,
            processor,
            data_args,
            has_images=any(listing.images for listing in listings),
            with_prompts=with_prompts,
            config=model_config(model),
        )
        options = recipe_options(stage, template, data_args, with_prompts=with_prompts)
        # Runs that differ in any setting get folders of their own, so that neither rebuilds the other's.
        data = [os.path.abspath(data_args.dataset_dir), list(map(_deciding_the_rows, listings))]
        folder_name = digest([*data, model, options, essential(recipe.training.settings())])
        job = Job(
            out=cache_root.absolute() / folder_name,
            model=model,
            recipe=recipe,
            recipe_options=options,
            images=ImagePolicy(exif="ignore"),
            media_dir=os.path.abspath(data_args.media_dir),
            workers=data_args.preprocessing_num_workers,
            max_rejected=max_rejected,
            quiet=quiet or not training_args.should_log,
        )
        _build(job, listings, data_args, with_prompts)
        # Its encoder has already truncated, so only packs and blocks need the length.
        length = data_args.cutoff_len if data_args.packing else None
        rows = wanted = read_manifest(job.out).samples
        if asked := listings[0].num_samples:
            wanted = min(asked, data_args.max_samples or asked)
        return Part(functools.partial(CachedDataset, job.out, max_length=length), rows, wanted)

    def evaluated(names: Sequence[str]) -> CachedDataset:
        return for_evaluation(parts_of(names, with_prompts=generates), prompts_only=generates)

    module: dict[str, Any] = {}
    if data_args.dataset and data_args.val_size > 1e-6:
        parts = parts_of(data_args.dataset, with_prompts=generates)
        fraction = data_args.val_size
        if fraction > 1:  # it is a number of samples
            fraction = int(fraction) / sum(part.count_in(part.open(), part.wanted) for part in parts)
        split = {"val_fraction": fraction, "split_seed": training_args.seed}
        module["train_dataset"] = for_training(parts, data_args, split="train", **split)
        module["eval_dataset"] = for_evaluation(parts, split="val", prompts_only=generates, **split)
    elif data_args.dataset:
        module["train_dataset"] = for_training(parts_of(data_args.dataset, with_prompts=False), data_args)
    if data_args.eval_dataset and data_args.eval_on_each_dataset:
        module["eval_dataset"] = {name: evaluated([name]) for name in data_args.eval_dataset}
    elif data_args.eval_dataset:
        module["eval_dataset"] = evaluated(data_args.eval_dataset)
    return module


def require_supported(name: str, listing: Any, stage: str) -> None:
    if listing.load_from != "file":
        raise OptionError(
            f"The dataset {name} is loaded from {listing.load_from}; only file_name can be honoured."
        )
    if bool(listing.ranking) != (stage == PAIRS_STAGE):
        raise OptionError(
            f"The dataset {name} does not suit this stage: `stage: dpo` takes those with ranking in "
            "dataset_info.json, and the others take those without."
        )


def _deciding_the_rows(listing: Any) -> dict[str, Any]:
    """With any `num_samples`, all rows are cached."""
    return {**vars(listing), "num_samples": listing.num_samples and True}


def _build(job: Job, listings: Sequence[Any], data_args: Any, with_prompts: bool) -> None:
    def run(overwrite: bool) -> None:
        all_sources, readers = [], []
        for listing in listings:
            sources = open_sources(
                os.path.join(data_args.dataset_dir, listing.dataset_name), read_options(listing)
            )
            all_sources += sources
            readers.append(read_examples(listing, sources, data_args, with_prompts=with_prompts))
        run_build(
            dataclasses.replace(job, overwrite=overwrite), Inputs(all_sources, itertools.chain(*readers))
        )

    job.out.parent.mkdir(parents=True, exist_ok=True)
    # Held over both attempts, so that of several ranks that find the cache stale only the first rebuilds it.
    with filelock.FileLock(job.out.with_suffix(".lock")):
        try:
            run(overwrite=False)
        except StaleCacheError as error:
            if not data_args.overwrite_cache:
                ours = "Pass --overwrite (in Python, overwrite=True)"
                raise StaleCacheError(str(error).replace(ours, "Set overwrite_cache: true")) from None
            run(overwrite=True)
