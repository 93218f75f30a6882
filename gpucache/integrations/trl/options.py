"""What each option of TRL's `SFTConfig` and `DPOConfig` that concerns data means for a cache."""

from pathlib import Path
from typing import Any

from gpucache.errors import OptionError
from gpucache.loading.accepted import as_dataset, is_cached
from gpucache.loading.dataset import CachedDataset, with_max_length
from gpucache.recipes.composed import TrainingRecipe

_DEFAULT_MAX_LENGTH = 1024
# Each option of which only some values can be honoured, those values, and what to do about another.
_ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "truncation_mode": (("keep_start",), "A sample is cut at its end."),
    "eval_packing": ((None, False), "Evaluation is not packed, which does not change its loss."),
    "pad_to_multiple_of": ((None, "auto", 1, 2, 4, 8), "Batches are padded to a multiple of 8."),
    "dataset_text_field": (("text",), "Build the cache with --columns text=NAME."),
    "dataset_kwargs": ((None, {}, {"skip_prepare_dataset": True}), "The cache is prepared already."),
    "precompute_ref_log_probs": ((False,), "The reference model runs at each step."),
}


def require_honoured_for_pairs(args: Any) -> None:
    _require_usual_values(args)
    if args.padding_free:
        raise _refused(args, "padding_free", "Use train_sampling_strategy='group_by_length'.")


def require_honoured(args: Any, recipe: TrainingRecipe) -> None:
    _require_usual_values(args)
    is_in_blocks = recipe.task.block_length is not None
    if args.padding_free and not args.packing:
        raise _refused(
            args, "padding_free", "Use packing=True, or train_sampling_strategy='group_by_length'."
        )
    if args.packing and args.packing_strategy != "bfd" and not is_in_blocks:
        raise _refused(args, "packing_strategy", "Samples are never split between packs; use 'bfd'.")
    if is_in_blocks and not args.packing:
        raise _refused(args, "packing", "The recipe text joins documents into blocks, so set it to True.")
    _require_same_labels(args, recipe)
    _require_same_template(args, recipe)


def limited(dataset: CachedDataset, args: Any) -> CachedDataset:
    """`max_length` applies, unless it is at its default and the dataset has one of its own."""
    recipe = dataset.source.about.recipe
    if args.max_length in (None, recipe.max_length) or recipe.task.generates:
        return dataset
    if "max_length" not in recipe.limits:
        raise _refused(args, "max_length", "This cache takes no such limit, so set it to None.")
    if recipe.max_length is None or recipe.task.block_length == _DEFAULT_MAX_LENGTH:  # a block's default too
        return with_max_length(dataset, args.max_length)
    if args.max_length != _DEFAULT_MAX_LENGTH:
        raise _refused(
            args, "max_length", f"The CachedDataset has max_length={recipe.max_length}; give only one."
        )
    return dataset


def limited_evaluation(dataset: Any, args: Any) -> Any:
    if isinstance(dataset, dict):
        return {name: limited_evaluation(each, args) for name, each in dataset.items()}
    if is_cached(dataset):
        return limited(as_dataset(dataset), args)
    if dataset is not None:
        raise OptionError("eval_dataset must be a CachedDataset too, or a dict of them.")
    return None


def _require_usual_values(args: Any) -> None:
    for name, (values, remedy) in _ONLY.items():
        if getattr(args, name, values[0]) not in values:
            raise _refused(args, name, remedy)


def _require_same_labels(args: Any, recipe: TrainingRecipe) -> None:
    """Where neither option is given, the cache's own choice holds."""
    learns_all = recipe.task.block_length is not None or recipe.encoder_settings.get("train_on") == "all"
    for name in ("assistant_only_loss", "completion_only_loss"):
        if getattr(args, name) and learns_all:
            raise _refused(
                args, name, "This cache supervises every token. Build a chat without --train-on all."
            )
    if args.completion_only_loss is False and not args.assistant_only_loss and not learns_all:
        raise _refused(args, "completion_only_loss", "Build the cache with --train-on all.")


def _require_same_template(args: Any, recipe: TrainingRecipe) -> None:
    if args.chat_template_path is None:
        return
    path = Path(args.chat_template_path)
    if not path.is_file() or path.read_text(encoding="utf-8") != recipe.encoder_settings.get("chat_template"):
        raise _refused(
            args, "chat_template_path", "Build the cache with that template's file as --chat-template."
        )


def _refused(args: Any, name: str, remedy: str) -> OptionError:
    return OptionError(f"{name}={getattr(args, name)!r} cannot be honoured with a cache. {remedy}")
