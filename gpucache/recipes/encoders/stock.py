"""Chats for a processor that has no family of ours, and so runs on every batch."""

from typing import Any

from gpucache.errors import RowError
from gpucache.recipes.encoders.protocol import Encoder
from gpucache.recipes.encoders.template import TemplateEncoder
from gpucache.recipes.encoders.turns import TrainOn
from gpucache.recipes.tokens import Tokens
from gpucache.sources.example import Example, Turn
from gpucache.store.settings import Settings

_MEDIA_TOKENS = ("image_token", "boi_token", "video_token", "audio_token")


class StockEncoder(Encoder):
    """Keeps the rendered text for the processor. The tokens serve to find the answers in what it returns."""

    uses_template = True

    def __init__(self, processor: Any, train_on: TrainOn) -> None:
        reserved = [str(token) for name in _MEDIA_TOKENS if (token := getattr(processor, name, None))]
        self.processor = processor
        self._template = TemplateEncoder(processor, train_on, reserved=reserved)
        self.dummy_prompt = self._template.render([Turn("user", (None, "."))])
        self.adds_special_tokens = self._template.adds_special_tokens(self.dummy_prompt)

    def settings(self) -> Settings:
        return self._template.settings()

    def template(self) -> TemplateEncoder:
        return self._template

    def encode(self, example: Example) -> Tokens:
        if self._template.has_reserved(example):
            raise RowError(
                "reserved token", "the stock processor would take text for an image; remove the token"
            )
        tokens = self._template.encode(example)
        # These slots are never expanded: they only tie the images to the sample.
        return tokens._replace(slots=[0] * len(example.images), prompt=self._template.render(example.turns))
