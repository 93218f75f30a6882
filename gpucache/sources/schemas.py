"""Rows to examples. The schema is recognised from each row's keys, whatever the container or the recipe."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gpucache.errors import RowError
from gpucache.sources.messages import place_images, read_turns
from gpucache.sources.example import Example, Turn
from gpucache.sources.source import ReadOptions
from gpucache.sources.values import as_images, as_list, as_text, is_blank

# Each field, and the keys that may hold it, in order of preference.
FIELDS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query"),
    "response": ("response", "output", "answer", "completion", "label"),
    "input": ("input",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "image": ("images", "image", "img", "image_path", "img_path", "file_name", "file_names", "image_url"),
    "text": ("caption", "text", "content"),
}
_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools")
_FIELDS_READ = {
    "messages": ("messages", "system", "image"),
    "pair": ("prompt", "input", "response", "history", "system", "image"),
    "text": ("text", "system", "image"),
}
NO_SCHEMA = "unknown schema"


def to_example(row: Mapping[str, Any], options: ReadOptions) -> Example:
    keys = _keys_by_field(tuple(row), tuple(options.columns.items()))
    for name in _UNSUPPORTED:
        if name in keys and any(not is_blank(row[key]) for key in keys[name]):
            raise RowError(
                "unsupported field", f"only text and images are cached; remove {name!r} or the row"
            )
    fields = {name: _first_value(row, candidates) for name, candidates in keys.items()}
    schema = _schema(name for name, value in fields.items() if value is not None) or _schema(keys)
    if schema is None:
        raise RowError(NO_SCHEMA, f"found the keys {list(row)[:20]}; map them with --columns")
    images = as_images(fields.get("image"))
    if schema == "text" and not images:
        if "image" in keys and _normalise(keys["text"][0]) == "caption":
            raise RowError("no image", "the row has a caption and no image; add one or remove the row")
        return _document(as_text(fields["text"], "text"))
    if schema == "text":
        schema = "caption"
        fields["response"] = fields["text"]
    if schema == "messages":
        turns, images = read_turns(fields["messages"], images)
    else:
        turns = _exchange(fields)
    if not is_blank(fields.get("system")) and not any(turn.role == "system" for turn in turns):
        turns.insert(0, Turn("system", (as_text(fields["system"], "system"),)))
    if len(images) > options.max_images:
        raise RowError("too many images", f"{len(images)} is over {options.max_images}; raise --max-images")
    if schema == "pair" and any(_normalise(key) == "img" for key in keys.get("image", ())):
        schema = "visualglm"
    return Example(place_images(_learnable(turns), len(images)), images, schema)


def looks_like_row(row: object, options: ReadOptions) -> bool:
    """Whether these keys, of a mapping or of a table's header, are those of a known schema."""
    if not isinstance(row, Mapping):
        return False
    return _schema(_keys_by_field(tuple(row), tuple(options.columns.items()))) is not None


def ignored_keys(row_keys: tuple[Any, ...], options: ReadOptions) -> list[str]:
    """Those that are not the first choice for a field of the row's schema."""
    keys = _keys_by_field(row_keys, tuple(options.columns.items()))
    read = {keys[name][0] for name in _FIELDS_READ.get(_schema(keys) or "", ()) if name in keys}
    return [str(key) for key in row_keys if key not in read]


def fields_of(row_keys: tuple[Any, ...], options: ReadOptions) -> set[str]:
    return set(_keys_by_field(row_keys, tuple(options.columns.items())))


def is_field(key: str, options: ReadOptions) -> bool:
    return bool(_keys_by_field((key,), tuple(options.columns.items())))


def _schema(names: Iterable[str]) -> str | None:
    present = set(names)
    if "messages" in present:
        return "messages"
    if "response" in present and present & {"prompt", "input"}:
        return "pair"
    return "text" if "text" in present else None


@functools.lru_cache(maxsize=1024)
def _keys_by_field(keys: tuple[Any, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, list[Any]]:
    """For each field that the row may have, its keys in order of preference."""
    spellings: dict[str, list[Any]] = {}
    for key in keys:
        spellings.setdefault(_normalise(key), []).append(key)
    mapped = {name: _normalise(column) for name, column in columns}

    found = {}
    for name, aliases in {**FIELDS, **{name: (name,) for name in _UNSUPPORTED}}.items():
        # A column that is mapped to one field serves no other.
        found[name] = [
            key for alias in aliases if alias not in mapped.values() for key in spellings.get(alias, ())
        ]
    for name, column in mapped.items():
        found[name] = spellings.get(column, [])

    # Beside an answer, `text` is the question, as in LLaVA's evaluation files. A `label` may be a class.
    has_answer = any(_normalise(key) != "label" for key in found["response"])
    has_question = found["prompt"] or found["input"] or found["messages"]
    if has_answer and not has_question and "text" not in mapped:
        found["prompt"] = [key for key in found["text"] if _normalise(key) == "text"]
    return {name: keys for name, keys in found.items() if keys}


def _normalise(key: object) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(key).strip("\ufeff"))
    return "_".join(words.lower().replace("-", " ").replace("_", " ").split())


def _first_value(row: Mapping[str, Any], keys: list[Any]) -> Any:
    if len(keys) == 1:
        return row[keys[0]]
    return next((row[key] for key in keys if not is_blank(row[key])), row[keys[0]])


def _document(text: str) -> Example:
    if not text.strip():
        raise RowError("nothing to learn from", "the text is empty; fill it in or remove the row")
    return Example((Turn("text", (text,)),), (), "text")


def _exchange(fields: Mapping[str, Any]) -> list[Turn]:
    turns = []
    for pair in as_list(fields.get("history"), "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise RowError("malformed row", "each entry of 'history' must be a prompt and a response")
        question, answer = (as_text(text, "history") for text in pair)
        turns += [Turn("user", (question,)), Turn("assistant", (answer,))]
    pieces = [as_text(fields.get(name), name) for name in ("prompt", "input")]
    prompt = "\n".join(piece for piece in pieces if piece)
    return [*turns, Turn("user", (prompt,)), Turn("assistant", (as_text(fields["response"], "response"),))]


def _learnable(turns: list[Turn]) -> list[Turn]:
    answers = [turn for turn in turns if turn.role == "assistant"]
    if not answers:
        raise RowError("nothing to learn from", "there is no assistant turn; add one or remove the row")
    if any(not answer.text.strip() for answer in answers):
        raise RowError("nothing to learn from", "an answer is empty; fill it in or remove the row")
    return turns
