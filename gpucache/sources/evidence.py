"""Looks in a row's unread keys for evidence that leaving one out would change what is learned.

A fault of one row is a RowError. A misreading of the whole file is a DataError, which stops the build.
"""

import functools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpucache.errors import DataError, RowError
from gpucache.sources import choices
from gpucache.sources.example import Turn
from gpucache.sources.image_values import holds_images
from gpucache.sources.json_stream import JsonNumber
from gpucache.sources.keys import PROMPT_FIELDS, Layout
from gpucache.sources.messages import as_messages
from gpucache.sources.names import normalise
from gpucache.sources.values import as_flag, is_blank

_OTHER_MEDIA = frozenset({"video", "videos", "audio", "audios", "video_path", "audio_path"})
_GOOD = frozenset({"label", "kto_tag", "desirable", "is_desirable", "correct", "is_correct", "accepted"})
_WEIGHTS = frozenset({"weight", "loss_weight", "sample_weight", "loss_scale"})
_CHOSEN = re.compile(r"(\w+_)?chosen(_(response|answer|completion|output|messages))?")
_REJECTED = re.compile(r"(\w+_)?rejected(_(response|answer|completion|output|messages))?")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")
_IMAGE_ID = re.compile(r"(image|img)_?(ids?|names?)")
_IMAGE_HINT = re.compile("im(g|age)|photo|pic|file|path|frame|screenshot|figure")
_NUMBER_TYPES = (int, float, JsonNumber)

Unread = Mapping[Any, Any]


def is_surely_harmless(key: Any, value: Any) -> bool:
    """A quick answer, for such as IDs, that none of the checks below would object."""
    if _has_telling_name(key):
        return False
    return type(value) in _NUMBER_TYPES or not holds_images(value, is_named_so=True)


def require_one_good_answer(unread: Unread, row: Mapping[Any, Any], layout: Layout) -> None:
    for key, value in unread.items():
        if not _may_judge(key) or is_blank(value):
            continue
        name = normalise(key)
        if name in _OTHER_MEDIA:
            raise RowError(
                "unsupported field", f"it has {key!r}, and only text and images are cached; remove the row"
            )
        if _marks_as_bad(name, value, layout):
            detail = (
                f"{key!r} is {value}; remove the row, or pass {_ignoring(key)} if that means something else"
            )
            raise RowError("answer marked undesirable", detail)
        is_the_response = key in layout.candidates.get("response", ())  # which may yet follow the messages
        if _REJECTED.fullmatch(name) and _is_an_answer(value) and not (is_number(value) or is_the_response):
            _stop_for_preference(key, row, layout)


def is_chosen_key(key: Any) -> bool:
    return _CHOSEN.fullmatch(normalise(key)) is not None


def is_number(value: Any) -> bool:
    """Such as a score, also where a table has it as text."""
    return isinstance(value, str | int | float) and _NUMBER.fullmatch(str(value)) is not None


def names_an_answer_of_a_pair(key: Any) -> bool:
    return is_chosen_key(key) or _REJECTED.fullmatch(normalise(key)) is not None


def require_no_lost_answer(unread: Unread, turns: Sequence[Turn]) -> None:
    """With `rejected` ignored, a conversation that ends in a question still needs its `chosen`."""
    if turns and turns[-1].role != "assistant":
        for key, value in unread.items():
            if _CHOSEN.fullmatch(normalise(key)) and _is_an_answer(value):
                raise DataError(
                    f"the answer is in {key!r}, which nothing reads. Read it with "
                    f"{_mapping('response', key)}, or pass {_ignoring(key)}."
                )


def require_no_lost_images(unread: Unread, layout: Layout) -> None:
    """For a sample that has none."""
    holders = [key for key, value in unread.items() if holds_images(value, is_named_so=_hints_at_images(key))]
    if holders:
        key = holders[0]
        if key not in layout.unread:
            remedy = "Rename it `images`"
        elif isinstance(unread[key], Mapping) and unread[key].keys().isdisjoint(("bytes", "path", "url")):
            remedy = "Move them to a column `images`"
        elif len(holders) > 1 and layout.schema != "messages":
            markers = "".join(f"{{{holder}}}" for holder in holders)
            remedy = f"Read them all with {_prompting([markers + _prompt_format(layout)])}, or one with "
            remedy += _mapping("image", key)
        else:
            remedy = f"Read it with {_mapping('image', key)}"
        raise DataError(
            f"{key!r} holds images that nothing reads, so the model would learn without seeing them. "
            f"{remedy}. If they are not for the model, pass {_ignoring(*holders)}."
        )
    if "image" not in layout.candidates and not layout.numbered_images:
        for key, value in unread.items():
            if _hints_at_images(key) and _IMAGE_ID.fullmatch(normalise(key)) and _is_an_id(value):
                raise DataError(
                    f"{key!r} refers to an image that the row does not give. Add a column `image` with its "
                    f"path. If the model is not to see it, pass {_ignoring(key)}."
                )


def require_no_lost_options(unread: Unread, layout: Layout, turns: Sequence[Turn]) -> None:
    answer = turns[-1].text.strip()
    pointer = choices.pointer_in(answer)
    if pointer is None or turns[-1].role != "assistant":
        return
    context = "\n".join(turn.text for turn in turns[:-1])

    def is_lost(options: list[choices.Option]) -> bool:
        if len(options) < 2 or not choices.points_into(pointer, options):
            return False
        # An answer may be an option's own text. That settles it only if it points at that option too.
        place = int(pointer) if pointer.isdigit() else choices.LETTERS.index(pointer)
        texts = [option.text.strip() for option in options]
        is_itself = answer in texts[place : place + 1] or (place == len(texts) and answer in texts)
        return not is_itself and not choices.are_listed_in(context, options)

    def numbering(count: int) -> tuple[str, str]:
        """What the first option is labelled with, and a warning if that is a guess."""
        if not pointer.isdigit():
            return "A", ""
        if int(pointer) in (0, count):
            return ("0" if pointer == "0" else "1"), ""
        return "0", " (with 1 in place of 0, and so on, if answers count from 1)"

    for key, value in unread.items():
        if choices.names_options(key) and is_lost(options := _options_or_text(value)):
            first, hint = numbering(len(options))
            raise _lost_options(answer, [key], [f"{{{key}:{first}}}"], layout, hint)

    labels = {key: label for key in unread if (label := choices.label_of(key))}
    filled = [key for key in labels if not is_blank(unread[key])]
    if is_lost([choices.Option(labels[key], str(unread[key])) for key in filled]):
        lines = [f"{label}. {{{key}}}" for key, label in labels.items()]
        hint = ""
        if pointer.isdigit() != labels[filled[0]].isdigit():
            first, hint = numbering(len(filled))
            lines = [f"{chr(ord(first) + number)}. {{{key}}}" for number, key in enumerate(labels)]
        raise _lost_options(answer, list(labels), lines, layout, hint)


def require_a_listed_option(turns: Sequence[Turn]) -> None:
    """For a composed prompt. Answers that count from 1 soon point past options that count from 0."""
    prompt, pointer = turns[-2].text, choices.pointer_in(turns[-1].text.strip())
    if pointer is None or not pointer.isdigit() or "\n0. " not in prompt:
        return
    if f"\n{int(pointer) - 1}. " in prompt and f"\n{pointer}. " not in prompt:
        detail = f"the answer {pointer} is none of the options; number those from 1 in --prompt"
        raise RowError("no such option", detail)


def require_no_placeholders(row: Mapping[Any, Any], turns: Sequence[Turn]) -> None:
    """ms-swift fills these in from `objects`."""
    if is_blank(row.get("objects")):
        return
    for turn in turns:
        for placeholder in ("ref-object", "bbox"):
            if f"<{placeholder}>" in turn.text and f"</{placeholder}>" not in turn.text:
                detail = (
                    f"<{placeholder}> stands for one of its 'objects'; write names and boxes into the text"
                )
                raise RowError("unfilled placeholder", detail)


@functools.lru_cache(maxsize=4096)
def _has_telling_name(key: Any) -> bool:
    name = normalise(key)
    is_of_options = choices.names_options(key) or choices.is_one_option(key)
    return _may_judge(key) or is_of_options or name == "objects" or _IMAGE_ID.fullmatch(name) is not None


@functools.lru_cache(maxsize=4096)
def _may_judge(key: Any) -> bool:
    name = normalise(key)
    return name in _OTHER_MEDIA | _GOOD | _WEIGHTS or _REJECTED.fullmatch(name) is not None


@functools.lru_cache(maxsize=4096)
def _hints_at_images(key: Any) -> bool:
    return _IMAGE_HINT.search(normalise(key)) is not None


def _marks_as_bad(name: str, value: Any, layout: Layout) -> bool:
    if name in _WEIGHTS:
        return as_flag(value) is False
    if name == "rejected":
        return str(value).lower() == "true"
    if name not in _GOOD or layout.schema == "text":
        return False
    # A `label` of 0 is a class, except in TRL's layout for unpaired preferences.
    may_be_class = name == "label" and normalise(layout.read.get("response")) != "completion"
    return str(value).lower() == "false" or (not may_be_class and as_flag(value) is False)


def _is_an_id(value: Any) -> bool:
    return not is_blank(value) and ":" not in str(value)  # as a container's image has


def _is_an_answer(value: Any) -> bool:
    is_flag = str(value).lower() in ("true", "false")
    return isinstance(value, str | Mapping | Sequence) and not is_blank(value) and not is_flag


def _stop_for_preference(rejected: Any, row: Mapping[Any, Any], layout: Layout) -> None:
    """For a pair that has not been read as one."""
    chosen = next(filter(is_chosen_key, row), None)
    if chosen is None and normalise(rejected) == "rejected":  # as for a reason why something was turned down
        return
    names = " and ".join(repr(key) for key in (chosen, rejected) if key is not None)
    has_prompt = "messages" in layout.candidates or "prompt" in layout.candidates or layout.prompt_format
    if chosen is not None and not has_prompt and not as_messages(row[chosen]):
        raise DataError(
            f"it is a preference pair ({names}) without a prompt of its own. Put that in a column "
            "`prompt`, or write each side as a list of messages."
        )
    as_pairs, alone = _mapping("rejected", rejected), _ignoring(rejected)
    if chosen in layout.read.values() or chosen in layout.candidates.get("response", ()):
        as_pairs = "no option that names an answer"
    elif chosen is not None:
        as_pairs = f"{_mapping('chosen', chosen)} {as_pairs}"
        is_whole = len(as_messages(row[chosen]) or ()) > 1
        alone = f"{_mapping('messages' if is_whole else 'response', chosen)} {alone}"
    raise DataError(
        f"it is a preference pair ({names}). To cache pairs, pass {as_pairs}. To fine-tune on the chosen "
        f"answers alone, pass {alone}."
    )


def _options_or_text(value: Any) -> list[choices.Option]:
    """Options may be written out in one text, as in "a) 3, b) 4"."""
    options = choices.options_in(value)
    if options is None and isinstance(value, str):
        _, *texts = re.split(r"(?<!\w)[A-Ja-j0-9] ?[.):](?!\w)", value)
        options = [choices.Option(None, text.strip(" ,(")) for text in texts or re.split("[,;|\n]", value)]
    return options or []


def _lost_options(answer: str, keys: list[Any], lines: list[str], layout: Layout, hint: str) -> DataError:
    remedy = "Write them into the question"
    if layout.schema == "pair":
        remedy = f"Put them there with {_prompting([_prompt_format(layout), *lines])}{hint}"
    return DataError(
        f"the answer {answer!r} only points into {', '.join(map(repr, keys))}, and the prompt lacks those "
        f"options. {remedy}. If they are something else, pass {_ignoring(*keys)}."
    )


def _prompt_format(layout: Layout) -> str:
    """The prompt as it is read now."""
    return layout.prompt_format or "\n".join(
        f"{{{layout.read[name]}}}" for name in PROMPT_FIELDS if name in layout.read
    )


def _prompting(lines: list[str]) -> str:
    return "--prompt " + shlex.quote("\n".join(filter(None, lines)).replace("\n", "\\n"))


def _mapping(field: str, key: Any) -> str:
    return "--columns " + shlex.quote(f"{field}={key}")


def _ignoring(*keys: Any) -> str:
    return " ".join(f"--ignore {shlex.quote(str(key))}" for key in keys)
