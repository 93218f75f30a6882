"""The shape of a plain conversation: all that a template is given, but for the words."""

from collections.abc import Sequence
from typing import Any

from gpucache.sources.example import Fields, Turn

SHAPES_REMEMBERED = 256

Message = dict[str, Any]  # as a template takes it
# Each turn's role, and for each of its parts whether it has any text; None for an image.
Shape = tuple[tuple[str, tuple[bool | None, ...]], ...]


def plain_shape(turns: Sequence[Turn], variables: Fields) -> Shape | None:
    """None if there is more than texts and images, such as tools or reasoning."""
    if variables or any(turn.fields for turn in turns):
        return None
    return tuple(
        (turn.role, tuple(None if part is None else bool(part) for part in turn.parts)) for turn in turns
    )
