"""Counts what is probably a mistake in any recipe's rows: boxes, typed control tokens and unknown ones."""

import re
from collections import Counter

from gpucache.builder.tokens.boxes import BOXES_NOTE, answers_with_boxes, reads_resized_pixels
from gpucache.recipes.composed import BuildRecipe
from gpucache.recipes.processors import tokenizer_of
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example
from gpucache.store.manifest import UNKNOWN_LABELS_NOTE
from gpucache.store.records import TokenIds


class Oddities:
    def __init__(self, recipe: BuildRecipe) -> None:
        encoder = recipe.encoder
        self._looks_for_boxes = reads_resized_pixels(recipe)
        tokenizer = tokenizer_of(encoder.processor)
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = {str(token) for token in added if token.special}
        special.update(getattr(tokenizer, "all_special_tokens", ()))
        control = sorted((token for token in special - set(encoder.stays_text) if token.strip()), key=len)
        self._control = re.compile("|".join(map(re.escape, reversed(control)))) if control else None
        self._unknown_id = getattr(tokenizer, "unk_token_id", None)
        if self._unknown_id == getattr(tokenizer, "eos_token_id", None):  # as in GPT-2's, which needs none
            self._unknown_id = None

    def count_in_text(self, example: Example, notes: Counter[str]) -> None:
        if self._looks_for_boxes and answers_with_boxes(example):
            notes[BOXES_NOTE] += 1
        if self._control is None:
            return
        text = "\n".join(turn.text + turn.reasoning for turn in example.all_turns)
        for token in sorted(set(self._control.findall(text))):
            notes[f"rows have the control token {token} typed in the text, where it acts as that token"] += 1

    def count_in_labels(self, tokens: Tokens, ids: TokenIds, notes: Counter[str]) -> None:
        if self._unknown_id is not None and self._unknown_id in ids:
            for start, end in tokens.spans:
                notes[UNKNOWN_LABELS_NOTE] += int((ids[start:end] == self._unknown_id).sum())
