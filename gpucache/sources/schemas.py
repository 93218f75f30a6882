"""Rows to examples. The schema is recognised from each row's keys, whatever the container or the recipe."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpucache.errors import RowError
from gpucache.sources import evidence
from gpucache.sources.example import Example, Turn
from gpucache.sources.formats import as_lines, compose
from gpucache.sources.image_values import as_images
from gpucache.sources.keys import PROMPT_FIELDS, Layout
from gpucache.sources.markers import Images, place_images, resolve_markers
from gpucache.sources.messages import MessageReader, as_messages
from gpucache.sources.names import normalise
from gpucache.sources.plain_rows import plain_example
from gpucache.sources.references import read_answer
from gpucache.sources.source import ReadOptions
from gpucache.sources.storage import is_url
from gpucache.sources.tools import read_variables
from gpucache.sources.values import as_list, as_text, is_blank, listed

NO_SCHEMA = "unknown schema"
_LONGEST_CAPTION = 500  # characters
_OR_KEEP_IT = "remove the row, or keep it as a prompt with --unanswered"


class Reading(NamedTuple):
    examples: list[Example]  # one, or one for each caption
    columns: dict[Any, Any]  # to keep: all but the conversation, a document's text and embedded images
    unread: list[Any]  # the names of those among them that no field has taken


def read_as_laid_out(
    row: Mapping[Any, Any], layout: Layout, options: ReadOptions, notes: Counter[str]
) -> Reading:
    """Raises RowError to reject the row, and DataError if the file is being misread."""
    example = plain_example(row, layout, options)
    if example is None:
        return _RowReader(row, layout, options, notes).read()
    columns = dict(row)
    if layout.schema == "messages":
        del columns[layout.read["messages"]]
    return Reading([example], columns, list(layout.unread))


class _RowReader:
    def __init__(
        self, row: Mapping[Any, Any], layout: Layout, options: ReadOptions, notes: Counter[str]
    ) -> None:
        self._row = row
        self._layout = layout
        self._options = options
        self._notes = notes
        self._messages = MessageReader(options.naming.ignored)
        self._unread = {key: row[key] for key in layout.unread}
        self._not_kept: list[Any] = []
        self._images: Images = ()
        self._image_numbers: list[int] = []

    def read(self) -> Reading:
        layout = self._layout
        evidence.require_one_good_answer(self._suspects(), self._row, layout)
        if layout.schema is None:
            raise RowError(NO_SCHEMA, f"found the keys {list(self._row)[:20]}; map them with --columns")
        self._read_images()
        if layout.schema == "text":
            examples = self._captions() if self._images else [self._document()]
        elif layout.schema == "messages":
            examples = [self._example(self._conversation(), "messages")]
        else:
            examples = [self._example(self._exchange(), layout.example_schema)]

        columns = {**self._row, **self._messages.unread}
        for key in self._not_kept:
            columns.pop(key, None)
        return Reading(examples, columns, [*self._unread, *self._messages.unread])

    def _field(self, name: str) -> Any:
        read = self._layout.read
        return self._row[read[name]] if name in read else None

    def _suspects(self) -> Mapping[Any, Any]:
        """The unread keys that the user has not vouched for."""
        unread = {**self._unread, **self._messages.unread}
        if ignored := self._options.naming.ignored:
            names = {key: {normalise(key), normalise(key).rpartition(".")[2]} for key in unread}
            return {key: value for key, value in unread.items() if ignored.isdisjoint(names[key])}
        return unread

    def _read_images(self) -> None:
        layout = self._layout
        if "image" in layout.read:
            self._images = self._images_in(layout.read["image"])
        if not layout.numbered_images:
            return
        if self._images and min(layout.numbered_images) < 2:  # the same images once more, or other ones
            self._unread.update((key, self._row[key]) for key in layout.numbered_images.values())
            return
        self._image_numbers = list(range(1, len(self._images) + 1))
        for number, key in layout.numbered_images.items():
            images = self._images_in(key)
            self._images += images
            self._image_numbers += [number] * len(images)

    def _images_in(self, key: Any) -> Images:
        images = as_images(self._row[key])
        if any(isinstance(image, bytes) for image in images):
            self._not_kept.append(key)
        return images

    def _document(self) -> Example:
        key = self._layout.read["text"]
        if "image" in self._layout.read and normalise(key).startswith("caption"):
            raise RowError("no image", "the row has a caption and no image; add one or remove the row")
        text = as_text(self._row[key], "text")
        if len(text) <= _LONGEST_CAPTION and not self._options.wants_documents:
            evidence.require_no_lost_images(self._suspects(), self._layout)
        elif not self._options.wants_documents:  # a web page's address may end like a picture's
            local = {key: value for key, value in self._suspects().items() if not is_url(str(value))}
            evidence.require_no_lost_images(local, self._layout)
        if not text.strip():
            raise RowError("nothing to learn from", "the text is empty; fill it in or remove the row")
        self._not_kept.append(key)
        if "system" in self._layout.read:
            self._unread[self._layout.read["system"]] = self._field("system")
        return Example((Turn("text", (text,)),), (), "text")

    def _captions(self) -> list[Example]:
        for key in self._layout.candidates.get("response", ()):
            if normalise(key) != "label" and is_blank(self._row[key]):
                raise _empty_answer()
        return [
            self._example([Turn("user", ("",)), Turn("assistant", (caption,))], "caption")
            for caption in _captions_in(self._field("text"))
        ]

    def _conversation(self) -> list[Turn]:
        key = self._layout.read["messages"]
        turns = self._messages.read(self._row[key], str(key))
        self._not_kept.append(key)
        if turns and turns[-1].role != "assistant":  # its answer may be in a column
            answers = [
                key for key in self._layout.candidates.get("response", ()) if normalise(key) != "label"
            ]
            if self._options.response or answers:
                key = None if self._options.response else answers[0]
                self._unread.pop(key, None)
                return _joined(turns, self._answer(key))
        elif self._options.response:
            detail = "--response gives an answer, and the messages end in one already; give a --prompt too"
            raise RowError("malformed row", detail)
        return turns

    def _exchange(self) -> list[Turn]:
        history = _history(self._field("history"))
        answer = self._answer(self._layout.read.get("response"))
        keys = [self._layout.read[name] for name in PROMPT_FIELDS if name in self._layout.read]
        if keys and (messages := as_messages(self._row[keys[0]])):
            key, *others = keys
            self._not_kept.append(key)
            self._unread.update((other, self._row[other]) for other in others)
            return history + _joined(self._messages.read(messages, str(key)), answer)
        prompt = Turn("user", (self._composed_prompt() if self._options.prompt else self._prompt(),))
        if self._options.prompt:
            evidence.require_a_listed_option([prompt, answer[-1]])
        return history + _joined([prompt], answer)

    def _prompt(self) -> str:
        pieces = [as_lines(self._field(name), name) for name in PROMPT_FIELDS if name in self._layout.read]
        keys = self._layout.candidates.get("prompt", ())
        if len(keys) > 1 and not pieces[0].strip():
            for other in keys[1:]:
                if not is_blank(self._row[other]):
                    detail = (
                        f"{keys[0]!r} is empty; fill it in, or read {other!r} with --columns prompt={other}"
                    )
                    raise RowError("empty prompt", detail)
        return "\n".join(piece for piece in pieces if piece)

    def _composed_prompt(self) -> str:
        assert self._options.prompt is not None
        image_keys = {*self._layout.candidates.get("image", ()), *self._layout.numbered_images.values()}
        text, placed, empty = compose(self._options.prompt, self._row, image_keys)
        self._notes.update(f"rows with nothing in {column!r}, which --prompt names" for column in empty)
        if not placed:
            return text
        # The row's other images go first, as they do when there is no marker.
        others = [
            key for key in (self._layout.read.get("image"), *self._layout.numbered_images.values()) if key
        ]
        before = [image for key in others if key not in placed for image in as_images(self._row[key])]
        self._images = (*before, *(image for key in placed for image in self._images_in(key)))
        return "<image>" * len(before) + text

    def _answer(self, key: Any) -> list[Turn]:
        if self._options.unanswered and self._has_nothing_for_an_answer(key):
            return [Turn("assistant", ("",))]
        if self._options.response:
            text, _, empty = compose(self._options.response, self._row, None)
            self._notes.update(f"rows with nothing in {column!r}, which --response names" for column in empty)
            return [Turn("assistant", (text,))]
        if messages := as_messages(self._row[key]):
            return self._messages.read(messages, str(key))
        is_plural = key in self._layout.candidates.get("answers", ()) or normalise(key) == "answers"
        return [
            Turn("assistant", (read_answer(self._row[key], key, is_plural=is_plural, notes=self._notes),))
        ]

    def _has_nothing_for_an_answer(self, key: Any) -> bool:
        if self._options.response is None:
            return is_blank(self._row.get(key))
        named = set(map(normalise, self._options.response.columns))
        values = [value for column, value in self._row.items() if normalise(column) in named]
        return bool(named) and all(map(is_blank, values))

    def _example(self, turns: list[Turn], schema: str) -> Example:
        if not is_blank(system := self._field("system")):
            if any(turn.role == "system" for turn in turns):
                self._unread[self._layout.read["system"]] = system
            else:
                turns.insert(0, Turn("system", (as_text(system, "system"),)))
        suspects = self._suspects()
        evidence.require_no_placeholders(self._row, turns)
        evidence.require_no_lost_answer(suspects, turns)
        question = _question_in(turns, has_images=bool(self._images)) if self._options.unanswered else None
        if question is None:
            _require_answers(turns)
        try:
            turns, images = resolve_markers(turns, self._messages.images(self._images), self._image_numbers)
        except RowError:
            if not self._images:
                evidence.require_no_lost_images(suspects, self._layout)
            evidence.require_no_lost_options(suspects, self._layout, turns)  # which may name other images
            raise
        if suspects and not images:
            evidence.require_no_lost_images(suspects, self._layout)
        if suspects:
            evidence.require_no_lost_options(suspects, self._layout, turns)
        if len(images) > self._options.max_images:
            raise self._options.too_many_images(len(images))
        variables = read_variables(self._field("tools"), self._field("chat_template_kwargs"))
        placed = place_images(turns, len(images))
        if question is None:
            return Example(placed, images, schema, variables)
        return Example(placed[: len(question)], images, schema, variables, unanswered=True)


def _joined(prompt: list[Turn], completion: list[Turn]) -> list[Turn]:
    """Only the completion is learned. It may repeat its prompt, as the `chosen` of a pair often does."""
    if completion[0].role in ("system", "user"):
        return completion
    return [turn._replace(exempt=True) if turn.role == "assistant" else turn for turn in prompt] + completion


def _history(history: Any) -> list[Turn]:
    turns = []
    for pair in as_list(history, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise RowError("malformed row", "each entry of 'history' must be a prompt and a response")
        question, answer = (as_text(text, "history") for text in pair)
        turns += [Turn("user", (question,)), Turn("assistant", (answer,))]
    return turns


def _captions_in(value: Any) -> list[str]:
    entries = None if isinstance(value, str) else listed(value)
    captions = [as_text(entry, "caption") for entry in ([value] if entries is None else entries)]
    return [caption for caption in captions if caption.strip()] or [""]


def _question_in(turns: list[Turn], *, has_images: bool) -> list[Turn] | None:
    """The turns that wait for an answer, if the last one is absent or empty."""
    if turns and turns[-1].role == "assistant" and _is_empty(turns[-1]):
        turns = turns[:-1]
    if not turns or turns[-1].role not in ("user", "tool"):
        return None
    if not has_images and all(None not in turn.parts and _is_empty(turn) for turn in turns):
        raise RowError("empty prompt", "it has neither a prompt nor an answer; fill one in or remove the row")
    return turns


def _is_empty(turn: Turn) -> bool:
    return not turn.text.strip() and not turn.tool_calls


def _require_answers(turns: list[Turn]) -> None:
    answers = [turn for turn in turns if turn.role == "assistant"]
    if not answers:
        raise RowError("nothing to learn from", f"there is no assistant turn; add one, {_OR_KEEP_IT}")
    learned = [answer for answer in answers if not answer.exempt]
    if not learned:
        raise RowError("nothing to learn from", "every answer is exempt from the loss; remove the row")
    if any(map(_is_empty, learned)):
        raise _empty_answer()


def _empty_answer() -> RowError:
    return RowError("nothing to learn from", f"an answer is empty; fill it in, {_OR_KEEP_IT}")
