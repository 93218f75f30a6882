"""A recipe is an encoder, a vision and a task. Training needs only the last two."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpucache.errors import OptionError, require_integers
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.expansion import Expansion, expand
from gpucache.recipes.geometry import Geometry, remembered
from gpucache.recipes.settings import defaults_of, settings_of
from gpucache.recipes.tasks.cut import Cut
from gpucache.recipes.tasks.protocol import Packing, Task
from gpucache.recipes.tokens import Segment, Sequences
from gpucache.recipes.visions.protocol import Vision
from gpucache.store.expansions import ExpansionTable
from gpucache.store.index import IndexView
from gpucache.store.settings import Settings, stored_settings

_LEAVE_IT_OUT = "Leave the option out"

Limits = Mapping[str, int | None]


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe:
    """What a cache's manifest restores. Its methods are those that need both the vision and the task."""

    name: str
    vision: Vision
    task: Task
    encoder_settings: Settings = field(default_factory=dict)

    def settings(self) -> Settings:
        """As the manifest has them."""
        settings = {**self.encoder_settings, **settings_of(self.vision), **settings_of(self.task)}
        return stored_settings(self.name, settings, self.defaults())

    def defaults(self) -> Settings:
        return {**defaults_of(self.vision), **defaults_of(self.task)}

    @property
    def limits(self) -> dict[str, int | None]:
        """The settings that a loader may change, with their values."""
        if not self.vision.knows_lengths:
            return {}
        return {
            name: getattr(component, name)
            for component in (self.task, self.vision)
            for name in component.limits
        }

    @property
    def max_length(self) -> int | None:
        return self.limits.get("max_length")

    def limited(self, limits: Limits) -> "TrainingRecipe":
        """With those of `limits` that are not None."""
        given = checked_limits(limits, tuple(self.limits), self.name)
        return dataclasses.replace(
            self, vision=_with_limits(self.vision, given), task=_with_limits(self.task, given)
        )

    def for_model(self, config: Mapping[str, Any]) -> "TrainingRecipe":
        return dataclasses.replace(self, task=self.task.for_model(config))

    def for_generation(self, *, with_answers: bool) -> "TrainingRecipe":
        task = self.task.for_generation(with_answers=with_answers)
        return dataclasses.replace(self, vision=self.vision.for_generation(), task=task)

    def with_expansions(self, table: ExpansionTable) -> "TrainingRecipe":
        return dataclasses.replace(self, vision=self.vision.with_expansions(table))

    def keeps_all(self, built: "TrainingRecipe", safe_length: int) -> bool:
        """Whether it is certain, without a scan, that these limits leave no sample out."""
        # The safe length was worked out with the images as large as they were at build time.
        return self.task.keeps_all(safe_length if self.vision == built.vision else None)

    @functools.cached_property
    def geometry(self) -> Callable[[int, int], Geometry]:
        """The vision's, remembered."""
        return remembered(self.vision.geometry)

    def expand(self, view: IndexView) -> Expansion:
        return expand(view, self.geometry, self.vision)

    def cut(self, view: IndexView) -> Cut:
        return self.task.cut(self.expand(view))

    def safe_length(self, view: IndexView) -> int:
        """The least `max_length` from which on all of these samples are kept."""
        return self.expand(view).safe_length()

    def notes(self, view: IndexView) -> dict[str, int]:
        return self.task.notes(self.expand(view))

    def dummy(self) -> Segment:
        return self.vision.dummy(self.geometry(*self.vision.smallest_picture))

    def batch(self, sequences: Sequences, length: int, target_length: int) -> dict[str, Any]:
        """The model's arguments, pixels apart, for sequences of at most these lengths."""
        sequences = self.task.arranged(sequences, length)
        return self.vision.complete_batch(self.task.batch(sequences, length, target_length), sequences)

    def packing(self) -> Packing:
        """Raises OptionError if samples cannot be packed."""
        self.require_lengths("pack=True")
        packing = self.task.packing(self.vision)
        if packing is None:
            raise OptionError(f"pack=True is not safe with the recipe {self.name}. Use group_by_length=True.")
        return packing

    def require_lengths(self, option: str, remedy: str = _LEAVE_IT_OUT) -> None:
        if not self.vision.knows_lengths:
            raise needs_lengths(option, remedy)

    def __getstate__(self) -> dict[str, Any]:
        """Without the remembered geometries, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "geometry"}


@dataclass(frozen=True)
class BuildRecipe:
    encoder: Encoder
    training: TrainingRecipe
    of_each_answer: "BuildRecipe | None" = None  # of a pair, which the self-check takes one at a time


def checked_limits(limits: Limits, allowed: tuple[str, ...], recipe: str) -> dict[str, Any]:
    recipe = recipe.replace("chat/stock", "chat on the slow path").removesuffix("/learned")
    given = {name: value for name, value in limits.items() if value is not None}
    require_integers(1, **given)
    for name in given:
        if name not in allowed:
            takes = " and ".join(allowed) or "no limits"
            raise OptionError(f"{name} does not apply to a cache of the recipe {recipe}. It takes {takes}.")
    return {name: int(value) for name, value in given.items()}


def needs_lengths(option: str, remedy: str = _LEAVE_IT_OUT) -> OptionError:
    return OptionError(
        f"{option} needs each sample's length in advance, and this cache is on the slow path: the stock "
        f"processor decides at load time. {remedy}."
    )


def _with_limits(component: Any, limits: Mapping[str, int]) -> Any:
    return dataclasses.replace(
        component, **{name: limits[name] for name in component.limits if name in limits}
    )
