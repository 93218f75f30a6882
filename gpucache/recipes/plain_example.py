"""An example as a user's recipe gets it. Programs may unpack these tuples, so they never gain a field."""

from typing import NamedTuple

from gpucache.sources import example as full
from gpucache.sources.example import ImageRef


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; "text" for a document
    parts: tuple[str | None, ...]  # None stands for the example's next image

    @property
    def text(self) -> str:
        return full.Turn(self.role, self.parts).text


class Example(NamedTuple):
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    schema: str = "messages"


def as_plain(example: full.Example) -> Example:
    turns = tuple(Turn(turn.role, turn.parts) for turn in example.turns)
    return Example(turns, example.images, example.schema)
