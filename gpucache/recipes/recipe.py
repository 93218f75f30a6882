"""`Recipe`, the class that users extend. `own.py` adapts it to the seams."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from gpucache._memo import Memo
from gpucache._numbers import Ints
from gpucache.errors import OptionError
from gpucache.recipes.composed import checked_limits
from gpucache.recipes.expansion import Expansion, expand, expand_one
from gpucache.recipes.geometry import REMEMBERED_SIZES, Geometry, Pixels
from gpucache.recipes.plain_example import Example
from gpucache.recipes.tasks.cut import Sizes
from gpucache.recipes.tasks.supervised import Supervised
from gpucache.recipes.tokens import IGNORE, Segment, Sequences, Tokens
from gpucache.recipes.visions.protocol import Vision, consecutive_cells, dummy_of, unexpected_image
from gpucache.store.index import IndexView
from gpucache.store.settings import as_json

__all__ = ["IGNORE", "Recipe", "RecipeVision", "Segment", "Sizes", "Tokens"]

R = TypeVar("R", bound="Recipe")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Subclass it as a frozen dataclass, whose fields are stored in the manifest as JSON.

    Give `name` and `encode`, and for pictures `pixels` and `image_geometry`. The other members have the
    defaults of a decoder-only model. If you override `measure` or `segment`, the two must agree on every
    length.
    """

    name: ClassVar[str]
    limits: ClassVar[tuple[str, ...]] = ("max_length",)  # the fields that the loader may change
    tokens_before_slot: ClassVar[int] = 0  # that belong to the image, and must not end a sequence

    processor: Any = field(default=None, compare=False, repr=False)  # or a tokenizer; at build time only
    pad_id: int = 0
    max_length: int | None = None

    def encode(self, example: Example) -> Tokens:
        """Tokenise one example, or raise RowError to reject it."""
        raise NotImplementedError

    @property
    def pixels(self) -> Pixels | None:
        return None

    def image_geometry(self, height: int, width: int) -> Geometry:
        """What becomes of an upright picture of this size. Raise RowError to reject it."""
        raise unexpected_image()

    def geometry(self, height: int, width: int) -> Geometry:
        """`image_geometry`, remembered."""
        known, size = self._geometries, (height, width)
        return known.get(size) or known.keep(size, self.image_geometry(height, width))

    @functools.cached_property
    def _geometries(self) -> Memo[tuple[int, int], Geometry]:
        return Memo(REMEMBERED_SIZES)

    @property
    def smallest_picture(self) -> tuple[int, int]:
        """The height and width that cost the fewest tokens."""
        return 64, 64

    def settings(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.compare]
        settings: dict[str, Any] = as_json({name: getattr(self, name) for name in names})
        return settings

    def limited(self: R, limits: Mapping[str, int | None]) -> R:
        return dataclasses.replace(self, **checked_limits(limits, self.limits, self.name))

    def keeps_all(self, built: "Recipe", safe_length: int) -> bool:
        """Whether it is certain, without a scan, that these limits leave no sample out."""
        same_images = dataclasses.replace(self, max_length=built.max_length) == built
        return _task_of(self).keeps_all(safe_length if same_images else None)

    def measure(self, outline: IndexView) -> Sizes:
        """How long each sample is and whether it is kept, from the index alone."""
        return _task_of(self).cut(_expansion_of(self, outline)).sizes

    def safe_length(self, outline: IndexView) -> int:
        """The least `max_length` from which on all of these samples are kept."""
        return _expansion_of(self, outline).safe_length()

    def notes(self, outline: IndexView) -> dict[str, int]:
        """Counts for the build's summary."""
        return {}

    def segment(self, tokens: Tokens, geometries: Sequence[Geometry]) -> Segment:
        """One kept sample, with its images expanded and its limits applied."""
        expansion = expand_one(tokens, geometries, RecipeVision(self))
        (segment,) = _task_of(self).cut(expansion).apply([tokens.ids])
        return segment

    def count_supervised(self, labels: Ints) -> int:
        return _task_of(self).count_supervised(labels)

    def dummy(self) -> Segment:
        """An image that makes the vision tower run, and that no real token sees."""
        return dummy_of(self.geometry(*self.smallest_picture))

    def batch(self, rows: Sequences, length: int, target_length: int) -> dict[str, Any]:
        """The model's arguments, pixels apart, for sequences of at most these lengths."""
        return _task_of(self).batch(rows, length, target_length)

    def require_packable(self) -> None:
        raise OptionError(f"pack=True is not safe with the recipe {self.name}. Use group_by_length=True.")

    def packed_batch(self, rows: Sequences, length: int) -> dict[str, Any]:
        raise NotImplementedError

    def canvas(self, cells_per_row: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        """The pixel tensor's shape, and the cell at which each sequence's images begin."""
        assert self.pixels is not None
        return consecutive_cells(cells_per_row, (3, *self.pixels.cell))


@dataclass(frozen=True)
class RecipeVision(Vision):
    """A `Recipe`, as the Vision seam sees it."""

    recipe: Recipe

    @property
    def pixels(self) -> Pixels | None:
        return self.recipe.pixels

    @property
    def tokens_before_slot(self) -> int:
        return self.recipe.tokens_before_slot

    @property
    def smallest_picture(self) -> tuple[int, int]:
        return self.recipe.smallest_picture

    def geometry(self, height: int, width: int) -> Geometry:
        return self.recipe.geometry(height, width)

    def dummy(self, geometry: Geometry) -> Segment:
        return self.recipe.dummy()

    def canvas(self, cells_per_sequence: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
        return self.recipe.canvas(cells_per_sequence)


# Functions and not methods, so that they cannot clash with a subclass's own names.
def _task_of(recipe: Recipe) -> Supervised:
    return Supervised(pad_id=recipe.pad_id, max_length=recipe.max_length)


def _expansion_of(recipe: Recipe, view: IndexView) -> Expansion:
    return expand(view, recipe.geometry, RecipeVision(recipe))
