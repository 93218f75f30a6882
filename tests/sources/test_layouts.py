"""The layouts of public datasets, from a file to what the model learns."""

import json

import pytest

from gpucache import CachedDataset, OptionError
from tests.support.data import build, rejections
from tests.support.rows import chat, command, samples, save_pictures

BOAT = "user: <a.jpg>What?|assistant: ⟦A boat.⟧"
ASK, TELL = chat("What?", "A boat.")["messages"]


def parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


LAYOUTS = {
    "exchanges": (
        {
            "images": ["a.jpg"],
            "texts": [
                {"user": "What?", "assistant": "A boat.", "source": "s"},
                {"user": "Big?", "assistant": "No."},
            ],
        },
        [BOAT + "|user: Big?|assistant: ⟦No.⟧"],
    ),
    "exchanges under other names": (
        {"conversation": [{"system": "S", "input": "What?", "output": "A boat."}]},
        ["system: S|user: What?|assistant: ⟦A boat.⟧"],
    ),
    "exchanges that look like rows": (
        {"texts": [{"question": "What?", "answer": "A boat."}], "image": "a.jpg"},
        [BOAT],
    ),
    "texts that are no exchanges": (
        {"texts": ["x"], "image": "a.jpg", "question": "What?", "answer": "A boat."},
        [BOAT],
    ),
    "a prompt and a completion of messages": (
        {"images": ["a.jpg"], "prompt": [*chat("Hi", "Hello")["messages"], ASK], "completion": [TELL]},
        ["user: <a.jpg>Hi|assistant: Hello|user: What?|assistant: ⟦A boat.⟧"],
    ),
    "an input of messages": ({"image": "a.jpg", "input": [ASK], "output": "A boat."}, [BOAT]),
    "a tag that holds no path": (chat("<img>foo</img>?", "No."), ["user: <img>foo</img>?|assistant: ⟦No.⟧"]),
    "messages and their answer apart": ({"image": "a.jpg", "messages": [ASK], "answer": "A boat."}, [BOAT]),
    "parts with a value": (
        chat(parts(("image_url", "a.jpg"), ("text", "What?")), parts(("text", "A boat."))),
        [BOAT],
    ),
    "parts with an index": (
        chat(
            [{"type": "image", "index": 1}, {"type": "image", "index": 0}], "No.", images=["a.jpg", "b.jpg"]
        ),
        ["user: <b.jpg><a.jpg>|assistant: ⟦No.⟧"],
    ),
    "paths in tags": (
        chat("1: <img>b.jpg</img>\n2: <img>a.jpg</img>\nWhere?", "<ref>it</ref><img>x</img>"),
        ["user: 1: <b.jpg>2: <a.jpg>Where?|assistant: ⟦<ref>it</ref><img>x</img>⟧"],
    ),
    "images in their messages": (
        {
            "messages": [
                {**ASK, "images": ["a.jpg"]},
                TELL,
                {**ASK, "content": "And <image>?", "image": "b.jpg"},
                TELL,
            ]
        },
        [BOAT + "|user: And <b.jpg>?|assistant: ⟦A boat.⟧"],
    ),
    "numbered markers": (
        chat("Is <image2> like <|image_1|>?", "No.", image=["a.jpg", "b.jpg"]),
        ["user: Is <b.jpg> like <a.jpg>?|assistant: ⟦No.⟧"],
    ),
    "numbered columns": (
        {
            "question": "<image 3> or <image 1>?",
            "image_1": "a.jpg",
            "image_2": None,
            "image_3": "b.jpg",
            "answer": "No.",
        },
        ["user: <b.jpg> or <a.jpg>?|assistant: ⟦No.⟧"],
    ),
    "answers": ({"image": "a.jpg", "question": "What?", "answers": ["Ship", "A boat.", "A boat."]}, [BOAT]),
    "answers that tie": ({"image": "a.jpg", "question": "What?", "answer": ["A boat.", "Ship"]}, [BOAT]),
    "answers as objects": (
        {"image": "a.jpg", "question": "What?", "answers": [{"answer": "A boat.", "id": 1}]},
        [BOAT],
    ),
    "answers with their places": (
        {"context": "Blue won.", "question": "Who?", "answers": {"text": ["Blue"], "answer_start": [0]}},
        ["user: Who?\nBlue won.|assistant: ⟦Blue⟧"],
    ),
    "captions": (
        {"image": "a.jpg", "caption": ["One.", "Two."]},
        ["user: <a.jpg>|assistant: ⟦One.⟧", "user: <a.jpg>|assistant: ⟦Two.⟧"],
    ),
    "an object as the answer": (
        {"prompt": "Total?", "response": {"total": 12, "tax": 0.5, "by": "猫", "id": "7", "tip": None}},
        ['user: Total?|assistant: ⟦{"total": 12, "tax": 0.5, "by": "猫", "id": "7", "tip": null}⟧'],
    ),
    "a box as the answer": (
        {"question": "Where?", "answer": [1, 1, 5, 9]},
        ["user: Where?|assistant: ⟦[1, 1, 5, 9]⟧"],
    ),
    "brackets as the answer": (
        {"question": "List?", "answer": "[]", "label": "x"},
        ["user: List?|assistant: ⟦[]⟧"],
    ),
    "a list's text as the answer": (
        {"question": "?", "answer": "['a', 'b']"},
        ["user: ?|assistant: ⟦['a', 'b']⟧"],
    ),
    **{
        f"images under {key}": ({"question": "What?", "answer": "A boat.", key: value}, [BOAT])
        for key, value in {
            "imgs": ["a.jpg"],
            "image_paths": ["a.jpg"],
            "filename": "a.jpg",
            "jpg": "a.jpg",
        }.items()
    },
    "a filename that is no image": (
        {"question": "?", "answer": "!", "filename": "a.py"},
        ["user: ?|assistant: ⟦!⟧"],
    ),
}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    save_pictures(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_with(tmp_path, layout):
    row, expected = LAYOUTS[layout]
    assert samples(build(tmp_path, [row], recipe="chat")) == expected


@pytest.mark.parametrize(
    ("row", "sign"),
    [
        *(
            ({"image": "a.jpg", "question": "Q", "answer": blank, other: "X"}, "an answer is empty")
            for blank in ("", None)
            for other in ("text", "caption", "label", "completion")
        ),
        ({"text": "Q", "answer": None}, "an answer is empty"),
        ({"image": "a.jpg", "caption": "X", "answer": ""}, "an answer is empty"),
        ({"prompt": "", "question": "Q", "answer": "A"}, "'prompt' is empty"),
        (chat("Q", "A", label=False), "marked undesirable"),
        ({"prompt": "Q", "completion": "A", "label": 0}, "marked undesirable"),
        (chat("Q", "A", kto_tag="False"), "marked undesirable"),
        (chat("Find <ref-object>", "<bbox>", objects={"bbox": [[1, 2, 3, 4]]}), "boxes into the text"),
        ({"messages": [ASK, {**TELL, "weight": 0.5}]}, "make it 0 or 1"),
        ({"messages": [ASK, {**TELL, "mask": True}]}, "write it as a `weight`"),
        ({"messages": [ASK, {**TELL, "weight": 0}]}, "every answer is exempt"),
        (chat("Q", [{"type": "text", "text": "A", "train": False}]), "a turn of its own"),
        (chat([{"type": "text", "body": "Q"}], "A"), "only the keys ['body']"),
        ({"messages": [{"role": "user", "utterance": "Q"}, TELL]}, "no content"),
        (chat("<image1> or <image3>?", "A", images=["a.jpg", "b.jpg"]), "refers to the images [1, 3]"),
        (chat("<image 1>?", "A"), "marker mismatch"),
    ],
    ids=str,
)
def test_a_row_that_must_not_be_learned_is_rejected(tmp_path, row, sign):
    cache = build(tmp_path, [chat("Q", "A"), row], recipe="chat", max_rejected=1)
    (rejection,) = rejections(cache)
    assert sign in rejection["reason"]
    assert len(samples(cache)) == 1


def test_a_row_of_many_captions_keeps_its_number_and_is_rejected_once(tmp_path):
    rows = [{"image": name, "caption": ["x", "y"]} for name in ("a.jpg", "absent.jpg", "b.jpg")]
    cache = build(tmp_path, rows, recipe="chat", max_rejected=1)
    assert [each["row"] for each in rejections(cache)] == [2]
    dataset = CachedDataset(cache)
    assert [dataset.row(number)["__row__"] for number in range(4)] == [1, 1, 3, 3]


FILES = {
    "bare lists.jsonl": (json.dumps([ASK, TELL]) + "\n") * 2,
    "bare lists.json": json.dumps([[ASK, TELL]] * 2, indent=1),
    "keyed rows.json": json.dumps({key: {"question": "What?", "answer": "A boat."} for key in ("q7", "q9")}),
    "keyed lists.json": json.dumps({"q7": [ASK, TELL], "q9": [ASK, TELL]}, indent=1),
    "answers.tsv": "question\tanswer\nWhat?\t['A boat.', 'Ship']\nWhat?\t['Ship', 'A boat.', 'A boat.']\n",
    "pandas.csv": "messages\n" + f'"{[ASK, TELL]}"\n' * 2,
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    cache = build(tmp_path, tmp_path / name, recipe="chat")
    assert samples(cache) == ["user: What?|assistant: ⟦A boat.⟧"] * 2
    assert CachedDataset(cache).row(1).get("id") == ("q9" if "keyed" in name else None)


@pytest.mark.parametrize("order", [1, -1])
def test_cocos_captions_are_joined_to_their_images(tmp_path, order):
    images = [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}]
    captions = [{"id": 9, "image_id": image, "caption": f"Of {image}."} for image in (2, 1, 3)]
    tables = [("info", {"year": 2017}), ("images", images), ("annotations", captions)]
    (tmp_path / "captions.json").write_text(json.dumps(dict(tables[::order])))
    cache = build(tmp_path, tmp_path / "captions.json", recipe="chat", max_rejected=1)
    assert samples(cache) == ["user: <b.jpg>|assistant: ⟦Of 2.⟧", "user: <a.jpg>|assistant: ⟦Of 1.⟧"]
    assert [each["row"] for each in rejections(cache)] == [3]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (
            {"q": "Which?", "Choices": ["cat", 2], "hint": None, "answer": "B", "why": "So."},
            {"prompt": "Hint: {hint}\n{q} {{x}}\n{choices}", "response": "{why} {answer}"},
            "user: Which? {x}\ncat\n2|assistant: ⟦So. B⟧",
        ),
        (
            {
                "question": "?",
                "opts": {"label": ["A", "B"], "text": ["x", "y"]},
                "l": "['p', 'q']",
                "answer": "B",
            },
            {"prompt": "{opts}\n{l:1}"},
            "user: A. x\nB. y\n1. p\n2. q|assistant: ⟦B⟧",
        ),
        ({"image": "a.jpg", "caption": "A boat."}, {"prompt": "What?"}, BOAT),
        ({"image": "a.jpg", "kind": "boat"}, {"response": "A {kind}."}, "user: <a.jpg>|assistant: ⟦A boat.⟧"),
        (
            {"left": "b.jpg", "image": "a.jpg", "answer": "{left}"},
            {"prompt": "Like {left}?"},
            "user: <a.jpg>Like <b.jpg>?|assistant: ⟦{left}⟧",
        ),
        (chat("x", "y", q="Q", a="A"), {"prompt": "{q}", "response": "{a}"}, "user: Q|assistant: ⟦A⟧"),
    ],
)
def test_a_prompt_and_a_response_are_composed_from_any_columns(tmp_path, row, options, expected):
    assert samples(build(tmp_path, [row], recipe="chat", **options)) == [expected]


def test_a_format_evaluates_nothing_and_names_a_column_that_is_missing(tmp_path, capsys):
    (data := tmp_path / "a.csv").write_text("question,answer\nQ,A\n")
    for column in ("question.__class__", "question[0]", "quesiton"):
        assert command(data, "--prompt", f"{{question}}{{{column}}}") == 1
        assert f"--prompt names '{column}', and the row has ['question', 'answer']" in capsys.readouterr().err
    for wrong in ("{question!r}", "{question:>9999}", "{}", "{question"):
        with pytest.raises(OptionError, match="is no format"):
            build(tmp_path, data, prompt=wrong)
    assert command(data, "--prompt", r"{question}\n\\nu \text") == 0
    assert samples(tmp_path / "cache") == ["user: Q\n\\nu \\text|assistant: ⟦A⟧"]
