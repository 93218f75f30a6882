"""Connects a dataset to the plan, which knows only numbers."""

from gpucache.errors import OptionError
from gpucache.loading.dataset import CachedDataset
from gpucache.plan.order import Order
from gpucache.recipes.visions.stock import Stock


def make_order(
    dataset: CachedDataset, *, shuffle: bool, seed: int, pack: bool, group_by_length: bool
) -> Order:
    recipe = dataset._recipe
    if group_by_length and isinstance(recipe, Stock):
        raise recipe.refusal("group_by_length=True")
    if pack:
        recipe.require_packable()
        if recipe.max_length is None:
            raise OptionError("pack=True needs max_length, the length of a pack.")

    return Order(
        selection=dataset._selection,
        measure=lambda positions: dataset._samples.measure(positions).table(),
        shuffle=shuffle,
        seed=seed,
        group_by_length=group_by_length,
        pack_length=recipe.max_length if pack else None,
    )
