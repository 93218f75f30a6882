"""Ordinary text that a processor puts around each image, and whose tokens merge with the row's."""

import re
from collections.abc import Callable
from typing import NamedTuple

from gpucache.recipes.tokens import Span

Tokenised = tuple[list[int], list[Span]]


class Margins(NamedTuple):
    before: str = ""
    after: str = ""

    def tokenise(
        self, text: str, images: list[re.Match[str]], tokenise: Callable[[str], Tokenised]
    ) -> Tokenised:
        """With the margins around these placeholders. The offsets are those in the text without them."""
        widened = ""
        place_in_text: list[int] = []  # for each character of the widened text, and for its end
        copied = 0
        for image in images:
            start, end = image.span()
            widened += text[copied:start] + self.before + text[start:end] + self.after
            place_in_text += [*range(copied, start), *[start] * len(self.before)]
            place_in_text += [*range(start, end), *[end] * len(self.after)]
            copied = end
        place_in_text += range(copied, len(text) + 1)
        ids, offsets = tokenise(widened + text[copied:])
        return ids, [(place_in_text[start], place_in_text[end]) for start, end in offsets]


NO_MARGINS = Margins()
