"""TRL's DPOTrainer, fed by `GpuCachedLoader`."""

import functools
from collections.abc import Mapping
from typing import Any

import datasets
import torch
from accelerate.utils import gather
from trl import DPOConfig, DPOTrainer

from gpucache.errors import OptionError
from gpucache.integrations._pairs import PairTrainerMixin
from gpucache.integrations._patching import replaced
from gpucache.integrations.trl.options import limited, limited_evaluation, require_honoured_for_pairs
from gpucache.loading.accepted import as_dataset, is_cached
from gpucache.loading.batch import Batch
from gpucache.loading.loader import GpuCachedLoader
from gpucache.recipes.tokens import IGNORE


class CachedDPOTrainer(PairTrainerMixin, DPOTrainer):  # type: ignore[misc]
    """A DPOTrainer whose `train_dataset` and `eval_dataset` are `CachedDataset`s of pairs."""

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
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
            raise OptionError("train_dataset must be a CachedDataset. For other data, use DPOTrainer itself.")
        args, train_dataset = args or DPOConfig(), as_dataset(train_dataset)
        self._require_suitable(train_dataset)
        require_honoured_for_pairs(args)
        train_dataset = limited(train_dataset, args)
        # TRL takes only its own kind of dataset, and goes by the first row's columns in setting the model up.
        column = "images" if train_dataset.source.about.has_images else "prompt"
        super().__init__(
            model,
            ref_model,
            args,
            data_collator=data_collator,
            train_dataset=datasets.Dataset.from_dict({column: [None]}),
            eval_dataset=limited_evaluation(eval_dataset, args),
            processing_class=processing_class,
            loader_options=loader_options,
            **options,
        )
        self.train_dataset = train_dataset
        self._match_processor_and_cache()

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """TRL makes its own labels, and gathers metrics as if every rank had as many pairs."""
        counts = gather(torch.tensor([len(inputs.sample_ids)], device=self.accelerator.device)).tolist()
        inputs = dict(inputs)
        inputs["completion_mask"] = (inputs.pop("labels") != IGNORE).long()
        with replaced(self.accelerator, "gather", functools.partial(_gather_real, counts)):
            return super().compute_loss(model, inputs, *arguments, **options)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Trainer rebuilds a batch without its attributes."""
        prepared = inputs.copy()
        prepared.update(super()._prepare_inputs(inputs))
        return prepared

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _evaluation_loader(self, dataset: Any, *, wants_predictions: bool) -> GpuCachedLoader | None:
        dataset = limited_evaluation(dataset, self.args)
        return super()._evaluation_loader(dataset, wants_predictions=wants_predictions)


def _gather_real(counts: list[int], values: torch.Tensor) -> torch.Tensor:
    """`values` is a rank's total, or has one for each of its pairs. `counts` are each rank's real pairs."""
    if values.ndim == 0:
        totals: torch.Tensor = gather(values.reshape(1))
        return totals[[count > 0 for count in counts]]
    padded = torch.nn.functional.pad(values.detach(), (0, max(counts) - len(values)))
    by_rank = gather(padded).chunk(len(counts))
    return torch.cat([of_rank[:count] for of_rank, count in zip(by_rank, counts, strict=True)])
