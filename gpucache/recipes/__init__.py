"""How a row becomes tokens, a picture becomes pixels, and samples become a batch. Start at `composed.py`.

The names here are public, for writing a recipe of your own: see docs/architecture.md.
"""

from gpucache.errors import RowError
from gpucache.recipes.geometry import Geometry, Pixels, Resize
from gpucache.recipes.plain_example import Example, Turn
from gpucache.recipes.recipe import Recipe
from gpucache.recipes.tokens import Tokens

__all__ = ["Example", "Geometry", "Pixels", "Recipe", "Resize", "RowError", "Tokens", "Turn"]
