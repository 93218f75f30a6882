"""What a build tells of its rows and files, and what it keeps of them."""

import datetime
import os

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gpucache import CachedDataset
from gpucache.store.columns import MOST_COLUMN_BYTES
from tests.support.data import build, save_picture, write_jsonl
from tests.support.models import processor as make_processor
from tests.support.rows import PICTURES, chat, save_pictures

ROW = {"prompt": "Q", "response": "A"}


@pytest.fixture
def summary(tmp_path, capsys):
    def run(data, **options):
        build(tmp_path, data, quiet=False, overwrite=True, **{"recipe": "chat", **options})
        return capsys.readouterr().out.replace(f"{tmp_path}{os.sep}", "")

    return run


def test_it_ends_with_a_sample_whose_supervised_tokens_are_marked(summary):
    *_, heading, first, second, third = summary([chat("\x1b[2J" + "long " * 500, "猫")]).splitlines()
    assert heading.startswith("The first sample (train.jsonl, row 1)")
    assert first == "  <bos>user"
    assert second.startswith(r"  \x1b[2Jlong long")
    assert len(second) < 400
    assert third == "  [[猫<eos>]]"


def test_every_unread_key_is_named_and_kept(tmp_path, summary):
    row = chat([{"type": "text", "text": "Q", "lang": "en"}], "A", id=7, score=0.5, meta={"tags": ["x", 2]})
    row["messages"][1]["rating"] = 4
    many = {f"extra {number}": number for number in range(30)}
    said = summary([row, {**row, "system": None, **many}])
    for key in ("id", "score", "meta", "messages.rating", "messages.content.lang"):
        assert f"2 rows with the ignored key {key!r}, kept as a column" in said
    assert all(repr(key) in said for key in many)
    assert CachedDataset(tmp_path / "cache").row(0) == {
        "id": 7,
        "score": 0.5,
        "meta": {"tags": ["x", 2]},
        "messages.rating": [4],
        "messages.content.lang": ["en"],
        "__source__": str(tmp_path / "train.jsonl"),
        "__row__": 1,
    }


def test_references_and_paths_are_kept_but_not_embedded_images(tmp_path):
    save_pictures(tmp_path)
    row = {"question": "Q", "answers": ["x", "y"], "day": datetime.date(2024, 5, 3), "box": np.array([1, 2])}
    rows = [{**row, "image": "a.jpg"}, {**row, "image": PICTURES["b.jpg"]}]
    dataset = CachedDataset(build(tmp_path, iter(rows), media_dir=tmp_path))
    kept = {**row, "day": "2024-05-03", "box": [1, 2], "__source__": "<python>"}
    assert dataset.row(0) == {**kept, "image": "a.jpg", "__row__": 1}
    assert dataset.row(1) == {**kept, "__row__": 2}
    with pytest.raises(IndexError, match="no sample with the ID 2"):
        dataset.row(2)


def test_columns_are_kept_within_their_size_and_the_largest_go_first(tmp_path, summary):
    columns = {"id": 1, "large": "x" * (MOST_COLUMN_BYTES // 2), "larger": "y" * (MOST_COLUMN_BYTES // 2 + 1)}
    assert "1 row whose 'larger' is too large to keep" in summary([{**ROW, **columns}])
    assert CachedDataset(tmp_path / "cache").row(0).keys() == {*ROW, "id", "large", "__source__", "__row__"}


def test_typed_control_tokens_and_unknown_labels_are_told(summary):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1, "a": 2}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")
    said = summary([{"text": "a a 猫"}, {"text": "a </s> a"}], model=tokenizer, recipe="text")
    assert "Warning: 12.5% of the labels are the unknown token" in said
    assert "1 row has the control token </s> typed in the text" in said
    said = summary([{"text": "a a"}], model=tokenizer, recipe="text")
    assert "unknown" not in said
    assert "control" not in said


def test_a_folders_files_are_named_and_a_test_split_is_warned_of(tmp_path, summary):
    (folder := tmp_path / "test set").mkdir()
    for name in ("train-0.jsonl", "latest.jsonl"):
        write_jsonl(folder / name, [ROW])
    said = summary(folder)
    assert "Read from test set: latest.jsonl, train-0.jsonl" in said
    assert "Warning" not in said
    write_jsonl(folder / "test-0.jsonl", [ROW])
    for data in (folder, folder / "*.jsonl"):
        assert "would be trained on: test-0.jsonl." in summary(data)


def test_a_manifest_that_is_passed_over_for_captions_is_named(tmp_path, summary):
    (folder := tmp_path / "data").mkdir()
    save_pictures(folder)
    for name in ("a.txt", "b.txt"):
        (folder / name).write_text("scanned words")
    write_jsonl(folder / "train.json", [ROW])
    said = summary(folder)
    assert "Read from data: images, with the captions in a.txt, b.txt" in said
    assert "Skipped there: train.json." in said


def test_rows_that_are_read_twice_are_told(tmp_path, summary):
    (folder := tmp_path / "data").mkdir()
    file = write_jsonl(folder / "metadata.jsonl", [ROW])
    assert "twice" not in summary(file)
    assert "the rows of data/metadata.jsonl were read twice" in summary([file, folder / "*.jsonl"])
    (folder / "metadata.csv").write_text("prompt,response\nQ,A\n")
    assert "read twice if data/metadata.csv, data/metadata.jsonl are the same" in summary(folder)


@pytest.mark.parametrize(("family", "is_said"), [("qwen2.5", True), ("qwen2", False)])
def test_boxes_stay_as_written_and_a_model_that_reads_resized_pixels_gets_one_word(
    tmp_path, capsys, family, is_said
):
    texts = [
        '[{"bbox_2d": [10, 20, 300, 400]}]',
        "at (12,30),(99,140)",
        "[1, 2, 3, 4]",
        "in 1, 2 or [3, 4] ways",
    ]
    rows = [
        {"image": save_picture(tmp_path / "a.jpg", 900, 900), "prompt": "where?", "response": text}
        for text in texts
    ]
    processor = make_processor(family)
    cache = build(tmp_path, rows, model=processor, quiet=False)
    assert capsys.readouterr().out.count("3 rows seem to hold boxes") == is_said
    for text, item in zip(texts, CachedDataset(cache), strict=True):
        assert text in processor.tokenizer.decode(item["input_ids"])
