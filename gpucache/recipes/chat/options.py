"""What a user may choose about a chat's tokens."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpucache.recipes.encoders.turns import TrainOn
from gpucache.store.settings import Settings


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    train_on: TrainOn = "assistant"
    chat_template: str | None = None  # in place of the model's
    template_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "ChatOptions":
        return cls(
            train_on=settings["train_on"],
            chat_template=settings.get("chat_template"),
            template_options=settings.get("template_options", {}),
        )

    def settings(self) -> Settings:
        return {"train_on": self.train_on, **self.template_settings()}

    def template_settings(self) -> Settings:
        """Those that were given."""
        settings = {"chat_template": self.chat_template, "template_options": dict(self.template_options)}
        return {name: value for name, value in settings.items() if value}

    def given(self) -> list[str]:
        """The names of those that are not at their defaults."""
        return [*(["train_on"] if self.train_on != "assistant" else []), *self.template_settings()]

    def as_defaults(self) -> str:
        """Jinja that writes nothing, and makes the options the defaults of a template that follows it."""
        settings = [
            f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}"
            for name, value in sorted(self.template_options.items())
            if name.isidentifier()
        ]
        # The last tag keeps Jinja from trimming a newline that the template begins with.
        return "".join([*settings, "{{ '' }}"]) if settings else ""

    def applied_to(self, processor: Any) -> Any:
        """A processor or tokenizer that has the chosen template. The given one is left as it is."""
        own = getattr(processor, "chat_template", None)
        template = self.chat_template or own
        if isinstance(template, str):
            template = template.removeprefix(self.as_defaults())  # as a checkpoint's has them
        if template == own:
            return processor
        processor = copy.copy(processor)
        processor.chat_template = template
        return processor
