"""A text's IDs with their places in it, as the tokenizer's own call gives them."""

import sys
from typing import Any

from gpucache.recipes.tokens import Span

# What that call runs, in one release of transformers or another.
_STEPS_OF_A_CALL = (
    "__call__",
    "_switch_to_input_mode",
    "_call_one",
    "encode_plus",
    "_encode_plus",
    "_batch_encode_plus",
    "_convert_encoding",
)


class OffsetTokenizer:
    """Goes straight to the Rust backend where it can: for a short row, the call's Python costs as much."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._has_own_steps = _has_own_steps(tokenizer)

    def tokenise(self, text: str, *, add_special_tokens: bool) -> tuple[list[int], list[Span]]:
        if self._has_own_steps or not self._is_backend_ready():
            found = self._tokenizer(
                text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
            )
            return found["input_ids"], found["offset_mapping"]
        encoding = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return encoding.ids, encoding.offsets

    def _is_backend_ready(self) -> bool:
        """It keeps the options of the last call, whoever made that, or those in tokenizer.json."""
        backend = self._tokenizer.backend_tokenizer
        splits_alike = getattr(backend, "encode_special_tokens", None) == self._tokenizer.split_special_tokens
        return bool(splits_alike and backend.truncation is None and backend.padding is None)


def _has_own_steps(tokenizer: Any) -> bool:
    usual = getattr(sys.modules.get("transformers"), "PreTrainedTokenizerFast", None)
    if usual is None or not isinstance(tokenizer, usual):
        return True
    return any(
        getattr(type(tokenizer), step, None) is not getattr(usual, step, None) for step in _STEPS_OF_A_CALL
    )
