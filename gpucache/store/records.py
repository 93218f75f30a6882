"""A record: one sample's token IDs, its example's text and its row's columns, as a msgpack array."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Bytes
from gpucache.store.columns import unpack_columns
from gpucache.store.prompts import Prompt, prompt_from_stored, prompt_to_stored

TokenIds = NDArray[np.integer[Any]]
_DTYPE_BY_WIDTH: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


class TurnLike(Protocol):
    @property
    def role(self) -> str: ...

    @property
    def parts(self) -> Sequence[str | None]: ...


class RecordText(NamedTuple):
    source: str
    row: int
    prompt: str | None  # for a processor that runs at load time


class StoredExample(NamedTuple):
    turns: list[tuple[str, list[str | None]]]  # each one's role and parts
    details: str


def stored_turns(turns: Sequence[TurnLike]) -> list[Any]:
    return [(turn.role, turn.parts) for turn in turns]


def pack_record(
    ids: TokenIds,
    text: RecordText,
    turns: Sequence[TurnLike],
    details: str,
    columns: bytes,
    prompt: Prompt | None,
) -> bytes:
    width = 4 if np.count_nonzero(ids >> 16) else 2
    source = text.source.encode("utf-8", "replace").decode()  # a file's name need not be valid Unicode
    fields = {"source": source, "row": text.row, "turns": stored_turns(turns), "prompt": text.prompt}
    if details:
        fields["details"] = details
    if prompt is not None:
        fields["generation"] = prompt_to_stored(prompt)
    # The text and the columns are packed apart, so that training does not pay for parsing them.
    record: bytes = msgpack.packb(
        [width, ids.astype(_DTYPE_BY_WIDTH[width]).tobytes(), msgpack.packb(fields), columns]
    )
    return record


def record_ids(record: Bytes) -> TokenIds:
    width, ids, *_ = msgpack.unpackb(record)
    return np.frombuffer(ids, _DTYPE_BY_WIDTH[width])


def record_text(record: Bytes) -> RecordText:
    _, _, packed_text, *_ = msgpack.unpackb(record)
    fields = msgpack.unpackb(packed_text)
    return RecordText(source=fields["source"], row=fields["row"], prompt=fields["prompt"])


def record_prompt(record: Bytes) -> Prompt:
    """Only where the cache has a table of prompts."""
    _, _, packed_text, *_ = msgpack.unpackb(record)
    return prompt_from_stored(msgpack.unpackb(packed_text)["generation"])


def record_columns(record: Bytes) -> dict[Any, Any]:
    """Empty in format 1."""
    _, _, _, *later = msgpack.unpackb(record)
    return unpack_columns(later[0]) if later else {}


def record_example(record: Bytes) -> StoredExample:
    _, _, packed_text, *_ = msgpack.unpackb(record)
    fields = msgpack.unpackb(packed_text)
    return StoredExample(fields["turns"], fields.get("details", ""))


def record_strings(record: Bytes) -> list[str]:
    """All of its example's text."""
    turns, details = record_example(record)
    texts = [part for _, parts in turns for part in parts if part]
    return [*texts, json.dumps(json.loads(details), ensure_ascii=False)] if details else texts
