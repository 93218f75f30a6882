"""The source that holds all of a cache's samples."""

from gpucache.loading.samples.blocks import Blocks
from gpucache.loading.samples.cached import CachedSamples
from gpucache.loading.samples.pairs import PairSamples
from gpucache.loading.samples.prompts import PromptSamples
from gpucache.recipes.composed import TrainingRecipe
from gpucache.store.cache import Cache

_BY_NAME = {"records": CachedSamples, "blocks": Blocks, "prompts": PromptSamples, "pairs": PairSamples}


def samples_of(cache: Cache, recipe: TrainingRecipe) -> CachedSamples:
    return _BY_NAME[recipe.task.reads](cache, recipe)
