"""Adapts a user's `Recipe` to the seams. Whatever it overrides is called."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gpucache._numbers import Ints, in_pieces
from gpucache.errors import OptionError
from gpucache.recipes.composed import BuildRecipe, Limits, TrainingRecipe
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.plain_example import as_plain
from gpucache.recipes.recipe import Recipe, RecipeVision
from gpucache.recipes.settings import defaults_of
from gpucache.recipes.tasks.cut import Cut, Sizes
from gpucache.recipes.tasks.protocol import Packing
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tokens import Segment, Sequences, StoredIds, Tokens
from gpucache.sources.example import Example
from gpucache.store.index import IndexView
from gpucache.store.settings import Settings


def for_training(recipe: Recipe) -> "OwnRecipe":
    task = _OwnTask(pad_id=recipe.pad_id, max_length=recipe.max_length, recipe=recipe)
    return OwnRecipe(name=recipe.name, vision=RecipeVision(recipe), task=task, recipe=recipe)


def for_building(recipe: Recipe) -> BuildRecipe:
    return BuildRecipe(_OwnEncoder(recipe), for_training(recipe))


@dataclass(frozen=True, kw_only=True)
class OwnRecipe(TrainingRecipe):
    recipe: Recipe

    def settings(self) -> Settings:
        return self.recipe.settings()

    def defaults(self) -> Settings:
        """Those of the base class alone. A field that the user has added may well change the tokens."""
        return {name: value for name, value in defaults_of(Recipe()).items() if name in self.settings()}

    @property
    def limits(self) -> dict[str, int | None]:
        return {name: getattr(self.recipe, name) for name in self.recipe.limits}

    @property
    def max_length(self) -> int | None:
        return self.recipe.max_length

    def limited(self, limits: Limits) -> TrainingRecipe:
        return for_training(self.recipe.limited(limits))

    def for_generation(self, *, with_answers: bool) -> TrainingRecipe:
        raise OptionError("prompts_only does not apply to a recipe of your own.")

    def keeps_all(self, built: TrainingRecipe, safe_length: int) -> bool:
        assert isinstance(built, OwnRecipe)
        return self.recipe.keeps_all(built.recipe, safe_length)

    def cut(self, view: IndexView) -> Cut:
        kind = type(self.recipe)
        if kind.measure is Recipe.measure and kind.segment is Recipe.segment:
            return super().cut(view)  # the same result, for all samples at once
        return _OwnCut(self, view)

    def safe_length(self, view: IndexView) -> int:
        return self.recipe.safe_length(view)

    def notes(self, view: IndexView) -> dict[str, int]:
        return self.recipe.notes(view)

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        return self.recipe.batch(sequences, length, target_length)

    def packing(self) -> Packing:
        self.recipe.require_packable()
        return self.recipe.packed_batch


@dataclass(frozen=True, kw_only=True)
class _OwnTask(Supervised):
    recipe: Recipe

    def count_supervised(self, labels: Ints) -> int:
        return self.recipe.count_supervised(labels)


@dataclass(frozen=True)
class _OwnCut:
    adapter: OwnRecipe
    view: IndexView

    @property
    def sizes(self) -> Sizes:
        return self.adapter.recipe.measure(self.view)

    def apply(self, stored: Sequence[StoredIds]) -> list[Segment]:
        view = self.view
        spans = in_pieces(view.spans.tolist(), view.samples["spans"])
        slots = in_pieces(view.slots["position"].tolist(), view.samples["slots"])
        geometries = in_pieces(self.adapter.expand(view).geometries(), view.samples["slots"])
        return list(map(self.adapter.recipe.segment, map(Tokens, stored, spans, slots), geometries))


class _OwnEncoder(Encoder):
    takes_any_length = True

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.processor = recipe.processor
        self.uses_template = recipe.name.startswith("chat")  # nothing else can tell

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        return self._recipe.encode(as_plain(example))
