"""Which of a row's keys holds which field. The names decide, and the values where names leave a doubt."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpucache.sources.image_values import holds_images
from gpucache.sources.names import normalise
from gpucache.sources.source import Naming, ReadOptions
from gpucache.sources.values import is_blank, listed

# Each field, and the keys that may hold it, in order of preference.
FIELDS = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "prompt": ("prompt", "instruction", "question", "query"),
    "response": ("response", "output", "answer", "completion", "label"),
    "answers": ("answers",),
    "chosen": ("chosen", "chosen_response", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "input": ("input",),
    "context": ("context", "passage", "article"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "image": (
        "images", "image", "img", "image_path", "img_path", "file_name", "file_names", "image_url", "imgs",
        "image_paths", "img_paths", "image_file", "image_files", "image_urls", "filename", "jpg", "jpeg",
        "png", "webp",
    ),
    "text": ("caption", "text", "content", "captions"),
}  # fmt: skip
PROMPT_FIELDS = ("prompt", "input", "context")
_FOR_ANY_CHAT = ("system", "image", "tools", "chat_template_kwargs")
_FIELDS_READ = {
    "messages": ("messages", *_FOR_ANY_CHAT),
    "pair": (*PROMPT_FIELDS, "response", "history", *_FOR_ANY_CHAT),
    "text": ("text", "system", "image"),
}
_CORE_FIELDS = {"messages": ("messages",), "pair": (*PROMPT_FIELDS, "response"), "text": ("text",)}
# An empty one of these is not an empty field: a table has a column for each name that any row uses.
_UNDER_ANY_NAME = ("messages", "image", "system", "tools")
_NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d+)")
# These names are also given to other things.
_DOUBTFUL_IMAGE_KEYS = ("filename", "jpg", "jpeg", "png", "webp")


class Layout(NamedTuple):
    schema: str | None  # "messages", "pair" or "text"
    example_schema: str  # the same, but "visualglm" for a pair in that project's words
    candidates: dict[str, list[Any]]  # by field, the keys that might hold it
    read: dict[str, Any]  # by field, the key that does
    numbered_images: dict[int, Any]  # keys such as `image_1`
    unread: tuple[Any, ...]
    doubtful: tuple[Any, ...]  # keys that count only if their values suit their names
    is_settled: bool  # no value could change it
    prompt_format: str | None


def layout_of(row: Mapping[Any, Any], options: ReadOptions) -> Layout:
    keys = tuple(row)
    layout = _layout(keys, options.naming)
    if layout.is_settled:
        return layout
    others = frozenset(key for key in layout.doubtful if not _suits_its_name(key, row[key]))
    absent = _blank_rivals(row, layout)
    first = layout = _layout(keys, options.naming, others, absent)
    # A table that mixes layouts gives each row the columns of all, and those of the others are blank.
    while vacant := _vacant_core(row, layout):
        absent |= vacant
        layout = _layout(keys, options.naming, others, absent)
    return first if layout.schema is None else layout


def looks_like_row(row: object, options: ReadOptions) -> bool:
    """Whether these keys, of a mapping or of a table's header, are those of a known schema."""
    if not isinstance(row, Mapping):
        return False
    named = set().union(*_composed(options.naming).values())
    if named and named.isdisjoint(map(normalise, row)):
        return False
    layout = _layout(tuple(row), options.naming)
    return layout.schema is not None or {"chosen", "rejected"} <= layout.candidates.keys()


def is_field(key: str, options: ReadOptions) -> bool:
    return bool(_layout((key,), options.naming).candidates)


@functools.lru_cache(maxsize=1024)
def _layout(
    keys: tuple[Any, ...],
    naming: Naming,
    others: frozenset[Any] = frozenset(),
    absent: frozenset[Any] = frozenset(),
) -> Layout:
    """`others` are known to be no field, and `absent` count as if the row lacked them."""
    keys = tuple(key for key in keys if key not in absent)
    usable = [key for key in keys if key not in others and normalise(key) not in naming.ignored]
    mapped = {name: normalise(column) for name, column in naming.columns}
    composed = _composed(naming)
    in_formats = set().union(*composed.values())

    candidates = _candidates(usable, mapped)
    _settle_texts(candidates, mapped, composed, unanswered=naming.unanswered)
    candidates = {name: found for name, found in candidates.items() if found}
    present = candidates.keys() | composed.keys()
    if naming.unanswered and "prompt" in present:
        present.add("response")
    schema = _schema(present, mapped.keys() | composed.keys())
    fields = [name for name in _FIELDS_READ.get(schema or "", ()) if name in candidates]
    read = {name: candidates[name][0] for name in fields}

    numbered = {}
    if "image" not in mapped:
        matches = ((_NUMBERED_IMAGE.fullmatch(normalise(key)), key) for key in usable)
        numbered = dict(sorted((int(match[1]), key) for match, key in matches if match))
    taken = {*read.values(), *numbered.values()}
    doubtful_names = {"texts", *FIELDS["context"], *_DOUBTFUL_IMAGE_KEYS} - set(mapped.values())
    doubtful = (*(key for key in usable if normalise(key) in doubtful_names), *numbered.values())
    has_img = "img" in map(normalise, candidates.get("image", ()))
    has_rivals = any(key not in taken for found in candidates.values() for key in found)
    return Layout(
        schema=schema,
        example_schema="visualglm" if schema == "pair" and has_img else schema or "",
        candidates=candidates,
        read=read,
        numbered_images=numbered,
        unread=tuple(key for key in keys if key not in taken and normalise(key) not in in_formats),
        doubtful=doubtful,
        is_settled=not doubtful and not has_rivals,
        prompt_format=naming.prompt.text if naming.prompt else None,
    )


def _composed(naming: Naming) -> dict[str, set[str]]:
    """By field, the columns that its format names."""
    formats = {"prompt": naming.prompt, "response": naming.response}
    return {name: set(map(normalise, format.columns)) for name, format in formats.items() if format}


def _candidates(keys: Iterable[Any], mapped: Mapping[str, str]) -> dict[str, list[Any]]:
    spellings: dict[str, list[Any]] = {}
    for key in keys:
        spellings.setdefault(normalise(key), []).append(key)
    found = {}
    for name, aliases in FIELDS.items():
        # A column that is mapped to one field serves no other.
        free = [alias for alias in aliases if alias not in mapped.values()]
        found[name] = [key for alias in free for key in spellings.get(alias, ())]
    for name, column in mapped.items():
        found[name] = spellings.get(column, [])
    return found


def _settle_texts(
    found: dict[str, list[Any]],
    mapped: Mapping[str, str],
    composed: Mapping[str, set[str]],
    *,
    unanswered: bool,
) -> None:
    """Which keys give the prompt and the answer, where one could serve for another."""
    found["response"] = found["answers"] if "answers" in mapped else found["response"] + found["answers"]
    if "response" in composed:
        found["response"] = []
    if "prompt" in composed:
        free = [key for key in found["response"] or found["text"] if normalise(key) not in composed["prompt"]]
        found.update({name: [] for name in PROMPT_FIELDS}, response=[] if "response" in composed else free)
        return
    # Beside an answer, `text` is the question, as in LLaVA's evaluation files. A `label` may be a class.
    has_answer = "response" in composed or any(normalise(key) != "label" for key in found["response"])
    has_question = found["prompt"] or found["input"] or found["messages"]
    text_is_taken = "text" in {*mapped, *composed.get("response", ())}
    if (has_answer or unanswered) and not has_question and not text_is_taken:
        found["prompt"] = [key for key in found["text"] if normalise(key) == "text"]


def _schema(present: set[str], chosen: set[str]) -> str | None:
    """`chosen` are the fields that the user has mapped or composed."""
    is_pair = "response" in present and not present.isdisjoint(PROMPT_FIELDS)
    wants_pair = "messages" not in chosen and ("prompt" in chosen or "response" in chosen)
    if "messages" in present and not (is_pair and wants_pair):
        return "messages"
    if is_pair or ("response" in present & chosen and "image" in present):
        return "pair"
    return "text" if "text" in present and not wants_pair else None


def _suits_its_name(key: Any, value: Any) -> bool:
    if is_blank(value):
        return True
    if normalise(key) == "texts":
        return all(isinstance(entry, Mapping) for entry in listed(value) or [value])
    if normalise(key) in FIELDS["context"]:  # and not a length, or an ID
        return not str(value).isdigit()
    return holds_images(value, is_named_so=True)


def _blank_rivals(row: Mapping[Any, Any], layout: Layout) -> frozenset[Any]:
    blank = []
    for name in _UNDER_ANY_NAME:
        keys = layout.candidates.get(name, ())
        if len(keys) > 1:
            of_field = [key for key in keys if is_blank(row[key])]
            blank += of_field[1:] if len(of_field) == len(keys) else of_field
    return frozenset(blank)


def _vacant_core(row: Mapping[Any, Any], layout: Layout) -> frozenset[Any]:
    """The keys that make the schema, if the row has nothing under any of them."""
    names = _CORE_FIELDS.get(layout.schema or "", ())
    if layout.schema == "pair" and len(layout.candidates.get("prompt", ())) > 1:
        names = ("prompt", "response")  # an input or a context may belong to the next of them
    core = [layout.read[name] for name in names if name in layout.read]
    has_whole_core = len(core) > 1 or layout.schema == "messages"
    is_vacant = has_whole_core and all(_is_absent(row[key]) for key in core)
    return frozenset(core if is_vacant else ())


def _is_absent(value: Any) -> bool:
    """As a table has it: null, NaN or an empty cell."""
    return value is None or (isinstance(value, str | float) and is_blank(value) and value != "[]")
