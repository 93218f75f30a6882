"""Applies a model's own chat template, and finds the assistant's tokens in the result."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any

from gpucache._versions import require_transformers
from gpucache.errors import ModelError, RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.turns import TrainOn, supervised_turns, without_slots
from gpucache.recipes.processors import has_images, tokenizer_of
from gpucache.recipes.tokens import Span, Tokens
from gpucache.recipes.visions.protocol import unexpected_image
from gpucache.sources.example import Example, Turn
from gpucache.store.settings import Settings

_STAND_IN = "\uf8fe"  # a private-use character


class TemplateEncoder(Encoder):
    """`reserved` are the model's media tokens: in a user's text they stay text."""

    uses_template = True

    def __init__(
        self, processor: Any, train_on: TrainOn, *, image_id: int | None = None, reserved: Sequence[str] = ()
    ) -> None:
        require_transformers("The recipe chat", ModelError)
        self.processor = processor
        self._tokenizer = tokenizer_of(processor)
        self._takes_images = has_images(processor)
        self._train_on = train_on
        self._image_id = image_id
        self._reserved = re.compile("|".join(map(re.escape, reserved))) if reserved else None
        name = type(processor).__name__
        if not getattr(processor, "chat_template", None):
            raise ModelError(
                f"{name} has no chat template. Use an instruction-tuned checkpoint, set its chat_template, "
                "or choose another --recipe."
            )
        if not getattr(self._tokenizer, "is_fast", False):
            raise ModelError(f"{name} cannot map tokens to characters. Load it with use_fast=True.")
        probe = self.render([Turn("user", ("?",)), Turn("assistant", (_STAND_IN,))])
        _, _, self._closing = probe.rpartition(_STAND_IN)

    def settings(self) -> Settings:
        return {"train_on": self._train_on}

    def template(self) -> "TemplateEncoder":
        return self

    def encode(self, example: Example) -> Tokens:
        if example.images and not self._takes_images:
            raise unexpected_image()
        text = self.render(example.turns)
        answers = [
            self._answer(example.turns, turn, text) for turn in supervised_turns(example, self._train_on)
        ]
        encoding = self._tokenizer(
            text,
            add_special_tokens=self.adds_special_tokens(text),
            return_offsets_mapping=True,
            verbose=False,
        )
        ids, offsets = encoding["input_ids"], encoding["offset_mapping"]
        if self.has_reserved(example):
            ids, offsets = self._respell(example, text, ids, offsets)
        slots = [place for place, token in enumerate(ids) if token == self._image_id]
        if self._image_id is not None and len(slots) != len(example.images):
            detail = f"the chat template wrote {len(slots)} image tokens for {len(example.images)} images"
            raise RowError("marker mismatch", f"{detail}; put images in user turns")
        spans = [(0, len(ids))] if self._train_on == "all" else _token_spans(answers, offsets)
        return Tokens(ids, without_slots(spans, slots), slots)

    def messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        if not self._takes_images:
            return [{"role": turn.role, "content": turn.text} for turn in turns]
        return [
            {"role": turn.role, "content": [_typed_part(part) for part in turn.parts or ("",)]}
            for turn in turns
        ]

    def render(self, turns: Sequence[Turn], *, prompting: bool = False) -> str:
        from jinja2 import TemplateError

        messages = self.messages(turns)
        try:
            text = self.processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompting
            )
        except TemplateError as error:
            raise RowError("refused by the chat template", f"{error}; change the row to suit it") from None
        return str(text)

    def adds_special_tokens(self, text: str) -> bool:
        """As in `apply_chat_template`: processors add them unless the template did, tokenizers never."""
        bos = self._tokenizer.bos_token
        return self._takes_images and not (bos and text.startswith(bos))

    def has_reserved(self, example: Example) -> bool:
        return bool(self._reserved and any(self._reserved.search(turn.text) for turn in example.turns))

    def _answer(self, turns: Sequence[Turn], number: int, text: str) -> Span:
        """The characters that the model must produce after the generation prompt."""
        if number == 0:
            raise RowError("no prompt", "the conversation opens with the assistant; put a user turn first")
        before = self.render(turns[:number], prompting=True)
        through = text if number == len(turns) - 1 else self.render(turns[: number + 1])
        if text.startswith(before):
            if text.startswith(through) and len(through) > len(before):
                return len(before), len(through)
            # Reasoning templates write a past answer differently from the last one, but close both alike.
            closing = self._closing.strip()
            end = text.find(self._closing, len(before))
            if closing and closing not in turns[number].text and end > len(before):
                return len(before), end + len(self._closing)
        raise RowError(
            "template rewrites turns",
            "the answer cannot be located; use --train-on last, or another template",
        )

    def _respell(
        self, example: Example, text: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Replace each media token that came from the example's text with ordinary tokens.

        Those are the ones that vanish when the example is rendered with its media tokens blanked out.
        """
        reserved = self._reserved
        assert reserved is not None

        def blank(part: str | None) -> str | None:
            return part and reserved.sub(lambda match: _STAND_IN * len(match[0]), part)

        blanked = self.render([Turn(turn.role, tuple(map(blank, turn.parts))) for turn in example.turns])
        if len(blanked) != len(text):
            raise RowError(
                "reserved token", "the template treats a media token in the text specially; remove it"
            )
        new_ids, new_offsets = [], []
        for token, (start, end) in zip(ids, offsets, strict=True):
            literal = text[start:end]
            from_example = blanked[start:end] != literal and reserved.search(literal)
            for new_token in self._spell(literal, token) if from_example else [token]:
                new_ids.append(new_token)
                new_offsets.append((start, end))
        return new_ids, new_offsets

    def _spell(self, literal: str, token: int) -> list[int]:
        encode = self._tokenizer.encode
        ids: list[int] = encode(literal, add_special_tokens=False, split_special_tokens=True)
        if token in ids:  # an added token that is not marked special, which only cutting it in two can hide
            ids = encode(literal[:2], add_special_tokens=False) + encode(
                literal[2:], add_special_tokens=False
            )
        return ids


def _typed_part(part: str | None) -> dict[str, str]:
    return {"type": "image"} if part is None else {"type": "text", "text": part}


def _token_spans(answers: Sequence[Span], offsets: Sequence[Span]) -> list[Span]:
    """The tokens that overlap each answer, so that one merged across a turn's edge is supervised."""
    # A running maximum, because tokens that the tokenizer adds have no place in the text.
    token_ends = list(itertools.accumulate((end for _, end in offsets), max))
    spans: list[Span] = []
    previous_end = 0
    for start, end in answers:
        first = max(bisect.bisect_right(token_ends, start), previous_end)
        after_last = bisect.bisect_right(token_ends, end)
        while after_last < len(offsets) and 0 < offsets[after_last][0] < end:
            after_last += 1
        spans.append((first, after_last))
        previous_end = after_last
    return spans
