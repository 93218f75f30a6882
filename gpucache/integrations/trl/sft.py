"""TRL's SFTTrainer, fed by `GpuCachedLoader`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import datasets
import torch
from trl import SFTConfig, SFTTrainer

from gpucache.errors import OptionError
from gpucache.integrations._patching import replaced
from gpucache.integrations.transformers import CachedTrainerMixin
from gpucache.integrations.trl.options import limited, limited_evaluation, require_honoured
from gpucache.loading.accepted import as_dataset, is_cached
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.loader import GpuCachedLoader
from gpucache.recipes.processors import has_images

# What TRL is told while it sets itself up, because the cache and the loader do these things.
_DONE_ELSEWHERE = {
    "packing": False,
    "padding_free": False,
    "assistant_only_loss": False,
    "chat_template_path": None,
    "dataset_kwargs": {"skip_prepare_dataset": True},
}


class CachedSFTTrainer(CachedTrainerMixin, SFTTrainer):  # type: ignore[misc]
    """An SFTTrainer whose `train_dataset` and `eval_dataset` are `CachedDataset`s. It packs images too."""

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not is_cached(train_dataset):
            raise OptionError("train_dataset must be a CachedDataset. For other data, use SFTTrainer itself.")
        if options.get("formatting_func") is not None:
            raise OptionError(
                "formatting_func cannot be honoured. Build the cache with --prompt and --response."
            )
        args, train_dataset = _as_sft_config(args), as_dataset(train_dataset)
        recipe = train_dataset.source.about.recipe
        require_honoured(args, recipe)
        train_dataset = limited(train_dataset, args)
        order = {"pack": bool(args.packing) and recipe.task.block_length is None}
        if args.shuffle_dataset:
            order["shuffle"] = True

        with contextlib.ExitStack() as stack:
            for name, value in _DONE_ELSEWHERE.items():
                stack.enter_context(replaced(args, name, value))
            super().__init__(
                model,
                args,
                data_collator=data_collator,
                train_dataset=_stand_in(train_dataset, processing_class),
                eval_dataset=limited_evaluation(eval_dataset, args),
                processing_class=processing_class,
                loader_options={**order, **(loader_options or {})},
                **options,
            )
        self.train_dataset = train_dataset
        self._match_processor_and_cache()

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """TRL counts a batch's tokens by its mask, or else by its positions, of which M-RoPE has several."""
        tokens = inputs["input_ids"].numel()
        positions_per_token = 1
        if isinstance(inputs.get("attention_mask"), dict):
            inputs["attention_mask"] = _Masks(inputs["attention_mask"], tokens)
        elif "attention_mask" not in inputs:
            positions_per_token = inputs["position_ids"].numel() // tokens
        counted_before: int = self._total_train_tokens
        result = super().compute_loss(model, inputs, *arguments, **options)
        counted = (self._total_train_tokens - counted_before) // positions_per_token
        self._total_train_tokens: int = counted_before + counted
        if counted:
            self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return result

    def _evaluation_loader(self, dataset: Any, *, wants_predictions: bool) -> GpuCachedLoader | None:
        dataset = limited_evaluation(dataset, self.args)
        return super()._evaluation_loader(dataset, wants_predictions=wants_predictions)

    def _reject_skip_prepare_without_labels(self, by_name: Mapping[str, Any], data_collator: Any) -> None:
        """A cache always has labels, and no column names for TRL to look at."""


class _Masks(dict[str, torch.Tensor]):
    """A mask for each kind of layer, which TRL can sum as it would an ordinary one."""

    def __init__(self, masks: Any, tokens: int = 0) -> None:
        super().__init__(masks)
        self._tokens = tokens

    def sum(self) -> torch.Tensor:
        return torch.tensor(self._tokens, device=next(iter(self.values())).device)


def _as_sft_config(args: Any) -> Any:
    if args is None:
        return SFTConfig()
    if isinstance(args, SFTConfig):
        return args
    return SFTConfig(**{**args.to_dict(), "hub_token": args.hub_token})


def _stand_in(dataset: CachedDataset, processor: Any) -> Any:
    """TRL takes only its own kind of dataset, and goes by the first row's columns in setting the model up."""
    about = dataset.source.about
    row: dict[str, Any] = {"input_ids": [0], "labels": [0]}
    if about.has_images and (processor is None or has_images(processor)):
        row["images"] = []
    if "train_on" in about.recipe.encoder_settings:  # so that generation will stop where a turn ends
        row["messages"] = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    return datasets.Dataset.from_list([row])
