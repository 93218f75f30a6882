"""transformers' Trainer, fed by `GpuCachedLoader`."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers.trainer
from torch.utils.data import RandomSampler, SequentialSampler
from transformers import Seq2SeqTrainer, Trainer

from gpucache._versions import require_transformers
from gpucache.decode.devices import warn_of_an_unused_gpu
from gpucache.errors import OptionError
from gpucache.integrations._feed import Feed
from gpucache.integrations._generation import generate, with_references
from gpucache.integrations._patching import replaced
from gpucache.integrations.accelerate import gather_for_metrics
from gpucache.loading.accepted import as_dataset, is_cached
from gpucache.loading.batch import Batch
from gpucache.loading.dataset import CachedDataset, give_model, give_processor
from gpucache.loading.loader import GpuCachedLoader
from gpucache.recipes.as_trained import as_trained
from gpucache.recipes.tokens import IGNORE

__all__ = ["CachedTrainer", "CachedTrainerMixin"]

_STATE_FILE = "gpucache_state.json"
_ORDER_OPTIONS = {"shuffle", "pack", "group_by_length"}
_DECODING_OPTIONS = {"backend", "dtype", "num_threads", "prefetch"}
_KEY_VALUE_CACHE = ("cache", "past_key_values")
# These outputs follow a rank's images and not its rows, so gathering them would hang or crash.
_NOT_BY_ROW = ("image_outputs", "image_hidden_states", "rope_deltas")

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class CachedTrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Put it before a Trainer subclass, as in `class Mine(CachedTrainerMixin, Seq2SeqTrainer)`.

    Args:
        loader_options: `pack`, `group_by_length` and `shuffle` for training; `backend`, `dtype`,
            `num_threads` and `prefetch` for every loader. The rest follows from the training arguments.
    """

    def __init__(
        self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        require_transformers("CachedTrainer", OptionError)
        self._loader_options = dict(loader_options or {})
        if unknown := self._loader_options.keys() - _ORDER_OPTIONS - _DECODING_OPTIONS:
            raise OptionError(f"{sorted(unknown)} belong in the training arguments or in the CachedDataset.")
        if options.get("data_collator") is not None:
            raise OptionError(
                "data_collator would be ignored, because the cache's recipe collates. Leave it out."
            )
        super().__init__(*arguments, **options)
        self._feed: Feed | None = None
        self._checkpoint: str | None = None
        self._loss_weight: float | None = None
        self._evaluated: torch.Tensor | None = None  # the summed loss and the tokens, while evaluating
        self._generates = False  # in this evaluation
        # On the instance, so that a subclass's own `compute_loss` is weighted too.
        self.compute_loss: Callable[..., Any] = functools.partial(self._weighted_loss, self.compute_loss)
        self._match_processor_and_cache()

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, CachedDataset):
            return super().get_train_dataloader()
        if self.train_dataset.source.about.recipe.task.generates:
            raise OptionError("train_dataset has no labels to train on. Open it without prompts_only.")
        order = {name: value for name, value in self._loader_options.items() if name in _ORDER_OPTIONS}
        if to_dict := getattr(getattr(self.model, "config", None), "to_dict", None):
            give_model(self.train_dataset, to_dict())
        loader = self._loader(
            self.train_dataset,
            batch_size=self._train_batch_size,
            seed=self.args.seed if self.args.data_seed is None else self.args.data_seed,
            drop_last=self.args.dataloader_drop_last,
            **{**self._sampling(), **order},
        )
        feed = Feed(loader)
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            if (saved := Path(self._checkpoint, _STATE_FILE)).exists():
                loader.load_state_dict(json.loads(saved.read_text()))
                feed.positioned = True
            else:
                warnings.warn(
                    f"{saved} is missing, so the epoch's samples start from the beginning.", stacklevel=2
                )
        self._feed = self._feed or feed  # a callback may ask for a loader of its own
        return feed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        loader = self._evaluation_loader(dataset, wants_predictions=self.compute_metrics is not None)
        return loader or super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._evaluation_loader(test_dataset, wants_predictions=True)
        return loader or super().get_test_dataloader(test_dataset)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._loss_weight = inputs.loss_weight if isinstance(inputs, Batch) else None
        try:
            return super().training_step(model, inputs, *arguments, **options)
        finally:
            self._loss_weight = None

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """The loss is the mean over all supervised tokens, so it does not depend on batches or ranks."""
        if not isinstance(dataloader, GpuCachedLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        self._generates = dataloader.dataset.source.about.recipe.task.generates
        self._evaluated = totals = torch.zeros(2, dtype=torch.float64)
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._evaluated = None
            dataloader.close()
        loss, tokens = self.accelerator.reduce(totals.to(self.args.device, torch.float32), "sum").tolist()
        if tokens:
            output.metrics[f"{options.get('metric_key_prefix', 'eval')}_loss"] = loss / tokens
        return output

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **options: Any
    ) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys, **options)
        self.gather_function = functools.partial(gather_for_metrics, self.accelerator, inputs.copy())
        if self._generates:
            return None, *generate(self, inputs)
        count = self._count_in_loss(inputs)
        usual = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", _KEY_VALUE_CACHE)
        ignored = [*(usual if ignore_keys is None else ignore_keys), *_NOT_BY_ROW]
        loss, logits, labels = super().prediction_step(
            model, inputs, prediction_loss_only, ignored, **options
        )
        if loss is not None:
            self._evaluated += torch.tensor([loss.item() * count, count], dtype=torch.float64)
        return loss, logits, labels

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        if not isinstance(self.train_dataset, CachedDataset):
            return super()._inner_training_loop(*arguments, **options)
        self._checkpoint = options.get("resume_from_checkpoint")
        self._feed = None
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if self.args.world_size > 1 and self.model_wrapped is self.model and not sharded:
            # An earlier `evaluate` leaves this mark, and accelerate then trains each rank apart, without DDP.
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._close_feed)
            if not hasattr(Trainer, "get_resumed_dataloader"):  # older versions have no hook
                stack.enter_context(replaced(transformers.trainer, "skip_first_batches", Feed.after))
            return super()._inner_training_loop(*arguments, **options)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Feed):
            return dataloader.after(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _match_processor_and_cache(self) -> None:
        """The cache must be this processor's, and the one that is saved must serve what was trained."""
        self._given_processor = self.processing_class
        if is_cached(self.train_dataset):
            self.train_dataset: Any = as_dataset(self.train_dataset)
        if isinstance(self.train_dataset, CachedDataset) and self._given_processor is not None:
            give_processor(self.train_dataset, self._given_processor)
            about = self.train_dataset.source.about
            self.processing_class: Any = as_trained(
                self._given_processor, about.recipe, about.processor_options
            )

    def _require_suitable(self, dataset: CachedDataset) -> None:
        about = dataset.source.about
        if about.recipe.task.answers > 1:
            raise OptionError(
                f"{about.name} has preference pairs, and this trainer would learn the rejected answers too. "
                "Use CachedDPOTrainer."
            )

    def _count_in_loss(self, batch: Batch) -> float:
        """This rank's supervised tokens: its weight is the world size times its share of the step's."""
        return float(batch.loss_weight * batch.num_tokens / self.args.world_size)

    def _close_feed(self) -> None:
        if self._feed is not None:
            self._feed.loader.close()
        self._checkpoint = None

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self._feed is not None and self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self._feed.loader.state_dict()))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if self._evaluated is not None:
            return None  # each rank's own mean, which `prediction_step` weights
        if self._averages_over_ranks:
            batch_samples = [_without_filler_labels(batch) for batch in batch_samples]
        return super()._get_num_items_in_batch(batch_samples, device)

    def _weighted_loss(self, compute_loss: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        loss = compute_loss(*arguments, **options)
        if self._loss_weight is None:
            return loss
        # Where Trainer has divided by all ranks' tokens itself, only a rank that holds a filler is left to
        # cancel.
        is_weighted_already = options.get("num_items_in_batch") is not None and self._averages_over_ranks
        if is_weighted_already and self._loss_weight != 0:
            return loss
        return loss * self._loss_weight

    @property
    def _averages_over_ranks(self) -> bool:
        return getattr(self.args, "average_tokens_across_devices", False)

    def _sampling(self) -> dict[str, bool]:
        strategy = getattr(self.args, "train_sampling_strategy", None)
        if strategy == "group_by_length" or getattr(self.args, "group_by_length", False):
            return {"group_by_length": True}
        sampler = strategy if strategy == "batch_rebalance" else self._get_train_sampler()
        if type(sampler) not in (RandomSampler, SequentialSampler):
            raise OptionError(
                f"The sampler {sampler!r} cannot be honoured. Use loader_options to set the order."
            )
        return {"shuffle": isinstance(sampler, RandomSampler)}

    def _evaluation_loader(self, dataset: Any, *, wants_predictions: bool) -> GpuCachedLoader | None:
        if not is_cached(dataset):
            return None
        dataset = as_dataset(dataset)
        if self.args.batch_eval_metrics:
            raise OptionError(
                "batch_eval_metrics is not supported. Use preprocess_logits_for_metrics to save memory."
            )
        task = dataset.source.about.recipe.task
        wants_predictions = wants_predictions and not self.args.prediction_loss_only
        if task.generates and not wants_predictions:
            raise OptionError("Prompts have no loss to evaluate. Give compute_metrics, or call predict.")
        generates = wants_predictions and getattr(self.args, "predict_with_generate", False)
        generates_by_itself = task.has_separate_target and isinstance(self, Seq2SeqTrainer)
        if task.generates or (generates and not generates_by_itself):
            dataset = with_references(dataset)
        return self._loader(
            dataset, batch_size=self.args.eval_batch_size, shuffle=False, processor=self._given_processor
        )

    def _loader(self, dataset: CachedDataset, **options: Any) -> GpuCachedLoader:
        self._require_suitable(dataset)
        for kind in ("tp", "cp", "sp"):
            if getattr(self, f"get_{kind}_size", lambda: 1)() > 1:
                raise OptionError(
                    f"{kind}_size above 1 is not supported: every rank is given samples of its own."
                )
        if self.args.device.type == "cpu" and not self.args.use_cpu:
            warn_of_an_unused_gpu(to_silence="Set use_cpu=True")
        decoding = {name: value for name, value in self._loader_options.items() if name in _DECODING_OPTIONS}
        ranks = {"rank": self.args.process_index, "world_size": self.args.world_size}
        return GpuCachedLoader(dataset, device=self.args.device, **ranks, **decoding, **options)


def _without_filler_labels(batch: Any) -> Any:
    """A rank with no real sample has a filler's labels, which must not be counted."""
    if getattr(batch, "loss_weight", 1) == 0:
        return {"labels": torch.full_like(batch["labels"], IGNORE)}
    return batch


class CachedTrainer(CachedTrainerMixin, Trainer):  # type: ignore[misc]
    """A Trainer whose `train_dataset` and `eval_dataset` are `CachedDataset`s."""
