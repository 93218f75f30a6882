"""One file per model family: example to tokens, image size to geometry, rows to batch keys.

The names here are for writing a recipe of your own. They are provisional: see docs/architecture.md.
"""

from gpucache.errors import RowError
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.recipe import Recipe, Tokens
from gpucache.sources.example import Example, Turn

__all__ = ["Example", "Geometry", "Pixels", "Recipe", "Resize", "RowError", "Tokens", "Turn"]
