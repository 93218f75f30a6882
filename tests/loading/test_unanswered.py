"""`--unanswered`, from the user's file to the prompts."""

import json

import pytest

from gpucache import CachedDataset, DataError, GpuCachedLoader, OptionError, StaleCacheError
from gpucache.cli import main
from tests.support import models
from tests.support.data import build, write_jsonl
from tests.support.rows import chat, command, save_pictures, write_table
from tests.support.stock import SIZES, assert_same_batch, conversations, stock_prompts

ASKED = b"user\nWhich?assistant\n"


def prompts(cache):
    items = CachedDataset(cache, prompts_only=True)
    return [bytes(token for token in item["input_ids"].tolist() if token < 256) for item in items]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"question": "Which?"}, [], ASKED),
        ({"question": "Which?", "answer": " "}, [], ASKED),
        ({"question": "Which?", "answers": []}, [], ASKED),
        ({"text": "Which?", "image": "a.jpg", "question_id": 7}, [], ASKED),
        ({"image": "a.jpg"}, ["--prompt", "Which?"], ASKED),
        ({"question": "Which?", "why": None}, ["--response", "{why} So {letter}."], ASKED),
        (chat("Which?"), [], ASKED),
        (chat("Which?", ""), [], ASKED),
        (chat("Hi.", "Yes?", "Which?"), [], b"user\nHi.assistant\nYes?" + ASKED),
    ],
)
def test_each_way_of_having_no_answer_gives_the_prompt(tmp_path, row, options, expected):
    save_pictures(tmp_path)
    assert command(write_jsonl(tmp_path / "test.jsonl", [row]), "--unanswered", *options) == 0
    assert prompts(tmp_path / "cache") == [expected]
    with pytest.raises(OptionError, match="prompts_only=True"):
        CachedDataset(tmp_path / "cache")


@pytest.mark.parametrize("container", ["json", "csv", "parquet"])
@pytest.mark.parametrize("recipe", ["chat", "seq2seq"])
def test_training_leaves_them_out_with_a_count(tmp_path, container, recipe):
    rows = [
        {"question": "What?", "answer": answer, "id": name}
        for answer, name in [("x", "p"), (None, "q"), ("z", "r")]
    ]
    data = write_table(tmp_path / f"rows.{container}", rows)
    cache = build(tmp_path, data, recipe=recipe, unanswered=True, max_rejected=0)
    with pytest.warns(UserWarning, match="1 samples .* because they have no answer"):
        (batch,) = GpuCachedLoader(cache, batch_size=3, shuffle=False, device="cpu")
    assert batch.sample_ids == [0, 2]
    for each in (cache, build(tmp_path, cache, out="again", recipe=recipe)):
        everything = CachedDataset(each, prompts_only=True)
        assert [everything.row(item["sample_id"])["id"] for item in everything] == ["p", "q", "r"]
    with pytest.raises(StaleCacheError):
        build(tmp_path, data, recipe=recipe, max_rejected=1)


@pytest.mark.parametrize("family", ["qwen2", "smolvlm", "gemma3", "mistral3", "onevision"])
def test_they_are_the_stock_processors_prompts(tmp_path, family):
    processor = models.processor(family)
    rows = [row for row in conversations(tmp_path, 6, seed=1, sizes=SIZES) if row["images"]]
    questions = [{**row, "messages": row["messages"][:-1]} for row in rows]
    cache = build(tmp_path, questions, model=processor, unanswered=True)
    options = {"shuffle": False, "device": "cpu", "prompts_only": True, "processor": processor}
    (batch,) = GpuCachedLoader(cache, batch_size=6, **options)
    assert_same_batch(batch, stock_prompts(processor, rows, tmp_path))


def test_the_commands_count_and_show_them(tmp_path, capsys):
    save_pictures(tmp_path)
    rows = [{"question": "Which?", "image": name} for name in ("a.jpg", "lost.jpg", "b.jpg")]
    data = write_jsonl(tmp_path / "test.jsonl", [*rows, {"question": ""}])
    assert command(data, "--unanswered", "--max-rejected", "1") == 0
    summary = capsys.readouterr().out
    assert "2 rows have no answer" in summary
    assert "batch_size=8, prompts_only=True" in summary
    assert main(["show", str(tmp_path / "cache")]) == 0
    assert capsys.readouterr().out.count("Which?") == 2
    assert main(["info", str(tmp_path / "cache"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kept"] == 2


@pytest.mark.parametrize(
    "row", [{"question": "Which?"}, {"question": "Which?", "answer": ""}, chat("Which?")]
)
def test_without_the_option_the_error_names_it(tmp_path, row):
    with pytest.raises(DataError, match="--unanswered"):
        build(tmp_path, [row])
