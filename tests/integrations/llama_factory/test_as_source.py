"""A cache that the launcher has built gives what its files give."""

import json

import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader
from gpucache.cli import main
from tests.support import models
from tests.support.data import build, contents, only_cache
from tests.support.factory import DATASETS, TAGS, chats, pairs, write_run

pytest.importorskip("llamafactory")

TOOLS = [{"name": "weather", "description": "Of a town.", "parameters": {"type": "object", "properties": {}}}]
SHOWS_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def relist(folder, name, **changes):
    (folder / "dataset_info.json").write_text(json.dumps({name: {**DATASETS[name], **changes}}))


def assert_same_as_files(folder, config, data, loading=None, **options):
    assert main(["llamafactory", "train", str(config)]) == 0
    cache = only_cache(folder / "caches")
    options = {"exif": "ignore", **options}
    expected = contents(build(folder, data, out="from files", **options), **(loading or {}))
    for path in (*folder.glob("*.jpg"), *folder.glob("*.jsonl")):
        path.unlink()
    assert contents(build(folder, cache, out="from the cache", **options), **(loading or {})) == expected
    return expected


def test_tools_their_calls_and_a_system_prompt(tmp_path):
    call = json.dumps({"name": "weather", "arguments": {"town": "Oslo"}})
    turns = [("user", "Rain?"), ("function_call", call), ("observation", "dry"), ("assistant", "No.")]
    messages = [{"role": role, "content": text} for role, text in turns]
    rows = [{"messages": messages, "system": "Be brief.", "tools": json.dumps(TOOLS)}] * 2
    config = write_run(tmp_path, "text", "chat", rows, max_steps=1)
    tags = {**TAGS, "function_tag": "function_call", "observation_tag": "observation"}
    relist(tmp_path, "chat", columns={name: name for name in rows[0]}, tags=tags)
    tokenizer = models.tokenizer([], SHOWS_TOOLS)
    (ids, _, _), _ = assert_same_as_files(tmp_path, config, tmp_path / "chat.jsonl", model=tokenizer)
    assert all(word in tokenizer.decode(ids) for word in ("Of a town.", "Be brief.", "Oslo", "dry"))


def test_pairs(tmp_path):
    config = write_run(tmp_path, "qwen2", "pairs", pairs(tmp_path, 4), stage="dpo", max_steps=1)
    assert main(["llamafactory", "train", str(config)]) == 0
    cache = only_cache(tmp_path / "caches")
    ours, expected = (
        next(iter(GpuCachedLoader(build(tmp_path, data, out=out, exif="ignore"), batch_size=4, device="cpu")))
        for out, data in (("from the cache", cache), ("from files", tmp_path / "pairs.jsonl"))
    )
    assert len(ours["input_ids"]) == 8
    assert all(torch.equal(ours[key], expected[key]) for key in ("input_ids", "labels", "pixel_values"))


def test_questions(tmp_path):
    asked = chats(tmp_path, 4, [(56, 84)])
    rows = [{"instruction": row["messages"][0]["content"], "images": row["images"]} for row in asked]
    settings = {"do_train": False, "do_predict": True, "predict_with_generate": True, "max_new_tokens": 1}
    config = write_run(tmp_path, "qwen2", "questions", rows, eval_dataset="questions", **settings)
    config.write_text(config.read_text().replace("\ndataset: questions", ""))
    assert main(["llamafactory", "train", str(config)]) == 0
    cache = only_cache(tmp_path / "caches")
    ours, expected = (
        [item["input_ids"].tolist() for item in CachedDataset(built, prompts_only=True)]
        for built in (
            build(tmp_path, cache, out="from the cache", exif="ignore"),
            build(tmp_path, tmp_path / "questions.jsonl", out="from files", unanswered=True),
        )
    )
    assert len(ours) == 4
    assert ours == expected


@pytest.mark.parametrize("packing", [True, False])
def test_documents_come_whole_and_without_the_columns_that_it_did_not_learn(tmp_path, packing):
    texts = ["so a cat end " * 4000, "so short " * 20]
    rows = [{"text": text, "output": "unlearned"} for text in texts]
    settings = {"stage": "pt", "cutoff_len": 32, "packing": packing, "max_steps": 1}
    config = write_run(tmp_path, "text", "documents", rows, **settings)
    relist(tmp_path, "documents", columns={"prompt": "text", "response": "output"})
    assert_same_as_files(tmp_path, config, [{"text": text} for text in texts], {"max_length": 50})
