"""LLaMA-Factory's rows as examples, by way of its own converters."""

import collections
import copy
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from llamafactory.data.converter import get_dataset_converter

from gpucache.errors import RowError
from gpucache.sources.example import Example, Rejected, Turn
from gpucache.sources.image_values import as_images
from gpucache.sources.reader import ReadRow, read_rows
from gpucache.sources.schemas import Reading
from gpucache.sources.source import ReadOptions, Source
from gpucache.sources.values import as_text, is_blank

_COLUMNS = (
    "prompt",
    "query",
    "response",
    "chosen",
    "rejected",
    "messages",
    "system",
    "tools",
    "history",
    "images",
    "videos",
    "audios",
)


class Aligned(NamedTuple):
    """What its converters make of a row. An example holds the first two as turns of their own."""

    system: str
    tools: str
    messages: list[dict[str, str]]

    @classmethod
    def from_example(cls, example: Example) -> "Aligned":
        system, tools, *turns = example.turns
        return cls(system.text, tools.text, [{"role": turn.role, "content": turn.text} for turn in turns])

    @property
    def document(self) -> str:
        return self.messages[0]["content"]


def read_options(listing: Any) -> ReadOptions:
    """Tells the containers which columns matter, and so which line of a table is its header."""
    columns = {name: column for name in _COLUMNS if (column := getattr(listing, name))}
    return ReadOptions(columns={**columns, "text": listing.prompt or "text"})


def read_examples(
    listing: Any, sources: Sequence[Source], data_args: Any, *, with_prompts: bool
) -> Iterator[ReadRow]:
    converter = copy.copy(get_dataset_converter(listing.formatting, listing, data_args))
    converter._find_medias = lambda medias: medias  # noqa: SLF001  # we find them later, many at a time
    rows = read_rows(sources, functools.partial(_example, converter, with_prompts))
    return rows if listing.num_samples else itertools.islice(rows, data_args.max_samples)


def _example(converter: Any, with_prompts: bool, row: Mapping[str, Any], source: Source) -> Reading:
    try:
        aligned = converter(collections.defaultdict(lambda: None, row))  # a table's absent cell is None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RowError("malformed row", f"{error!r}; check its columns in dataset_info.json") from None
    if not is_blank(aligned["_videos"]) or not is_blank(aligned["_audios"]):
        raise RowError("unsupported field", "only text and images are cached; remove the video or audio")
    messages = [
        {"role": "system", "content": aligned["_system"]},
        {"role": "tools", "content": aligned["_tools"]},
        *aligned["_prompt"],
        *aligned["_response"],
    ]
    turns = [Turn(message["role"], (as_text(message["content"], message["role"]),)) for message in messages]
    example = Example(tuple(turns), as_images(aligned["_images"]))
    if converter.dataset_attr.ranking and len(aligned["_response"]) == 2:
        *chosen, rejected = turns
        example = example._replace(turns=tuple(chosen), rejected=Rejected(len(chosen) - 1, (rejected,)))
    elif with_prompts and not aligned["_response"]:
        example = example._replace(unanswered=True)
    return Reading([example], columns={}, unread=[])
