"""Warns, once, of sequences that are longer than the user would expect."""

import warnings

from gpucache.loading.samples.protocol import About
from gpucache.plan.steps import Step

_A_FEW_TOKENS = 32


class LengthWarning:
    def __init__(self, about: About, dummy_length: int | None) -> None:
        self._max_length = about.recipe.max_length
        self._context_length = about.context_length
        self._dummy_length = dummy_length or 0
        self._has_warned = False

    def look_at(self, step: Step) -> None:
        if not self._has_warned and (message := self._message(step.length)):
            self._has_warned = True
            warnings.warn(message, stacklevel=2)

    def _message(self, length: int) -> str | None:
        if self._max_length and self._dummy_length and length > self._max_length + _A_FEW_TOKENS:
            return (
                f"A step has sequences of {length:,} tokens, past max_length={self._max_length:,}: "
                f"a rank with no image adds a dummy one of {self._dummy_length:,} tokens. "
                "Leave memory for that, or lower max_length."
            )
        if not self._max_length and self._context_length and length > self._context_length:
            return (
                f"A sample has {length:,} tokens, and the model's context is {self._context_length:,}. "
                "Give the loader a limit, such as max_length."
            )
        return None
