import base64
from collections import Counter

import pytest

from gpucache.errors import DataError, RowError
from gpucache.recipes.plain_example import as_plain
from gpucache.sources.preferences import read_row
from gpucache.sources.source import ReadOptions
from tests.support.data import build, contents, encoded, picture, rejections

JPEG = encoded(picture(8, 8))
BASE64 = base64.b64encode(JPEG).decode()
ANSWER = ("assistant", ("A",))


def read(row, **options):
    return as_plain(*read_row(row, ReadOptions(**options), Counter()).examples)


def said(question, answer="A", **fields):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **fields,
    }


@pytest.mark.parametrize(
    "row",
    [
        {"img": "a.jpg", "prompt": "Q", "label": "A", "id": 7, "extra": {"deep": [1]}},
        {" Image ": ["a.jpg"], "QUESTION": "Q", "Answer": "A"},
        {"imagePath": "a.jpg", "prompt": "<image>Q", "response": ["A"], "video": None},
        {
            "image": "a.jpg",
            "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}],
        },
        {"images": '["a.jpg"]', "instruction": "Q", "input": "", "output": "A", "history": []},
        said("<image>Q", images=[{"bytes": None, "path": "a.jpg"}]),
        said([{"type": "image", "text": None}, {"type": "text", "text": "Q"}], images=["a.jpg"]),
        said([{"type": "image_url", "image_url": {"url": "a.jpg"}}, {"type": "text", "text": "Q"}]),
        said([{"image": "a.jpg"}, {"text": "Q"}], [{"type": "text", "text": "A"}]),
    ],
)
def test_every_schema_gives_the_same_example(row):
    assert read(row)[:2] == ((("user", (None, "Q")), ANSWER), ("a.jpg",))


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        *[
            ({"prompt": "Q", "response": "A", "image": blank}, [("user", ("Q",)), ANSWER])
            for blank in ("", None, [], float("nan"))
        ],
        ({"prompt": "Q", "response": 0}, [("user", ("Q",)), ("assistant", ("0",))]),
        ({"image": "a.jpg", "caption": "A"}, [("user", (None,)), ANSWER]),
        ({"text": "a <image> b"}, [("text", ("a <image> b",))]),
        (
            said("Q\n<image>", "an <image>", image="a.jpg"),
            [("user", ("Q", None)), ("assistant", ("an <image>",))],
        ),
        (said("x<image>y<image>", images=["a", "b"]), [("user", ("x", None, "y", None)), ANSWER]),
        (
            {
                "system": "S",
                "history": [["q", "a"]],
                "instruction": "I",
                "input": "X",
                "output": "A",
                "image": "a.jpg",
            },
            [("system", ("S",)), ("user", (None, "q")), ("assistant", ("a",)), ("user", ("I\nX",)), ANSWER],
        ),
    ],
)
def test_turns_and_image_places(row, turns):
    assert list(read(row).turns) == turns


@pytest.mark.parametrize(
    "image",
    [JPEG, BASE64, BASE64.rstrip("="), f"data:image/jpeg;base64,{BASE64}", {"bytes": JPEG, "path": "x"}],
)
def test_embedded_images(image):
    assert read({"image": image, "caption": "A"}).images == (JPEG,)


def test_columns_map_other_names_and_take_them_from_their_usual_field():
    row = {"photo": "a.jpg", "text": "Q", "reply": "A", "label": 3}
    assert read(row, columns={"image": "Photo", "prompt": "text", "response": "reply"}).turns == (
        ("user", (None, "Q")),
        ANSWER,
    )


@pytest.mark.parametrize(
    ("row", "sign"),
    [
        (said("<image><image>", image="a.jpg"), "2 <image> markers for 1 images"),
        (said("<image>", images=["a", "b"]), "1 <image> markers for 2 images"),
        (said("<image>"), "1 <image> markers for 0 images"),
        (said("Q", " "), "nothing to learn from"),
        ({"prompt": "Q", "label": None}, "nothing to learn from"),
        ({"messages": [{"role": "user", "content": "Q"}]}, "no assistant turn"),
        (said("Q", videos=["a.mp4"]), "unsupported"),
        (said([{"type": "input_audio"}]), "unsupported"),
        ({"messages": [{"role": "assistant", "content": "A", "tool_calls": [3]}]}, "a tool call must be"),
        ({"messages": [{"role": "narrator", "content": "A"}]}, "narrator"),
        ({"text": {"a": 1}}, "make it one string"),
        ({"prompt": "Q", "response": "\ud800"}, "invalid text"),
        ({"image": "data:image/png;base64,%%%", "caption": "A"}, "base64"),
        ({"image": ["a"] * 257, "caption": "A"}, "--max-images"),
    ],
)
def test_unusable_rows_say_why(row, sign):
    with pytest.raises(RowError, match=sign):
        read(row)


def test_beside_an_answer_text_is_the_question_but_beside_a_label_it_is_a_document():
    assert read({"text": "Q", "answer": "A"}).turns == (("user", ("Q",)), ANSWER)
    assert read({"text": "Q", "label": 1}).turns == (("text", ("Q",)),)


def test_a_mapped_column_must_be_in_some_row(tmp_path):
    rows = [said("Q")] * 300 + [said("Q", photo=BASE64)]
    with pytest.raises(DataError, match=r"train.jsonl .*image=foto.*'photo'\]"):
        build(tmp_path, rows, columns={"image": "foto"}, ignore=["photo"])
    assert not (tmp_path / "cache" / "manifest.json").exists()
    assert contents(build(tmp_path, rows, columns={"image": "photo"}))[-1][2] == [JPEG]


@pytest.mark.parametrize("place", [0, 20])
def test_one_stray_document_does_not_choose_the_recipe(tmp_path, place):
    rows = [{"prompt": "Q", "response": "A"}] * 40
    rows.insert(place, {"text": "stray"})
    assert [each["row"] for each in rejections(build(tmp_path, rows))] == [place + 1]
