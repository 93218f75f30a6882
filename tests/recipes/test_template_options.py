"""Another chat template, and variables for one."""

import pytest

from gpucache import CachedDataset, ModelError, OptionError, StaleCacheError
from gpucache.cli import main
from tests.support.data import build, write_jsonl
from tests.support.small_templates import PLAIN, SWITCHED, TWO, labels
from tests.support.stock import supervised_text
from tests.support.templates import tokenizer_for


def test_another_template_and_its_options_are_part_of_the_cache(tmp_path):
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "other.jinja").write_text(SWITCHED)
    data, cache = write_jsonl(tmp_path / "train.jsonl", [{"messages": TWO[:2]}]), tmp_path / "cache"
    command = ["build", data, "--out", cache, "--model", tmp_path / "model", "--workers", 1]
    options = ["--chat-template", tmp_path / "other.jinja", "--template-option", "enable_thinking=false"]
    assert main([*map(str, command + options)]) == 0

    (item,) = CachedDataset(cache, processor=tokenizer)
    assert tokenizer.chat_template == PLAIN
    assert item["input_ids"].tolist() == tokenizer.apply_chat_template(
        TWO[:2], chat_template=SWITCHED, enable_thinking=False, return_dict=False
    )
    assert supervised_text(tokenizer, item["labels"]) == "Green.<|e|>"
    same = {"model": tokenizer, "chat_template": SWITCHED, "template_options": {"enable_thinking": False}}
    build(tmp_path, data, **same)
    for change in (
        {"chat_template": None},
        {"template_options": {"enable_thinking": True}},
        {"template_options": {}},
    ):
        with pytest.raises(StaleCacheError, match=next(iter(change))):
            build(tmp_path, data, **{**same, **change})


def test_a_row_may_have_template_variables_of_its_own(tmp_path):
    row = {"chat_template_kwargs": {"enable_thinking": False}}
    assert labels(tmp_path, SWITCHED, TWO[:2], row).endswith("assistant <think></think>⟦Green.<|e|>⟧")


@pytest.mark.parametrize(
    ("options", "error", "sign"),
    [
        ({"chat_template": "absent.jinja"}, OptionError, "absent.jinja cannot be read"),
        ({"chat_template": "{% for %}"}, ModelError, "cannot write a question and its answer"),
        ({"chat_template": "{{ messages[0].content }}"}, ModelError, "leaves the answer out"),
        ({"template_options": {"tokenize": True}}, OptionError, "tokenize"),
        ({"chat_template": PLAIN, "model": "bytes"}, OptionError, "has no chat template"),
        ({"chat_template": PLAIN, "recipe": "text"}, OptionError, "an option of chat"),
    ],
)
def test_a_template_or_an_option_that_cannot_work_is_refused(tmp_path, options, error, sign):
    with pytest.raises(error, match=sign):
        build(tmp_path, [{"messages": TWO}], **{"model": tokenizer_for(PLAIN), **options})
