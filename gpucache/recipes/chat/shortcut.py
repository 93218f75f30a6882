"""Gives plain conversations straight to the compiled template.

For a short row, the stock call spends most of its time on copying and checking its arguments.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpucache._memo import Memo
from gpucache.recipes.chat.shapes import SHAPES_REMEMBERED, Message, Shape
from gpucache.recipes.processors import tokenizer_of
from gpucache.sources.example import Fields

_HOMES_OF_THE_STOCK_CALL = ("transformers.processing_utils", "transformers.tokenization_utils_base")


class Shortcut:
    """It leans on the insides of transformers, so each shape is tried once beside the stock call."""

    def __init__(self, processor: Any, options: Fields) -> None:
        self._template: str | None = None
        self._variables: dict[str, Any] = {}
        self._agrees = Memo[tuple[Shape, bool], bool](SHAPES_REMEMBERED)
        home = getattr(getattr(processor, "apply_chat_template", None), "__module__", None)
        if home in _HOMES_OF_THE_STOCK_CALL and isinstance(processor.chat_template, str):
            special_tokens = tokenizer_of(processor).special_tokens_map
            self._template = processor.chat_template
            self._variables = {"tools": None, "documents": None, **special_tokens, **options}

    def render(self, messages: list[Message], shape: Shape, prompting: bool, stock: Callable[[], str]) -> str:
        """What `stock` gives, which is called only where there is doubt."""
        agrees = self._agrees.get((shape, prompting))
        if agrees and (text := self._direct(messages, prompting)) is not None:
            return text
        text = stock()
        if agrees is None:
            self._agrees.keep((shape, prompting), self._direct(messages, prompting) == text)
        return text

    def _direct(self, messages: list[Message], prompting: bool) -> str | None:
        if self._template is None:
            return None
        try:
            template = _compiled(self._template)
            return str(template.render(self._variables, messages=messages, add_generation_prompt=prompting))
        except Exception:  # the stock call then says what is wrong, if anything is
            return None


@functools.lru_cache  # of the same size as that of transformers
def _compiled(source: str) -> Any:
    """Kept here and not by a `Shortcut`, which must pickle."""
    utilities = sys.modules["transformers.utils.chat_template_utils"]
    environment = utilities._compile_jinja_template(source).environment  # noqa: SLF001
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # a ChainMap, which Jinja would walk twice for each row
    return template
