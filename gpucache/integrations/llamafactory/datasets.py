"""The replacement for LLaMA-Factory's `get_dataset`: builds or checks a cache, and opens it."""

import collections
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from llamafactory.data.converter import get_dataset_converter
from llamafactory.data.parser import get_dataset_list

from gpucache.builder.coordinator import run_build
from gpucache.builder.job import ImagePolicy, Job
from gpucache.errors import OptionError, RowError, StaleCacheError
from gpucache.integrations.llamafactory.encoder import encoder_settings, make_recipe
from gpucache.loading.dataset import CachedDataset
from gpucache.recipes.chat import Chat
from gpucache.recipes.processors import model_config
from gpucache.sources.discover import open_sources
from gpucache.sources.example import Example, Turn
from gpucache.sources.reader import ReadRow, read_rows
from gpucache.sources.source import ReadOptions, Source
from gpucache.sources.values import as_images, as_text, is_blank
from gpucache.store.settings import digest, essential

_COLUMNS = (
    "prompt",
    "query",
    "response",
    "messages",
    "system",
    "tools",
    "history",
    "images",
    "videos",
    "audios",
)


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
) -> dict[str, Any]:
    def open_cache(names: Sequence[str]) -> Any:
        listed = [
            _checked(name, each)
            for name, each in zip(names, get_dataset_list(names, data_args.dataset_dir), strict=True)
        ]
        has_images = any(each.images for each in listed)
        recipe = make_recipe(stage, template, tokenizer, processor, data_args, has_images=has_images)
        if isinstance(recipe, Chat):
            recipe = dataclasses.replace(
                recipe, model_type=model_config(model_args.model_name_or_path).get("model_type")
            )
        settings = encoder_settings(stage, template, data_args)
        # Runs that differ in any setting get folders of their own, so that neither rebuilds the other's.
        key = [
            os.path.abspath(data_args.dataset_dir),
            [vars(each) for each in listed],
            model_args.model_name_or_path,
        ]
        job = Job(
            out=cache_root.absolute() / digest([*key, settings, essential(recipe.settings())]),
            model=model_args.model_name_or_path,
            recipe=recipe,
            images=ImagePolicy(exif="ignore"),
            recipe_options=settings,
            media_dir=os.path.abspath(data_args.media_dir),
            workers=data_args.preprocessing_num_workers,
            max_rejected=max_rejected,
            quiet=not training_args.should_log,
        )
        _build(job, listed, data_args)
        # Its encoder has already truncated, so only packs and blocks need the length.
        length = data_args.cutoff_len if data_args.packing else None
        return functools.partial(CachedDataset, job.out, max_length=length)

    module: dict[str, Any] = {}
    if data_args.dataset and data_args.val_size > 1e-6:
        dataset, size = open_cache(data_args.dataset), data_args.val_size
        split = {
            "val_fraction": int(size) / len(dataset()) if size > 1 else size,
            "split_seed": training_args.seed,
        }
        module = {
            "train_dataset": dataset(split="train", **split),
            "eval_dataset": dataset(split="val", **split),
        }
    elif data_args.dataset:
        module["train_dataset"] = open_cache(data_args.dataset)()
    if data_args.eval_dataset and data_args.eval_on_each_dataset:
        module["eval_dataset"] = {name: open_cache([name])() for name in data_args.eval_dataset}
    elif data_args.eval_dataset:
        module["eval_dataset"] = open_cache(data_args.eval_dataset)()
    return module


def _checked(name: str, listed: Any) -> Any:
    if listed.load_from != "file":
        raise OptionError(
            f"The dataset {name} is loaded from {listed.load_from}; only file_name can be honoured."
        )
    for option in ("ranking", "num_samples"):
        if getattr(listed, option):
            raise OptionError(
                f"{option} of the dataset {name} cannot be honoured. Remove it from dataset_info.json."
            )
    return listed


def _build(job: Job, listed: Sequence[Any], data_args: Any) -> None:
    def run(overwrite: bool) -> None:
        groups = [
            (each, open_sources(os.path.join(data_args.dataset_dir, each.dataset_name), _reading(each)))
            for each in listed
        ]
        rows = itertools.chain.from_iterable(_rows(each, sources, data_args) for each, sources in groups)
        run_build(
            dataclasses.replace(job, overwrite=overwrite),
            [s for _, sources in groups for s in sources],
            rows,
        )

    job.out.parent.mkdir(parents=True, exist_ok=True)
    # Held over both attempts, so that of several ranks that find the cache stale only the first rebuilds it.
    with filelock.FileLock(job.out.with_suffix(".lock")):
        try:
            run(overwrite=False)
        except StaleCacheError as error:
            if not data_args.overwrite_cache:
                raise StaleCacheError(
                    str(error).replace("Pass --overwrite", "Set overwrite_cache: true")
                ) from None
            run(overwrite=True)


def _reading(listed: Any) -> ReadOptions:
    """Tells the containers which columns matter, and so which line of a table is its header."""
    columns = {name: column for name in _COLUMNS if (column := getattr(listed, name))}
    return ReadOptions(columns={**columns, "text": listed.prompt or "text"})


def _rows(listed: Any, sources: Sequence[Source], data_args: Any) -> Iterator[ReadRow]:
    converter = copy.copy(get_dataset_converter(listed.formatting, listed, data_args))
    converter._find_medias = lambda medias: medias  # found later, many at a time
    return itertools.islice(read_rows(sources, functools.partial(_example, converter)), data_args.max_samples)


def _example(converter: Any, row: Mapping[str, Any], source: Source) -> Example:
    try:
        aligned = converter(collections.defaultdict(lambda: None, row))  # a table's absent cell is None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RowError("malformed row", f"{error!r}; check its columns in dataset_info.json") from None
    if not is_blank(aligned["_videos"]) or not is_blank(aligned["_audios"]):
        raise RowError("unsupported field", "only text and images are cached; remove the video or audio")
    preamble = [{"role": name, "content": aligned[f"_{name}"]} for name in ("system", "tools")]
    messages = [*preamble, *aligned["_prompt"], *aligned["_response"]]
    turns = tuple(Turn(each["role"], (as_text(each["content"], each["role"]),)) for each in messages)
    return Example(turns, as_images(aligned["_images"]))
