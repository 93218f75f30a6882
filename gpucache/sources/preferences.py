"""Preference pairs. Each answer is read as the row's only one, and the two readings are joined."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucache.errors import RowError
from gpucache.sources import schemas
from gpucache.sources.evidence import is_chosen_key, is_number, names_an_answer_of_a_pair
from gpucache.sources.example import Example, Rejected, Turn
from gpucache.sources.keys import PROMPT_FIELDS, Layout, layout_of
from gpucache.sources.messages import MessageReader, as_messages
from gpucache.sources.names import normalise
from gpucache.sources.schemas import Reading
from gpucache.sources.source import ReadOptions
from gpucache.sources.values import as_text, is_blank

Row = Mapping[Any, Any]


class _Keys(NamedTuple):
    chosen: Any  # None if it is the row's usual answer, as in ms-swift's files
    rejected: Any


def read_row(row: Row, options: ReadOptions, notes: Counter[str]) -> Reading:
    """A pair, or whatever else the row is."""
    layout = layout_of(row, options)
    keys = _keys_of_pair(row, layout, options) if "rejected" in layout.candidates else None
    if keys is None:
        return schemas.read_as_laid_out(row, layout, options, notes)
    if not is_blank(row.get("rejected_images")):
        raise RowError("unsupported field", "a pair's answers must share their images; remove the row")
    for key in filter(None, keys):
        if is_blank(row[key]):
            raise RowError("nothing to learn from", f"{key!r} is empty; fill it in or remove the row")

    chosen = _read_side(row, keys.chosen, options, notes, other=keys.rejected)
    example, columns = chosen.examples[0], chosen.columns
    if keys.chosen is None and not _is_whole_conversation(row[keys.rejected]):
        other = example._replace(turns=(*example.turns[:-1], *_turns_of(row[keys.rejected], keys.rejected)))
    else:
        other = _read_side(row, keys.rejected, options, Counter(), other=keys.chosen).examples[0]
    if as_messages(row[keys.rejected]):  # as no conversation is kept
        columns.pop(keys.rejected, None)
    unread = [key for key in chosen.unread if key not in keys]
    return Reading([_joined(example, other, notes)], columns, unread)


def _keys_of_pair(row: Row, layout: Layout, options: ReadOptions) -> _Keys | None:
    rejected = layout.candidates["rejected"][0]
    if "chosen" not in layout.candidates:
        # A bare `rejected` may be a mark or a reason.
        is_named_as_answer = normalise(rejected) != "rejected" or "rejected" in options.columns
        has_own_answer = layout.schema in ("messages", "pair") and not any(map(is_chosen_key, row))
        is_pair = is_named_as_answer and has_own_answer and _is_text(row[rejected])
        return _Keys(None, rejected) if is_pair else None
    if options.response or "response" in options.columns:  # the user has chosen another answer
        return None
    keys = _Keys(layout.candidates["chosen"][0], rejected)
    answers = [row[key] for key in keys if not is_blank(row[key])]
    if not answers or any(str(answer).lower() in ("true", "false") for answer in answers):
        return None
    if layout.schema is not None and not any(map(_is_text, answers)):  # such as counts of votes
        return None
    has_prompt = options.prompt or layout.candidates.keys() & {*PROMPT_FIELDS, "messages", "image"}
    return keys if has_prompt or any(map(_is_whole_conversation, answers)) else None


def _is_text(value: Any) -> bool:
    """Or messages."""
    return not is_blank(value) and not is_number(value)


def _is_whole_conversation(value: Any) -> bool:
    messages = as_messages(value)
    return bool(messages) and _turns_of(messages, "messages")[0].role in ("system", "user")


def _turns_of(answer: Any, key: Any) -> list[Turn]:
    if messages := as_messages(answer):
        return MessageReader(ignored=()).read(messages, str(key))
    return [Turn("assistant", (as_text(answer, str(key)),))]


def _read_side(row: Row, key: Any, options: ReadOptions, notes: Counter[str], *, other: Any) -> Reading:
    columns = {name: column for name, column in options.columns.items() if name not in _Keys._fields}
    if key is not None:
        columns["messages" if _is_whole_conversation(row[key]) else "response"] = key
    # Beside the pair itself, keys such as `score_rejected` only describe it.
    others = [name for name in row if name != key and (name == other or names_an_answer_of_a_pair(name))]
    ignore = (*options.ignore, *others)
    options = dataclasses.replace(options, columns=columns, ignore=ignore, unanswered=False)
    layout = layout_of(row, options)
    reading = schemas.read_as_laid_out(row, layout, options, notes)
    if key is not None and key in reading.unread:
        detail = f"its messages end in an answer, and {key!r} is another; remove that last message"
        raise RowError("malformed row", detail)
    return reading


def _joined(chosen: Example, rejected: Example, notes: Counter[str]) -> Example:
    """The prompt is the turns that both begin with. Nothing in it is learned."""
    prompt: list[Turn] = []
    for one, other in zip(chosen.turns[:-1], rejected.turns[:-1], strict=False):
        if one._replace(exempt=False) != other._replace(exempt=False):
            break
        prompt.append(one._replace(exempt=one.role == "assistant"))
    better, worse = chosen.turns[len(prompt) :], rejected.turns[len(prompt) :]
    has_own_images = chosen.images != rejected.images or any(None in turn.parts for turn in (*better, *worse))
    if better[0].role != "assistant" or worse[0].role != "assistant" or has_own_images:
        detail = "its two conversations differ in a question or an image; give both the same prompt"
        raise RowError("not a pair", detail)
    if better == worse:
        notes["pairs have the same answer twice, which teaches nothing"] += 1
    return chosen._replace(turns=(*prompt, *better), rejected=Rejected(len(prompt), worse))
