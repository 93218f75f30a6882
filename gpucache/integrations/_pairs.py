"""What every trainer of preference pairs needs beyond `CachedTrainerMixin`."""

import dataclasses
from typing import Any

from gpucache.errors import OptionError
from gpucache.integrations.transformers import CachedTrainerMixin
from gpucache.loading.batch import Batch
from gpucache.loading.dataset import CachedDataset, with_recipes
from gpucache.loading.loader import GpuCachedLoader
from gpucache.recipes.composed import TrainingRecipe


class PairTrainerMixin(CachedTrainerMixin):
    """The loss is a mean over a batch's pairs. A filler would count in it, so the last step has none."""

    def _loader(self, dataset: CachedDataset, **options: Any) -> GpuCachedLoader:
        self._require_suitable(dataset)
        return super()._loader(with_recipes(dataset, _without_fillers), **options)

    def _evaluation_loader(self, dataset: Any, *, wants_predictions: bool) -> GpuCachedLoader | None:
        if wants_predictions:
            raise OptionError("Pairs give a loss and rewards, but nothing for predict or compute_metrics.")
        return super()._evaluation_loader(dataset, wants_predictions=False)

    def _require_suitable(self, dataset: CachedDataset) -> None:
        about = dataset.source.about
        if about.recipe.task.answers == 1:
            raise OptionError(
                f"{about.name} gives {about.recipe.task.gives}, and this trainer needs pairs. Build the "
                "cache from rows with chosen and rejected."
            )

    def _count_in_loss(self, batch: Batch) -> float:
        return len(batch.sample_ids)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> None:
        return None


def _without_fillers(recipe: TrainingRecipe) -> TrainingRecipe:
    task = dataclasses.replace(recipe.task, fills_last_step=False)  # type: ignore[type-var]
    return dataclasses.replace(recipe, task=task)
