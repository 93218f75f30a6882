"""LLaMA-Factory's trainers, fed by `GpuCachedLoader`."""

import functools
from typing import Any

from gpucache.integrations._pairs import PairTrainerMixin
from gpucache.integrations.transformers import CachedTrainerMixin


class _TuningMixin(CachedTrainerMixin):
    def save_predictions(self, dataset: Any, *arguments: Any, **options: Any) -> None:
        """It takes the prompts as a column."""
        if self.is_world_process_zero():
            prompts = {"input_ids": [item["input_ids"].tolist() for item in dataset]}
            super().save_predictions(prompts, *arguments, **options)


_MIXINS = {"sft": _TuningMixin, "pt": CachedTrainerMixin, "dpo": PairTrainerMixin}


def cached(stage: str, trainer: type, loader_options: dict[str, Any]) -> Any:
    kind = type(trainer.__name__, (_MIXINS[stage], trainer), {})
    return functools.partial(kind, loader_options=loader_options)
