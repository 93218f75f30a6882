"""The table of built-in recipes, by the name that a manifest has for each."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from gpucache.errors import CacheError, ModelError
from gpucache.recipes import own
from gpucache.recipes.byte_tokenizer import BYTES_MODEL
from gpucache.recipes.composed import TrainingRecipe
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.settings import from_settings
from gpucache.recipes.tasks.llamafactory import FactoryPretraining
from gpucache.recipes.tasks.preference import Preference
from gpucache.recipes.tasks.pretraining import Pretraining
from gpucache.recipes.tasks.protocol import Task
from gpucache.recipes.tasks.seq2seq import Seq2Seq
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tasks.visualglm import VisualGlmTask
from gpucache.recipes.visions.family import Family
from gpucache.recipes.visions.gemma3 import Gemma3
from gpucache.recipes.visions.gemma4 import Gemma4
from gpucache.recipes.visions.glm4v import Glm4v
from gpucache.recipes.visions.internvl import InternVl
from gpucache.recipes.visions.learned import LearnedVision
from gpucache.recipes.visions.llamafactory import FactoryVision
from gpucache.recipes.visions.llava import Llava
from gpucache.recipes.visions.none import NoVision
from gpucache.recipes.visions.protocol import Vision
from gpucache.recipes.visions.qwen_vl import QwenVl
from gpucache.recipes.visions.smolvlm import SmolVlm
from gpucache.recipes.visions.stock import StockVision
from gpucache.recipes.visions.visualglm import VisualGlmVision
from gpucache.store.cache import Cache
from gpucache.store.manifest import Manifest
from gpucache.store.settings import differences

FAMILIES: tuple[type[Family], ...] = (QwenVl, SmolVlm, Llava, Gemma3, Gemma4, Glm4v, InternVl)
LEARNED, SLOW = "chat/learned", "chat/stock"  # the two paths for a processor that has no family


class Kind(NamedTuple):
    vision: Callable[[Mapping[str, Any]], Vision]
    task: type[Task]
    encoder_settings: tuple[str, ...] = ()


def _plain(vision: type[Vision]) -> Callable[[Mapping[str, Any]], Vision]:
    return partial(from_settings, vision)


_CHAT_SETTINGS = ("train_on", "chat_template", "template_options", "added_stop")
KINDS = {
    **{f"chat/{family.name}": Kind(_plain(family), Supervised, _CHAT_SETTINGS) for family in FAMILIES},
    "visualglm": Kind(_plain(VisualGlmVision), VisualGlmTask),
    "seq2seq": Kind(_plain(NoVision), Seq2Seq),
    "text": Kind(_plain(NoVision), Pretraining, ("eos_id",)),
    "chat": Kind(_plain(NoVision), Supervised, _CHAT_SETTINGS),
    LEARNED: Kind(_plain(LearnedVision), Supervised, _CHAT_SETTINGS),
    SLOW: Kind(_plain(StockVision), Supervised, _CHAT_SETTINGS),
    "llamafactory/chat": Kind(_plain(NoVision), Supervised, _CHAT_SETTINGS),
    **{
        f"llamafactory/{family.name}": Kind(
            partial(FactoryVision.from_settings, family), Supervised, _CHAT_SETTINGS
        )
        for family in (QwenVl, Llava)
    },
    "llamafactory/text": Kind(_plain(NoVision), FactoryPretraining, ("eos_id", "end")),
}


def is_built_in(name: str) -> bool:
    return name in KINDS


def recipe_of(cache: Cache, users: Recipe | None = None) -> TrainingRecipe:
    """With all that the build has learned."""
    recipe = restore_recipe(cache.manifest, users)
    expansions = cache.expansions()
    return recipe.with_expansions(expansions) if expansions else recipe


def restore_recipe(manifest: Manifest, users: Recipe | None = None) -> TrainingRecipe:
    """The recipe that a cache was built with. A user's own must be handed in: a manifest never names code."""
    if users is not None:
        return _checked_own(manifest, own.for_training(users))
    name = manifest.recipe
    if name not in KINDS:
        raise ModelError(f"The cache was built with a recipe of its own, {name}. Pass it as recipe=.")
    if manifest.model == BYTES_MODEL and name == f"chat/{QwenVl.name}" and not manifest.images:
        name = "chat"  # without images there is no family: a text-only model would choke on Qwen's arguments
    kind, settings = KINDS[name], manifest.settings
    try:
        return TrainingRecipe(
            name=name,
            vision=kind.vision(settings),
            task=from_settings(Preference if settings.get("pairs") else kind.task, settings),
            encoder_settings={key: settings[key] for key in kind.encoder_settings if key in settings},
        )
    except (TypeError, KeyError) as error:
        raise CacheError(
            f"The cache's recipe settings are not understood ({error}). Upgrade gpucache."
        ) from None


def shown_name(name: str) -> str:
    """The two paths are no families that a user would know."""
    return "chat" if name in (LEARNED, SLOW) else name


def describe_name(name: str) -> tuple[str, str | None]:
    """The recipe and the family, as `gpucache info` gives them."""
    recipe, _, family = name.partition("/")
    return recipe, family or None


def _checked_own(manifest: Manifest, recipe: TrainingRecipe) -> TrainingRecipe:
    changes = differences(manifest.settings, recipe.settings(), recipe.defaults(), incidental=())
    if recipe.name != manifest.recipe or changes:
        raise ModelError(
            f"The cache was built with the recipe {manifest.recipe} {manifest.settings}, not with "
            f"{recipe.name} {recipe.settings()}. Pass the same recipe, or rebuild."
        )
    return recipe
