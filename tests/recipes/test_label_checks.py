"""The checks of a build see wrong labels, and do not object to right ones."""

import pytest

from gpucache import ModelError
from gpucache.recipes.chat import answers
from gpucache.sources import messages as message_reading
from tests.support.data import build, rejections
from tests.support.small_templates import PLAIN, TWO, WITH_TOOLS, labels
from tests.support.templates import assistant, call, tokenizer_for, user


@pytest.mark.parametrize(
    ("shift", "sign"),
    [
        ({"start": 3}, "answer in turn 2 is not"),
        ({"start": -30}, "user's text in turn 1 is"),
        ({"end": -5}, "no stop"),
    ],
)
def test_every_row_is_checked_by_other_means(tmp_path, monkeypatch, shift, sign):
    find = answers.AnswerFinder.find

    def wrongly(self, example, text, places):
        for answer in find(self, example, text, places):
            is_spoiled = "Green" in text
            yield answer._replace(
                **{key: getattr(answer, key) + by * is_spoiled for key, by in shift.items()}
            )

    monkeypatch.setattr(answers.AnswerFinder, "find", wrongly)
    rows = [{"messages": TWO[2:]}] * 40 + [{"messages": TWO[:2]}]
    (rejection,) = rejections(build(tmp_path, rows, model=tokenizer_for(PLAIN)))
    assert rejection["row"] == 41
    assert sign in rejection["reason"]


def test_the_self_check_starts_from_the_row_and_not_from_our_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(message_reading, "read_calls", lambda calls: [call("Rome")])
    calling = {"messages": [user("Rain?"), assistant("", tool_calls=[call("Oslo")])]}
    with pytest.raises(ModelError, match=r"row 301: .*'Oslo.* where we have 'Rome"):
        build(tmp_path, [{"messages": TWO}] * 300 + [calling], model=tokenizer_for(WITH_TOOLS))


def test_the_self_check_sees_labels_that_go_wrong_after_the_encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "gpucache.recipes.encoders.template.without_slots", lambda spans, _: [(1, end) for _, end in spans]
    )
    with pytest.raises(ModelError, match=r"row 1: .*the user's text in turn 1 is supervised"):
        build(tmp_path, [{"messages": TWO[:2]}], model=tokenizer_for(PLAIN))


def test_the_self_check_does_not_object_to_rows_that_are_read_another_way(tmp_path):
    jinja = PLAIN.replace(
        "{{ m.content }}", "{{ '(' ~ m.thinking ~ ')' if m.thinking is defined }}{{ m.content }}"
    )
    plain = "<|s|>user Grass?<|e|><|s|>assistant ⟦Green.<|e|>⟧"
    assert labels(tmp_path, jinja, [TWO[0], assistant("Green.", thinking="")]) == plain
    assert (
        labels(tmp_path, jinja, [TWO[0], assistant("Green.", thinking="Hm.")], ignore=["thinking"]) == plain
    )
    assert labels(tmp_path, jinja, TWO[2:], {"other": TWO[:2]}, columns={"messages": "other"}) == plain
