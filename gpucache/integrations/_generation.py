"""A trainer's `predict_with_generate`, from each sample's prompt."""

from typing import Any

import torch
from transformers import Seq2SeqTrainer

from gpucache.loading.batch import Batch
from gpucache.loading.dataset import CachedDataset, with_recipes


def with_references(dataset: CachedDataset) -> CachedDataset:
    """The same samples as prompts, with the answers that are left out as labels."""
    return with_recipes(dataset, lambda recipe: recipe.for_generation(with_answers=True))


def generate(trainer: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The new tokens, and the references."""
    model, inputs = trainer.model, trainer._prepare_inputs(batch)  # noqa: SLF001
    references = inputs.pop("labels")
    with torch.no_grad(), trainer.accelerator.autocast():
        tokens = model.generate(**inputs, **_options(trainer))
    if not model.config.is_encoder_decoder:
        tokens = tokens[:, inputs["input_ids"].shape[1] :]
    return tokens.contiguous(), references


def _options(trainer: Any) -> dict[str, Any]:
    """A Seq2SeqTrainer has worked them out, from its arguments and those of `evaluate` or `predict`."""
    options = getattr(trainer, "_gen_kwargs", None)
    if options is None:
        config = getattr(trainer.args, "generation_config", None)
        options = {
            "generation_config": config and Seq2SeqTrainer.load_generation_config(config),
            "max_length": getattr(trainer.args, "generation_max_length", None),
            "num_beams": getattr(trainer.args, "generation_num_beams", None),
        }
    return {name: value for name, value in options.items() if value is not None}
