"""The source that holds all of a cache's samples."""

from gpucache.loading.samples.blocks import Blocks
from gpucache.loading.samples.cached import CachedSamples
from gpucache.recipes.composed import TrainingRecipe
from gpucache.store.cache import Cache


def samples_of(cache: Cache, recipe: TrainingRecipe) -> CachedSamples:
    if recipe.task.block_length is None:
        return CachedSamples(cache, recipe)
    return Blocks(cache, recipe, recipe.task.block_length)
