"""A build stops on evidence that a key matters, and its advice, once followed, gives a right cache."""

import pytest

from gpucache import DataError
from tests.support.data import build, write_jsonl
from tests.support.rows import advice_in, chat, command, samples, save_pictures

QA = {"question": "Which?", "answer": "B"}
ASK, GOOD, _, BAD = chat("Which?", "Good.", "", "Bad.")["messages"]
BLIND = "user: Which?|assistant: ⟦B⟧"
CHOSEN = "user: Which?|assistant: ⟦Good.⟧"
LETTERED = "user: Which?\nA. cat\nB. boat|assistant: ⟦B⟧"

# A row, and what each piece of advice leads to. The last is `--ignore`, where that is an alternative.
STOPS = {
    "an image column": ({**QA, "my photo": "a.jpg"}, ["user: <a.jpg>Which?|assistant: ⟦B⟧", BLIND]),
    "images beside messages": (
        chat("Which?", "B", pics=["b.jpg"]),
        ["user: <b.jpg>Which?|assistant: ⟦B⟧", BLIND],
    ),
    "an image beside its caption": (
        {"photo": "a.jpg", "text": "A boat."},
        ["user: <a.jpg>|assistant: ⟦A boat.⟧", None],
    ),
    "an image for a marker": (
        chat("Is <image>?", "B", photo="a.jpg"),
        ["user: Is <a.jpg>?|assistant: ⟦B⟧", None],
    ),
    "two image columns": (
        {**QA, "left": "a.jpg", "right": "b.jpg"},
        ["user: <a.jpg><b.jpg>Which?|assistant: ⟦B⟧", "user: <a.jpg>Which?|assistant: ⟦B⟧", BLIND],
    ),
    "an image in a message": ({"messages": [{**ASK, "photo": "a.jpg"}, GOOD]}, [CHOSEN]),
    "an image's ID": ({**QA, "image_id": 7}, [BLIND]),
    "a list of options": ({**QA, "options": ["cat", "boat"]}, [LETTERED, BLIND]),
    "a column for each option": ({**QA, "A": "cat", "B": "boat", "C": None}, [LETTERED, BLIND]),
    "numbered columns of options": ({**QA, "option1": "cat", "option2": "boat"}, [LETTERED, BLIND]),
    "options in a text": (
        {**QA, "options": "a) cat, b) boat"},
        ["user: Which?\na) cat, b) boat|assistant: ⟦B⟧", BLIND],
    ),
    "an index into choices": (
        {"image": "a.jpg", "context": "Look.", "question": "Which?", "choices": ["cat", "boat"], "answer": 1},
        [
            "user: <a.jpg>Which?\nLook.\n0. cat\n1. boat|assistant: ⟦1⟧",
            "user: <a.jpg>Which?\nLook.|assistant: ⟦1⟧",
        ],
    ),
    "options that count from 1": (
        {"article": "Look.", "question": "Which?", "answerA": "cat", "answerB": "boat", "label": "2"},
        ["user: Which?\nLook.\n1. cat\n2. boat|assistant: ⟦2⟧", "user: Which?\nLook.|assistant: ⟦2⟧"],
    ),
    "an index that is an option too": (
        {"question": "2+2?", "choices": ["4", "0"], "answer": 0},
        ["user: 2+2?\n0. 4\n1. 0|assistant: ⟦0⟧", "user: 2+2?|assistant: ⟦0⟧"],
    ),
    "options that the question names without labels": (
        {"question": "cat or boat?", "(A)": "cat", "(B)": "boat", "answer": "The answer is B."},
        [f"user: cat or boat?{listed}|assistant: ⟦The answer is B.⟧" for listed in ("\nA. cat\nB. boat", "")],
    ),
    "images among the options": (
        {**QA, "options": ["<image 1>", "<image 2>"], "image_1": "a.jpg", "image_2": "b.jpg"},
        ["user: Which?\nA. <a.jpg>B. <b.jpg>|assistant: ⟦B⟧", "user: <a.jpg><b.jpg>Which?|assistant: ⟦B⟧"],
    ),
    "options and numbered images": (
        {"question": "In <image 1>?", "options": "['cat', 'boat']", "image_1": "a.jpg", "answer": "B"},
        ["user: In <a.jpg>?\nA. cat\nB. boat|assistant: ⟦B⟧", "user: In <a.jpg>?|assistant: ⟦B⟧"],
    ),
    "a pair under other names": (
        {"prompt": "Which?", "text_chosen": "Good.", "text_rejected": "Bad."},
        [f"{CHOSEN} over {CHOSEN.replace('Good', 'Bad')}", CHOSEN],
    ),
    "a list as the answer": (
        {"prompt": "Which?", "output": ["B", "C"]},
        [BLIND, "user: Which?|assistant: ⟦B\nC⟧"],
    ),
    "an empty prompt": ({"prompt": None, **QA}, [BLIND]),
    "tools that are none": ({**QA, "tools": ["saw"]}, [BLIND]),
    "a bad mark": ({**QA, "correct": False}, [BLIND]),
    "a weight": ({"messages": [ASK, {**GOOD, "weight": 2}]}, [CHOSEN]),
}


@pytest.mark.parametrize("case", STOPS)
def test_the_advice_for(tmp_path, capsys, case):
    row, outcomes = STOPS[case]
    save_pictures(tmp_path)
    data = write_jsonl(tmp_path / "train.jsonl", [row])
    assert command(data) == 1
    message = capsys.readouterr().err
    assert "train.jsonl, row 1" in message
    assert not (tmp_path / "cache/manifest.json").exists()
    for options, expected in zip(advice_in(message), outcomes, strict=True):
        assert command(data, *options) == (0 if expected else 1), options
        if expected:
            assert samples(tmp_path / "cache") == [expected]


def test_ignoring_half_of_a_pair_does_not_teach_its_context(tmp_path, capsys):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [ASK, BAD, ASK], "chosen": "Good.", "rejected": "Bad."}]
    )
    assert command(data, "--ignore", "rejected") == 1
    assert "--columns response=chosen" in capsys.readouterr().err


def test_mapping_the_texts_alone_does_not_lose_the_image(tmp_path, capsys):
    data = write_jsonl(tmp_path / "a.jsonl", [{"q": "Which?", "a": "B", "photo": "a.jpg"}])
    assert command(data, "--columns", "prompt=q,response=a") == 1
    assert "--columns image=photo" in capsys.readouterr().err


@pytest.mark.parametrize(
    "columns",
    [
        {
            "id": 7,
            "tags": ["easy", "short"],
            "source": "https://example.org/page",
            "meta": {"a": [1, {"b": None}]},
        },
        {"note": "compare with figure.png", "image_count": 0, "thumbnail": None, "video": "", "tools": []},
        {
            "options": ["C", "B"],
            "context": 4096,
            "image_name": "a/b:latest",
            "label": 0,
            "weight": 0.5,
            "correct": True,
            "rejected": False,
        },
        {"options": {"seed": 3}, "choices": [], "a": 1, "rejected": "too short"},
        {"image": "a.jpg", "thumbnail": "b.jpg", "image_id": 1},
        {"question": "Which? A. cat B. boat", "choices": ["cat", "boat"]},
    ],
    ids=str,
)
def test_harmless_keys_never_stop_a_build(tmp_path, columns):
    save_pictures(tmp_path)
    (sample,) = samples(build(tmp_path, [{**QA, **columns}], recipe="chat"))
    assert sample.endswith(("Which?|assistant: ⟦B⟧", "boat|assistant: ⟦B⟧"))


def test_a_web_pages_address_is_no_lost_image(tmp_path):
    url = "https://example.org/wiki/File:Boat.jpg"
    build(tmp_path, [{"text": "A page. " * 100, "url": url}])
    build(tmp_path, [{"text": "A page.", "url": url}], out="short", recipe="text")
    with pytest.raises(DataError, match="--columns image=url"):
        build(tmp_path, [{"text": "A boat.", "url": url}], out="caption")


def test_options_that_were_numbered_from_0_by_mistake_reject_rows(tmp_path):
    with pytest.raises(DataError, match="number those from 1"):
        build(
            tmp_path,
            [{"question": "?", "choices": ["a", "b"], "answer": 2}],
            prompt="{question}\n{choices:0}",
        )
