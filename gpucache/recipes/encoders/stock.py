"""Chats for a processor whose tokens cannot be learned, and that so runs on every batch."""

from collections import Counter
from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.chat.answers import Answer
from gpucache.recipes.chat.options import ChatOptions
from gpucache.recipes.encoders.protocol import Encoder, Encoding, only_a_prompt
from gpucache.recipes.encoders.template import Chat, TemplateEncoder, token_spans
from gpucache.recipes.processors import media_tokens
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example, Turn
from gpucache.store.prompts import Prompt
from gpucache.store.settings import Settings


class StockEncoder(Encoder):
    """Keeps the rendered text for the processor. The tokens serve to find the answers in what it returns."""

    uses_template = True
    takes_details = True

    def __init__(self, processor: Any, options: ChatOptions) -> None:
        reserved = media_tokens(processor)
        self._template = TemplateEncoder(processor, options, reserved=reserved)
        self.processor = self._template.processor
        self.stays_text = self._template.stays_text
        self.dummy_prompt = self._template.renderer.render([Turn("user", (None, "."))], {})
        self.adds_special_tokens = self._template.adds_special_tokens(self.dummy_prompt)
        self._image_token = next((token for token in reserved if self.dummy_prompt.count(token) == 1), None)

    def settings(self) -> Settings:
        return self._template.settings()

    def template(self) -> TemplateEncoder:
        return self._template

    def encode(self, example: Example, notes: Counter[str]) -> Tokens:
        return self.encode_with_prompt(example, notes).tokens

    def encode_with_prompt(self, example: Example, notes: Counter[str]) -> Encoding:
        self._require_no_media_text(example)
        chat = self._template.chat(example, notes)
        self._require_every_image(example, chat.text)
        question, text = self._template.question(example, chat)
        if chat.missing_stops:
            chat = self._with_stops_in_text(chat)
        spans = [chat.answers[turn] for turn in chat.supervised]
        # These slots are never expanded: they only tie the images to the sample.
        slots = [0] * len(example.images)
        asked_about = sum(turn.parts.count(None) for turn in question.turns)
        start, end = spans[-1]
        prompt = Prompt(start, (), slots[:asked_about], answer=slice(start, end), text=text)
        return Encoding(Tokens(chat.ids, spans, slots, prompt=chat.text), prompt)

    def encode_question(self, example: Example, notes: Counter[str]) -> Encoding:
        self._require_no_media_text(example)
        text = self._template.renderer.render(example.turns, example.variables, prompting=True)
        self._require_every_image(example, text)
        ids, _ = self._template.tokenise(text)
        return only_a_prompt(Tokens(ids, [], slots=[0] * len(example.images), prompt=text))

    def _require_no_media_text(self, example: Example) -> None:
        if self._template.media_text.is_in(example):
            detail = "the stock processor would take its text for an image; reword the text"
            raise RowError("reserved token", detail)

    def _require_every_image(self, example: Example, text: str) -> None:
        if self._image_token and text.count(self._image_token) != len(example.images):
            detail = "the chat template leaves some of its images out; put images in user turns"
            raise RowError("marker mismatch", detail)

    def _with_stops_in_text(self, chat: Chat) -> Chat:
        """The processor tokenises the text again, so the stops must be in it."""
        stop, missing = str(self.processor.tokenizer.eos_token), set(chat.missing_stops)
        text, answers = "", []
        copied = 0
        for turn, (first, after_last) in chat.answers.items():
            start, end = chat.offsets[first][0], chat.offsets[after_last - 1][1]
            new_start = len(text) + start - copied
            text += chat.text[copied:end] + (stop if after_last in missing else "")
            copied = end
            answers.append(Answer(turn, new_start, len(text), len(text), has_stop=True))
        text += chat.text[copied:]
        ids, offsets = self._template.tokenise(text)
        spans = dict(zip(chat.answers, token_spans(answers, offsets), strict=True))
        return Chat(text, ids, offsets, spans, chat.supervised, missing_stops=[])
