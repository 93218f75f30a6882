"""A recipe's settings and a build's policies, as they are stored, compared and hashed.

The keys that format 1 was released with are always written. A later key is written only when it is not at its
default, so adding one changes no old cache's manifest or hashes. A released default must therefore never
change.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

Settings = dict[str, Any]

_EVERY_RECIPE = ("pad_id", "max_length")
_CHAT = (*_EVERY_RECIPE, "train_on", "model_type")
_VISION_CHAT = (*_CHAT, "image_id", "mean", "std", "filter")
_QWEN_VL = (
    *_VISION_CHAT,
    "vision_start_id",
    "vision_end_id",
    "patch",
    "merge",
    "frames",
    "min_pixels",
    "max_pixels",
)
_LLAVA = (*_VISION_CHAT, "short_edge", "crop_height", "crop_width", "image_tokens")
_TWO_LIMITS = ("max_source_length", "max_target_length")
RELEASED_SETTINGS = {
    "chat/qwen-vl": _QWEN_VL,
    "chat/smolvlm": (*_VISION_CHAT, "longest_edge", "tile", "split", "tile_tokens", "grids"),
    "chat/llava": _LLAVA,
    "visualglm": (*_EVERY_RECIPE, "pre_image", *_TWO_LIMITS),
    "seq2seq": (*_EVERY_RECIPE, "closing_tokens", *_TWO_LIMITS),
    "text": (*_EVERY_RECIPE, "eos_id"),
    "chat": _CHAT,
    "chat/stock": (*_CHAT, "processor_class", "add_special_tokens", "dummy_prompt"),
    "llamafactory/chat": _CHAT,
    "llamafactory/qwen-vl": (*_QWEN_VL, "pixel_range"),
    "llamafactory/llava": (*_LLAVA, "pixel_range"),
    "llamafactory/text": (*_EVERY_RECIPE, "eos_id", "end", "first_id", "unlabelled_id"),
}
# Settings that can differ while the tokens stay right.
_INCIDENTAL = ("pad_id", "unlabelled_id", "model_type", "image_window")

POLICY_DEFAULTS: Settings = {
    "store": "raw",
    "exif": "apply",
    "max_image_pixels": 200_000_000,
    "max_image_bytes": 256 << 20,
    "transparency": "on white",
    "sixteen_bit": "scaled",
    "animation": "first frame",
    "processor_options": {},
}
_RELEASED_POLICIES = (
    "store", "exif", "max_image_pixels", "max_image_bytes", "transparency", "sixteen_bit", "animation",
    "processor_options",
)  # fmt: skip
FIRST_ENCODER_VERSION = 1


class Provenance(NamedTuple):
    """All that decides what a row becomes."""

    recipe: str
    settings: Settings
    tokenizer: Settings  # its fingerprint
    policies: Settings
    encoder_version: int
    special_tokens: Settings

    def work_digest(self) -> str:
        """An unfinished build's work may be reused under an equal one."""
        return self.digest(self.special_tokens)

    def digest(self, *content: object) -> str:
        """With digests of the content, it is a cache's identity."""
        hashed = [self.recipe, essential(self.settings), self.tokenizer, self.policies, *content]
        if self.encoder_version != FIRST_ENCODER_VERSION:
            hashed.append({"encoder_version": self.encoder_version})
        return digest(hashed)


def digest(value: object) -> str:
    """A fingerprint of JSON-able data that ignores the order of keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def as_json(value: Any) -> Any:
    """The value as it would be read back: with lists for tuples, and text for keys."""
    return json.loads(json.dumps(value))


def stored_settings(recipe: str, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """A recipe that has not been released, or is a user's, has all of its keys written."""
    return _stored(settings, defaults, always=RELEASED_SETTINGS.get(recipe, tuple(settings)))


def stored_policies(policies: Mapping[str, Any]) -> Settings:
    return _stored({**POLICY_DEFAULTS, **policies}, POLICY_DEFAULTS, always=_RELEASED_POLICIES)


def essential(settings: Mapping[str, Any], incidental: tuple[str, ...] = _INCIDENTAL) -> Settings:
    return {name: value for name, value in settings.items() if name not in incidental}


def differences(
    old: Mapping[str, Any],
    new: Mapping[str, Any],
    defaults: Mapping[str, Any],
    *,
    incidental: tuple[str, ...] = _INCIDENTAL,
) -> list[str]:
    """In words, each essential setting that differs once the defaults are filled in."""
    old = essential(as_json({**defaults, **old}), incidental)
    new = essential(as_json({**defaults, **new}), incidental)
    return [
        f"{name} (was {_brief(old.get(name))}, now {_brief(new.get(name))})"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]


def _stored(values: Mapping[str, Any], defaults: Mapping[str, Any], *, always: tuple[str, ...]) -> Settings:
    values, defaults = as_json(values), as_json(defaults)
    stored = {name: values.get(name) for name in always}
    for name, value in values.items():
        if name not in defaults or value != defaults[name]:
            stored[name] = value
    return stored


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
