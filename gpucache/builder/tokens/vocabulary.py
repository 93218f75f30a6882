"""The bytes that each token stands for, so that `gpucache show` needs no tokenizer."""

import re
from collections.abc import Iterable
from typing import Any

from gpucache.recipes.processors import tokenizer_of

# Byte-level BPE writes the printable bytes as themselves, and the rest as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def spellings(processor: Any, ids: Iterable[int]) -> dict[int, bytes]:
    tokenizer = tokenizer_of(processor)
    if not hasattr(tokenizer, "get_vocab"):
        return {}
    tokens = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    with_a_space = tokenizer.encode("a b", add_special_tokens=False)
    is_byte_level = any("Ġ" in str(tokens.get(token_id)) for token_id in with_a_space)
    added = getattr(tokenizer, "added_tokens_decoder", {})  # these are spelled as they are
    return {
        token_id: _spell(tokens[token_id], is_byte_level and token_id not in added)
        for token_id in tokens.keys() & ids
    }


def _spell(token: str | bytes, byte_level: bool) -> bytes:
    if isinstance(token, bytes):
        return token
    if match := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    if byte_level and all(character in _BYTE_OF for character in token):
        return bytes(_BYTE_OF[character] for character in token)
    return token.replace("▁", " ").encode("utf-8", "replace")
