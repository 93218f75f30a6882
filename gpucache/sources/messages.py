"""Lists of messages, in the LLaVA, ShareGPT and OpenAI shapes, and lists of questions with their answers."""

from collections.abc import Collection, Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.example import REASONING_KEYS, ImageRef, Turn
from gpucache.sources.image_values import as_image, as_images
from gpucache.sources.keys import FIELDS
from gpucache.sources.markers import Images, in_order, in_two_places, split_at_markers
from gpucache.sources.names import normalise
from gpucache.sources.tools import read_calls, wrapped_calls
from gpucache.sources.values import (
    as_flag,
    as_json_text,
    as_list,
    as_plain,
    as_text,
    is_blank,
    listed,
    parsed,
)

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "bot", "model", "chatgpt"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_CALLING_ROLES = ("function_call", "tool_call")  # whose content is the call
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ASKING_KEYS = (*_ROLES["user"], *FIELDS["prompt"], "input")
_ANSWERING_KEYS = (*_ROLES["assistant"], "response", "output", "answer")
_LOSS_KEYS = frozenset(
    {
        "weight",
        "loss",
        "loss_weight",
        "loss_scale",
        "loss_mask",
        "step_loss_mask",
        "train",
        "training",
        "masked",
    }
)
_PARTIAL_LOSS_KEYS = frozenset({"train_detail", "training_detail"})
_IMAGE_KEYS = frozenset({"images", "image", "img", "image_path", "image_url"})
_TEXT_KINDS = ("text", "input_text", "output_text")
_IMAGE_KINDS = ("image", "image_url", "input_image")
_IMAGE_PART_KEYS = ("image", "image_url", "url", "path", "base64", "value", "source", "data", "content")


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(normalise(key) in _ROLE_KEYS for key in value)


def as_messages(value: Any) -> list[Any] | None:
    """The messages in a prompt or an answer. None if it is anything else, such as text."""
    if isinstance(value, str):
        if not value.startswith(("[{", "{")) or not ("role" in value or "from" in value):
            return None
        value = parsed(value)
    entries = [value] if isinstance(value, Mapping) else listed(value)
    return entries if entries and all(map(_has_role_and_content, entries)) else None


class MessageReader:
    """Reads one row's messages, and gathers what they hold besides their turns."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._inline: list[ImageRef] = []
        self._indices: list[int] = []  # into the row's list of images
        self.unread: dict[str, list[Any]] = {}  # by names such as "messages.source"

    def read(self, messages: Any, column: str) -> list[Turn]:
        turns: list[Turn] = []
        for message in as_list(messages, column):
            message = parsed(message)
            if not isinstance(message, Mapping):
                raise RowError("malformed row", "each message must be an object with a role and a content")
            keys = self._keys(message, column)
            if _ROLE_KEYS[0] in keys or _ROLE_KEYS[1] in keys:
                self._add_message(turns, keys, column)
            else:
                turns += self._exchange(keys, column)
        return turns

    def images(self, listed_images: Images) -> Images:
        """Those inside the messages, or else the row's listed ones."""
        inline = tuple(self._inline)
        if inline and listed_images and inline != listed_images:
            raise in_two_places()
        if self._indices and not inline:
            return in_order(self._indices, dict(enumerate(listed_images)))
        return inline or listed_images

    def _keys(self, message: Mapping[Any, Any], where: str) -> dict[str, Any]:
        keys = {normalise(key): value for key, value in message.items() if value is not None}
        if self._ignored:
            for key in list(keys):
                if key in self._ignored or normalise(f"{where}.{key}") in self._ignored:
                    self._keep(where, {key: keys.pop(key)})
        return keys

    def _keep(self, where: str, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            if not is_blank(value):
                self.unread.setdefault(f"{where}.{key}", []).append(value)

    def _add_message(self, turns: list[Turn], keys: dict[str, Any], column: str) -> None:
        name = str(_take(keys, _ROLE_KEYS)).strip().lower()
        content = _take(keys, _CONTENT_KEYS)
        role = ROLE_OF.get(name)
        if role is not None and not keys and type(content) is str:  # as most are
            turns.append(Turn(role, (as_text(content, "content"),)))
        elif role is not None:
            turns.append(self._turn(role, content, keys, column))
        elif name in _CALLING_ROLES:
            _add_calls(
                turns, self._turn("assistant", "", {**keys, "tool_calls": wrapped_calls(content)}, column)
            )
        else:
            raise RowError("unknown role", f"{name!r}; use one of {', '.join(_ROLES)}")

    def _exchange(self, keys: dict[str, Any], column: str) -> list[Turn]:
        """An entry such as {"user": ..., "assistant": ...}."""
        if keys.keys().isdisjoint(_ASKING_KEYS + _ANSWERING_KEYS):
            raise RowError("unknown role", f"a message has only the keys {list(keys)[:10]}; give it a role")
        contents = {
            "system": _take(keys, ("system",)),
            "user": _take(keys, _ASKING_KEYS),
            "assistant": _take(keys, _ANSWERING_KEYS),
        }
        images = {key: keys.pop(key) for key in _IMAGE_KEYS.intersection(keys)}
        of_answer = {key: keys.pop(key) for key in _LOSS_KEYS.union(REASONING_KEYS).intersection(keys)}
        self._keep(column, keys)
        turns = [] if is_blank(contents["system"]) else [self._turn("system", contents["system"], {}, column)]
        turns.append(self._turn("user", contents["user"], images, column))
        return [*turns, self._turn("assistant", contents["assistant"], of_answer, column)]

    def _turn(self, role: str, content: Any, keys: dict[str, Any], column: str) -> Turn:
        keys = {key: value for key, value in keys.items() if not is_blank(value)}
        exempt = _is_exempt(keys) and role == "assistant"
        images = as_images(_take(keys, sorted(_IMAGE_KEYS.intersection(keys))))
        fields = self._fields(role, keys, column)
        if content is None and "tool_calls" in fields:
            return Turn(role, (), exempt, {**fields, "content": None})
        if content is None and not images and any(isinstance(value, str) for value in keys.values()):
            detail = f"a message has no content, only {list(keys)[:10]}; name its text `content`"
            raise RowError("malformed row", detail)

        if role == "tool" and _is_result_data(content):
            fields["content"] = as_plain(content)
        if "content" in fields or (role == "assistant" and _is_data(content)):
            return Turn(role, (as_json_text(content, "content"),), exempt, fields)
        entries = None if isinstance(content, str) else listed(content)
        parts: list[str | None] = []
        for entry in [content] if entries is None else entries:
            parts += self._parts(entry, fields, f"{column}.content")
        turn = Turn(role, tuple(parts), exempt, fields)
        return self._with_images(turn, images) if images else turn

    def _fields(self, role: str, keys: dict[str, Any], column: str) -> dict[str, Any]:
        """What the template gets besides the role and the content: every key that is left."""
        fields: dict[str, Any] = {}
        if role == "assistant":
            fields = {key: as_text(keys.pop(key), key) for key in REASONING_KEYS if key in keys}
            if "tool_calls" in keys:
                fields["tool_calls"] = read_calls(keys.pop("tool_calls"))
            elif "function_call" in keys:
                fields["tool_calls"] = wrapped_calls(keys.pop("function_call"))
        elif role == "tool":
            fields = {key: as_plain(keys.pop(key)) for key in ("name", "tool_call_id") if key in keys}
        self._keep(column, keys)
        others = {
            key: as_plain(value) for key, value in keys.items() if key not in ("tool_calls", *REASONING_KEYS)
        }
        return {**others, **fields}

    def _parts(self, part: Any, fields: dict[str, Any], where: str) -> list[str | None]:
        """Its text, or None for an image. Reasoning goes into `fields`, and gives no part."""
        if not isinstance(part, Mapping):
            return [as_text(part, "content")]
        keys = self._keys(part, where)
        kind = keys.pop("type", None) or next(iter(keys), None)
        if _is_exempt(keys):
            detail = "a part of a turn cannot be exempt from the loss; make it a turn of its own"
            raise RowError("unsupported field", detail)
        parts: list[str | None] = []
        if kind in _IMAGE_KINDS:
            self._note_image(keys)
            parts.append(None)
        elif kind in _TEXT_KINDS:
            parts.append(_text_of(keys, kind))
        elif kind in REASONING_KEYS:
            fields["reasoning_content"] = fields.get("reasoning_content", "") + _text_of(keys, kind)
        else:
            detail = f"it has content of type {kind!r}, and only text and images are cached; remove the row"
            raise RowError("unsupported field", detail)
        self._keep(where, keys)
        return parts

    def _note_image(self, keys: dict[str, Any]) -> None:
        holders = [key for key in _IMAGE_PART_KEYS if not is_blank(keys.get(key))]
        index = str(keys.pop("index", ""))
        if holders:
            self._inline.append(as_image(keys.pop(holders[0])))
        elif index.isdigit():
            self._indices.append(int(index))

    def _with_images(self, turn: Turn, images: Images) -> Turn:
        """Those under a key of its own message."""
        self._inline += images
        if None not in turn.parts:
            turn = split_at_markers(turn)
        return turn if None in turn.parts else turn._replace(parts=(None,) * len(images) + turn.parts)


def _take(keys: dict[str, Any], names: Collection[str]) -> Any:
    for name in names:
        if name in keys:
            return keys.pop(name)
    return None


def _has_role_and_content(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return False
    keys = {normalise(key): value for key, value in entry.items() if value is not None}
    name = str(_take(keys, _ROLE_KEYS)).strip().lower()
    return name in (*ROLE_OF, *_CALLING_ROLES) and not keys.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls"))


def _text_of(keys: dict[str, Any], kind: str) -> str:
    names = [name for name in (kind, *_CONTENT_KEYS) if name in keys]
    if not names:
        detail = f"a part of type {kind!r} has only the keys {list(keys)[:10]}; name its text `text`"
        raise RowError("malformed row", detail)
    return as_text(keys.pop(names[0]), "content")


def _is_exempt(keys: dict[str, Any]) -> bool:
    """Takes the keys that say so out of `keys`."""
    if partial := sorted(_PARTIAL_LOSS_KEYS.intersection(keys)):
        detail = f"{partial[0]!r} exempts a part of a turn from the loss; make that part a turn of its own"
        raise RowError("unsupported field", detail)
    if as_flag(keys.get("mask")) is not None:
        detail = (
            "a turn's `mask` means opposite things in different datasets; write it as a `weight` of 0 or 1"
        )
        raise RowError("unsupported field", detail)
    exempt = False
    for key in sorted(_LOSS_KEYS.intersection(keys)):
        value = keys.pop(key)
        flag = as_flag(value)
        if flag is None and not is_blank(value):
            detail = f"a turn's {key} is {value}; make it 0 or 1, or pass --ignore {key} to learn all alike"
            raise RowError("unsupported field", detail)
        exempt = exempt or flag is (key == "masked")
    return exempt


def _is_result_data(content: Any) -> bool:
    """A tool may return anything, and all but text and typed parts is passed on as it stands."""
    if content is None or type(content) is str:
        return False
    entries = None if isinstance(content, str) else listed(content)
    return not entries or not all(map(_is_typed_part, entries))


def _is_typed_part(entry: Any) -> bool:
    if not isinstance(entry, Mapping) or entry.get("type") not in (*_TEXT_KINDS, *_IMAGE_KINDS):
        return False
    return {key for key, value in entry.items() if value is not None} <= {"type", "text", *_IMAGE_PART_KEYS}


def _is_data(content: Any) -> bool:
    """Whether it is an object or a list in its own right, and not text or typed parts."""
    if isinstance(content, str) or is_blank(content):
        return False
    entries = [content] if isinstance(content, Mapping) else listed(content)
    return entries is not None and not all(map(_is_part, entries))


def _is_part(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return type(entry) is str
    keys = {key for key, value in entry.items() if value is not None}
    kind = entry.get("type") or (next(iter(keys)) if len(keys) == 1 else None)
    return kind in (*_TEXT_KINDS, *_IMAGE_KINDS, *REASONING_KEYS, "audio", "video", "tool_use", "tool_call")


def _add_calls(turns: list[Turn], calls: Turn) -> None:
    """Calls that follow an answer's text, or one another, are one turn with it."""
    if not turns or turns[-1].role != "assistant" or turns[-1].exempt != calls.exempt:
        turns.append(calls)
        return
    last = turns[-1]
    turns[-1] = last._replace(fields={**last.fields, "tool_calls": last.tool_calls + calls.tool_calls})
