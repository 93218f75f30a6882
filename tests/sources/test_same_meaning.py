"""A row means the same in every container, and whatever harmless keys it gains."""

import copy
import csv
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from gpucache import DataError
from gpucache.errors import RowError
from gpucache.sources import schemas
from gpucache.sources.preferences import read_row
from gpucache.sources.source import ReadOptions
from tests.sources.test_layouts import LAYOUTS
from tests.support.data import build, write_jsonl
from tests.support.rows import PICTURES, chat, samples, save_pictures, write_tar


def call(**arguments):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"arguments": arguments, "name": "f"}}],
    }


ASK, WRONG, _, RIGHT = chat("3+4?", "9", "", "7")["messages"]
# The keys of tools and calls are in alphabetical order, into which older versions of Arrow put them.
TABLE = [
    (chat("<image>What?", "A boat.", images=["a.jpg"], id=1), ["user: <a.jpg>What?|assistant: ⟦A boat.⟧"]),
    (
        {
            "messages": [ASK, {**WRONG, "weight": 0}, ASK, {**RIGHT, "reasoning_content": "Add."}],
            "system": "Be 猫.",
        },
        ["system: Be 猫.|user: 3+4?|assistant: 9|user: 3+4?|assistant: ⟦<think>Add.</think>7⟧"],
    ),
    (
        {"messages": [ASK, call(a=3)], "tools": [{"most": 9, "name": "f"}]},
        [
            'tools: [{"most": 9, "name": "f"}]|user: 3+4?|'
            'assistant: ⟦{"function": {"arguments": {"a": 3}, "name": "f"}}⟧'
        ],
    ),
    (
        {"messages": [ASK, call(b="x")]},
        ['user: 3+4?|assistant: ⟦{"function": {"arguments": {"b": "x"}, "name": "f"}}⟧'],
    ),
    ({"question": 'Say "a",\nb', "context": "C", "answer": "[]"}, ['user: Say "a",\nb\nC|assistant: ⟦[]⟧']),
    ({"instruction": "I", "input": "X", "output": "3.10"}, ["user: I\nX|assistant: ⟦3.10⟧"]),
    (
        {"images": ["b.jpg"], "caption": ["One.", "Two."]},
        ["user: <b.jpg>|assistant: ⟦One.⟧", "user: <b.jpg>|assistant: ⟦Two.⟧"],
    ),
    (chat("3+4?", "9", label=False), []),
]
ROWS = [row for row, _ in TABLE]
COLUMNS = list(dict.fromkeys(key for row in ROWS for key in row))


def arrow_table():
    return pa.table({key: [row.get(key) for row in ROWS] for key in COLUMNS})


def as_json(path):
    path.write_text(json.dumps({"data": ROWS}, indent=1))


def as_keyed_json(path):
    path.write_text(json.dumps({f"row {number}": row for number, row in enumerate(ROWS)}))


def as_json_lines(path):
    write_jsonl(path, ROWS)


def as_csv(path, spell=json.dumps, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, delimiter=delimiter)
        writer.writeheader()
        for row in ROWS:
            writer.writerow(
                {key: value if isinstance(value, str) else spell(value) for key, value in row.items()}
            )


def as_pandas_tsv(path):
    as_csv(path, repr, "\t")


def as_parquet(path):
    pq.write_table(arrow_table(), path)


def as_arrow_file(path):
    feather.write_feather(arrow_table(), path)


def as_tar(path):
    members = []
    for number, row in enumerate(ROWS):
        members += [(f"{number}.jpg", PICTURES[name]) for name in row.get("images", ())]
        members.append((f"{number}.json", json.dumps({**row, "images": None}).encode()))
    write_tar(path, members)


def as_python(path):
    return iter(ROWS)


def as_hub_dataset(path):
    return pytest.importorskip("datasets").Dataset(arrow_table())


def as_saved_dataset(path):
    as_hub_dataset(path).save_to_disk(path, num_shards=2)


@pytest.mark.parametrize(
    "save",
    [
        *(as_json, as_keyed_json, as_json_lines, as_csv, as_pandas_tsv, as_parquet, as_arrow_file, as_tar),
        *(as_python, as_hub_dataset, as_saved_dataset),
    ],
)
def test_one_table_gives_the_same_samples(tmp_path, save):
    save_pictures(tmp_path)
    data = save(tmp_path / "data") or tmp_path / "data"
    cache = build(tmp_path, data, recipe="chat", media_dir=tmp_path, max_rejected=1)
    assert samples(cache) == [sample for _, expected in TABLE for sample in expected]


HARMLESS_KEYS = ["id", "source", "score", "meta", "tags", "lang"]
OTHER_KEYS = [
    *(
        "messages",
        "conversations",
        "texts",
        "prompt",
        "question",
        "instruction",
        "input",
        "context",
        "response",
    ),
    *(
        "output",
        "answer",
        "answers",
        "label",
        "text",
        "caption",
        "content",
        "image",
        "images",
        "image_1",
        "system",
    ),
    *(
        "history",
        "tools",
        "chosen",
        "rejected",
        "choices",
        "video",
        "weight",
        "tool_calls",
        "reasoning_content",
    ),
    *("value", "name", "train", "objects", "filename", "index", "type"),
]
EMPTIES = [None, "", [], {}]
VALUES = [*EMPTIES, 0, 1, 0.5, True, False, "x", "[]", ["a", "b"], {"k": [1]}]


def with_additions(row, rng):
    """Also returns whether all of them are harmless."""
    row = copy.deepcopy(row)
    messages = [
        each for key in ("messages", "texts", "prompt") if isinstance(row.get(key), list) for each in row[key]
    ]
    messages = [message for message in messages if isinstance(message, dict)]
    parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
    is_harmless = rng.random() < 0.4
    for _ in range(rng.randint(1, 4)):
        target = rng.choice([row, rng.choice([row, *messages, *parts])])
        if is_harmless:
            target.setdefault(rng.choice(HARMLESS_KEYS), rng.choice(VALUES))
        else:
            target.setdefault(rng.choice(OTHER_KEYS), rng.choice(EMPTIES))
    return row, is_harmless


def outcome(row, options):
    try:
        return read_row(row, options, Counter())
    except RowError as error:
        return error.kind
    except DataError as error:
        return str(error)


def test_the_short_way_for_plain_rows_reads_them_as_the_rules_do(monkeypatch):
    rng = random.Random(0)
    texts = [
        "Q",
        "B",
        "猫",
        "",
        " ",
        "<image>",
        "<image1>",
        "<img>a.jpg</img>",
        "<bbox>",
        "[]",
        '[{"role": 1}]',
        "\ud800",
    ]
    rows = []
    for _ in range(4000):
        first, second, third = (rng.choice(["Q", "B", rng.choice(texts)]) for _ in range(3))
        layouts = [chat(first, second), chat(first, second, third), {"question": first, "answers": second}]
        row = rng.choice(
            [
                *layouts,
                {"instruction": first, "input": third, "output": second},
                {"prompt": first, "label": second},
            ]
        )
        for key in rng.sample(
            [*HARMLESS_KEYS * 4, *OTHER_KEYS, "img", "photo", "image_id", "A"], rng.randint(0, 2)
        ):
            row.setdefault(key, rng.choice([*VALUES, "a.jpg", ["a.jpg", "b.jpg"], b"\xff\xd8\xff"]))
        rows.append(row)
    options = ReadOptions(max_images=1)
    taken, plain_example = [], schemas.plain_example
    monkeypatch.setattr(
        schemas, "plain_example", lambda *given: taken.append(plain_example(*given)) or taken[-1]
    )
    quickly = [outcome(row, options) for row in rows]
    assert sum(example is not None for example in taken) > 800
    monkeypatch.setattr(schemas, "plain_example", lambda *given: None)
    for row, quick in zip(rows, quickly, strict=True):
        assert quick == outcome(row, options), row


@pytest.mark.parametrize("seed", range(4))
def test_added_keys_nulls_and_empties_leave_the_labels_alone_or_the_build_says_why(tmp_path, seed):
    save_pictures(tmp_path)
    rng = random.Random(seed)
    refusals = 0
    for row, expected in rng.choices([*LAYOUTS.values(), *TABLE[:-1]], k=100):
        changed, is_harmless = with_additions(row, rng)
        try:
            cache = build(tmp_path, [changed], recipe="chat", overwrite=True)
        except DataError as error:
            assert not is_harmless, changed
            assert "train.jsonl, row 1" in str(error), changed  # noqa: PT017
            refusals += 1
        else:
            assert samples(cache) == expected, changed
    assert refusals < 20
