"""An example: what a row means, whatever container and schema it came in."""

from typing import NamedTuple

ImageRef = str | bytes  # a path or URL as the row gives it, or the encoded image itself


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"; "text" for a document
    parts: tuple[str | None, ...]  # None stands for the example's next image

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part is not None)


class Example(NamedTuple):
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    schema: str = "messages"
