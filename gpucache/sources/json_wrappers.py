"""Rows inside one JSON object: in an array under one of its keys, or as its values, keyed by their IDs."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from gpucache.sources.evidence import names_an_answer_of_a_pair
from gpucache.sources.image_values import holds_images
from gpucache.sources.json_stream import JsonStream
from gpucache.sources.keys import is_field, looks_like_row
from gpucache.sources.messages import as_messages, is_message
from gpucache.sources.source import ReadOptions

_VALUES_SNIFFED = 8


def array_rows(stream: JsonStream, options: ReadOptions) -> Iterator[Any]:
    found = None
    for key in stream.keys():  # noqa: SIM118
        if stream.peek() != "[":
            stream.value()
            continue
        values = stream.elements()
        first = list(itertools.islice(values, _VALUES_SNIFFED))
        are_turns = as_messages(first) or (is_field(key, options) and any(map(is_message, first)))
        if are_turns or not any(looks_like_row(value, options) for value in first):
            _skip(values)
        elif found is None:
            found = key
            yield from itertools.chain(first, values)
        else:
            raise stream.fault(f"both {found!r} and {key!r} hold rows; save each in a file of its own")


def is_keyed_by_ids(stream: JsonStream, options: ReadOptions) -> bool:
    has_a_row = False
    for key in itertools.islice(stream.keys(), _VALUES_SNIFFED):
        if is_field(key, options) or names_an_answer_of_a_pair(key):
            return False
        if stream.peek() == "[":
            messages = stream.elements()
            if not is_message(next(messages, None)):
                return False
            _skip(messages)
            has_a_row = True
            continue
        value = stream.value()
        if not isinstance(value, Mapping):
            return False
        has_a_row = has_a_row or looks_like_row(value, options) or key.isdigit()
    return has_a_row


def keyed_rows(stream: JsonStream) -> Iterator[Any]:
    """Each has its key as the column `id`, or as `__key__` if it has an `id` of its own."""
    for key in stream.keys():  # noqa: SIM118
        value = stream.value()
        if isinstance(value, list):
            value = {"messages": value}
        if isinstance(value, dict):
            value["__key__" if "id" in value else "id"] = key
        yield value


def has_images_of_its_own(value: Any, options: ReadOptions) -> bool:
    """Then it is a row, whatever lists it holds, and taking those for the rows would lose the images."""
    if not isinstance(value, dict):
        return False
    fields = (each for key, each in value.items() if is_field(key, options))
    firsts = (each[0] if isinstance(each, list) and each else each for each in fields)
    return any(isinstance(first, str) and holds_images(first) for first in firsts)


def image_files(stream: JsonStream) -> dict[str, Any]:
    """By ID, from the table `images` that COCO's files keep beside their annotations."""
    for key in stream.keys():  # noqa: SIM118
        if stream.peek() != "[":
            stream.value()
        elif key != "images":
            _skip(stream.elements())
        else:
            images = (image for image in stream.elements() if isinstance(image, dict) and "id" in image)
            return {str(image["id"]): image["file_name"] for image in images if "file_name" in image}
    return {}


def _skip(values: Iterator[Any]) -> None:
    for _ in values:
        pass
