"""`build_cache`: from the user's options to a job."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpucache.builder.arguments import (
    checked_chat_options,
    checked_columns,
    checked_encoding,
    checked_formats,
    checked_keys,
)
from gpucache.builder.coordinator import run_build
from gpucache.builder.job import ImagePolicy, Job
from gpucache.builder.read.cache_rows import CacheSource, is_cache
from gpucache.builder.read.inputs import Inputs
from gpucache.errors import CacheError, OptionError, require_choice, require_integers
from gpucache.recipes import own
from gpucache.recipes.byte_tokenizer import BYTES_MODEL
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.compose import RECIPE_CHOICES, default_recipe, for_pairs, make_recipe
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.encoders.turns import ONLY_THE_CHOSEN
from gpucache.recipes.processors import (
    config_beside,
    context_length,
    has_images,
    is_name,
    load_processor,
    model_config,
    require_effective,
    tokenizer_of,
    with_overrides,
)
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.registry import is_built_in
from gpucache.sources.discover import Data, open_sources
from gpucache.sources.example import Example
from gpucache.sources.reader import ReadRow, read_by_schema
from gpucache.sources.source import ReadOptions
from gpucache.sources.storage import is_url
from gpucache.store.manifest import read_manifest
from gpucache.store.settings import as_json

_ROWS_PEEKED = 256


def build_cache(
    data: Data,
    *,
    out: str | os.PathLike[str],
    model: Any = None,
    recipe: str | Recipe | None = None,
    media_dir: str | os.PathLike[str] | None = None,
    store: str = "raw",
    max_pixels: int | None = None,
    workers: int | None = None,
    max_rejected: float = 0.05,
    encoding: str | None = None,
    exif: str = "apply",
    overwrite: bool = False,
    ray_address: str | None = None,
    columns: Mapping[str, str] | None = None,
    prompt: str | None = None,
    response: str | None = None,
    ignore: Iterable[str] | None = None,
    unanswered: bool = False,
    train_on: str = "assistant",
    chat_template: str | os.PathLike[str] | None = None,
    template_options: Mapping[str, Any] | None = None,
    processor_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    fingerprint: str | None = None,
    allow_urls: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    max_image_pixels: int = ImagePolicy.max_image_pixels,
    max_image_bytes: int = ImagePolicy.max_image_bytes,
    max_row_bytes: int = ReadOptions.max_row_bytes,
    max_json_depth: int = ReadOptions.max_json_depth,
    max_images: int = ReadOptions.max_images,
    quiet: bool = False,
) -> Path:
    """Build a cache in one pass, or resume it, extend it or find it up to date. Returns its folder.

    The options are those of `gpucache build --help`; `columns` and the three `..._options` are dicts, and
    `ignore` is a list. Safe to call from every rank at once.

    Args:
        data: files, globs, folders, URLs or caches, or any iterable of dicts.
        model: a hub name, a folder, "bytes", or a processor or tokenizer object.
        recipe: "visualglm", "chat", "seq2seq", "text" or a `Recipe` of your own. By default, the model's.
        chat_template: a Jinja file, or a template's text, in place of the model's.
        fingerprint: names the content of rows from Python. Without it they are never reused or resumed.
    """
    require_integers(
        1,
        max_pixels=max_pixels,
        max_row_bytes=max_row_bytes,
        max_json_depth=max_json_depth,
        max_images=max_images,
    )
    chat = checked_chat_options(train_on, chat_template, template_options)
    if not isinstance(recipe, Recipe):
        require_choice("recipe", recipe or "chat", RECIPE_CHOICES)
    if unanswered and recipe not in (None, "chat", "seq2seq"):
        raise OptionError("unanswered applies only to the recipes chat and seq2seq.")
    if is_url(os.fspath(out)):
        raise OptionError(
            f"out must be a local or mounted folder, because a cache is memory-mapped, not {out}"
        )
    policy = ImagePolicy(
        store=store, exif=exif, max_image_pixels=max_image_pixels, max_image_bytes=max_image_bytes
    )
    mapped = checked_columns(columns or {})
    prompt_format, response_format = checked_formats(prompt, response, mapped)
    reading = ReadOptions(
        encoding=checked_encoding(encoding),
        columns=mapped,
        prompt=prompt_format,
        response=response_format,
        ignore=checked_keys(ignore),
        unanswered=bool(unanswered),
        wants_documents=recipe == "text",
        storage_options=storage_options or {},
        max_row_bytes=max_row_bytes,
        max_json_depth=max_json_depth,
        max_images=max_images,
    )
    inputs = _open(data, reading, fingerprint)
    schema, rows = _peek_schema(inputs.rows, maps_img="img" in (columns or {}))
    if schema == "preference" and recipe not in (None, "chat"):
        raise OptionError(
            f"The rows are preference pairs, which only the recipe chat takes. {ONLY_THE_CHOSEN}."
        )
    overrides = as_json(dict(processor_options or {}))
    if max_pixels is not None:
        overrides["max_pixels"] = int(max_pixels)
    folder = Path(out).expanduser().absolute()
    if not overwrite and any(cache.folder.resolve() == folder.resolve() for cache in inputs.caches):
        raise OptionError(
            f"{out} is both a source and the result. Give another --out, or --overwrite to replace it."
        )
    as_built = None if overwrite else _recipe_of_cache_in(folder)
    config: Mapping[str, Any] = {}
    if isinstance(recipe, Recipe):
        chosen = own.for_building(_own_recipe(recipe, model, overrides, chat))
    else:
        chosen, config = _built_in_recipe(recipe, model, schema, overrides, chat, trust_remote_code, as_built)
        if schema == "preference":
            chosen = for_pairs(chosen)
    vision = chosen.training.vision
    if store != "raw" and vision.pixels is None:
        takes_images = has_images(chosen.encoder.processor)
        reason = "runs its stock processor at load time" if takes_images else "takes no images"
        raise OptionError(f"store={store!r} does not apply: this model {reason}.")
    job = Job(
        out=folder,
        model=os.fspath(model) if is_name(model) else _name_of(chosen.encoder.processor or recipe),
        recipe=chosen,
        images=policy,
        recipe_options=overrides,
        storage_options=reading.storage_options,
        media_dir=None if media_dir is None else _absolute(os.fspath(media_dir)),
        allow_urls=allow_urls,
        workers=workers,
        ray_address=ray_address,
        max_rejected=max_rejected,
        context_length=context_length(chosen.encoder.processor, config),
        overwrite=overwrite,
        quiet=quiet,
    )
    run_build(job, inputs._replace(rows=rows))
    return job.out


def _open(data: Data, reading: ReadOptions, fingerprint: str | None) -> Inputs:
    """Caches come first, and files may add rows."""
    names: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    cached = [CacheSource(os.fspath(name), reading) for name in itertools.takewhile(is_cache, names)]
    others = names[len(cached) :]
    if misplaced := next(filter(is_cache, others[:_ROWS_PEEKED]), None):
        raise OptionError(f"{misplaced} is a cache. Name it before the files whose rows are to follow it.")
    files = [] if cached and not others else open_sources(others if cached else data, reading, fingerprint)
    readers = [source.read() for source in cached] + ([read_by_schema(files)] if files else [])
    caches = [source.cache for source in cached]
    return Inputs([*cached, *files], itertools.chain(*readers), caches, is_by_schema=not cached)


def _peek_schema(rows: Iterator[ReadRow], *, maps_img: bool) -> tuple[str, Iterator[ReadRow]]:
    """The first schema that has images or turns; failing that, the commoner of "pair" and "text".

    It is "preference" if the first example is such a pair.
    """
    seen = []
    plain = collections.Counter[str]()
    for row in itertools.islice(rows, _ROWS_PEEKED):
        seen.append(row)
        example = row.example
        if isinstance(example, Example):
            schema = "preference" if example.rejected and not plain else example.schema
            has_details = bool(example._replace(unanswered=False).details())
            if schema == "pair" and (example.images or len(example.turns) > 2 or has_details):
                schema = "visualglm" if maps_img else "messages"
            if schema not in ("pair", "text"):
                return schema, itertools.chain(seen, rows)
            plain[schema] += 1
    return max(plain, key=plain.__getitem__, default="messages"), itertools.chain(seen, rows)


def _built_in_recipe(
    choice: str | None,
    model: Any,
    schema: str,
    overrides: Mapping[str, Any],
    chat: ChatOptions,
    trust_remote_code: bool,
    as_built: str | None,
) -> tuple[BuildRecipe, Mapping[str, Any]]:
    """And the model's configuration."""
    if model is None:
        raise OptionError(
            "model is needed: a hub name, a folder, 'bytes', or a processor or tokenizer object"
        )
    processor = load_processor(model, trust_remote_code=trust_remote_code)
    config = model_config(model)
    if choice is None and chat.template_settings():
        choice = "chat"
    choice = choice or default_recipe(processor, config, schema)
    if model == BYTES_MODEL and overrides.keys() == {"max_pixels"}:  # it has a vision, but no image processor
        recipe = make_recipe(choice, processor, chat)
        return BuildRecipe(recipe.encoder, recipe.training.limited(overrides)), config
    if as_built is None:
        require_effective(processor, overrides)
    known = config or config_beside(processor)
    return make_recipe(choice, with_overrides(processor, overrides), chat, known, as_built=as_built), config


def _recipe_of_cache_in(folder: Path) -> str | None:
    try:
        return read_manifest(folder).recipe
    except (CacheError, OSError):  # the build will say so, if it matters
        return None


def _own_recipe(recipe: Recipe, model: Any, overrides: Mapping[str, Any], chat: ChatOptions) -> Recipe:
    if overrides or chat.given():
        names = ", ".join(["max_pixels", *chat.given()])
        raise OptionError(f"{names} and processor_options do not apply to a recipe of your own.")
    if is_built_in(getattr(recipe, "name", "text")):
        raise OptionError(f"{type(recipe).__name__} needs a `name` that no built-in recipe has.")
    return recipe if model is None else dataclasses.replace(recipe, processor=load_processor(model))


def _name_of(model: Any) -> str:
    return getattr(tokenizer_of(model), "name_or_path", "") or type(model).__name__


def _absolute(location: str) -> str:
    return location if is_url(location) else os.path.abspath(os.path.expanduser(location))
