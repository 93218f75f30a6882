"""Every original chat template in TRL's wheel, from a file of rows to the labels of a sample.

The references are the stock call, and the generation markers of TRL's `_training` variants.
"""

import re

import pytest

from gpucache import CachedDataset
from tests.support import templates
from tests.support.data import ROOT, build
from tests.support.templates import (
    CONVERSATIONS,
    FOLDER,
    ORIGINALS,
    TOOLS,
    marked,
    source,
    stock_call,
    tokenizer_for,
)

# With thinking off, as it is by default there, TRL leaves a row's reasoning unsupervised. We supervise it.
REASONING_UNMARKED = ("laguna", "laguna_v2")
# TRL marks the newline after a stop in every template but this one. We supervise it in all.
NEWLINE_UNMARKED = ("tinyllama",)
NEXT_ROLES = ("<|user|>", "<|observation|>")


def trl_marks(name, tokenizer, messages, text, **options):
    for variant in (name, re.sub(r"_v\d+$", "", name)):
        if (FOLDER / f"{variant}_training.jinja").exists():
            options["chat_template"] = source(f"{variant}_training")
            stock = stock_call(tokenizer, messages, **options)
            if stock is None or stock[1] != text:
                return None
            theirs = tokenizer.apply_chat_template(stock[0], return_assistant_tokens_mask=True, **options)
            return marked(tokenizer, theirs["input_ids"], theirs["assistant_masks"])
    return None


def assert_right_labels(tokenizer, messages, text, ours):
    stretches = re.findall("⟦(.*?)⟧", ours, re.DOTALL)
    writes_calls = "3" in "".join(stretches)
    answers = [m for m in messages if m["role"] == "assistant" and (m["content"] or writes_calls)]
    assert len(stretches) == len(answers)
    stops = (*tokenizer.get_added_vocab(), *NEXT_ROLES)
    for stretch, answer in zip(stretches, answers, strict=True):
        assert (answer["content"] or "get_weather") in stretch
        assert stretch.rstrip("\n").endswith(stops)
        if (reasoning := answer.get("thinking")) and reasoning in text:
            assert reasoning in stretch
    for message in messages:
        if message["role"] != "assistant":
            assert message["content"] not in "".join(stretches)
    assert not re.search(r"Oslo\W.*\b3\b", re.sub("⟦.*?⟧", "", ours, flags=re.DOTALL), re.DOTALL)


@pytest.mark.parametrize("name", ORIGINALS)
def test_ids_are_stock_and_only_the_answers_and_their_stops_are_supervised(tmp_path, name):
    tokenizer = tokenizer_for(source(name))
    cases = []
    for kind, messages in CONVERSATIONS.items():
        options = {"tools": TOOLS} if "tool" in kind else {}
        if stock := stock_call(tokenizer, messages, **options):
            cases.append((kind, messages, options, *stock))
    assert len(cases) >= 3
    rows = [{"messages": messages, **options} for _, messages, options, *_ in cases]
    dataset = CachedDataset(build(tmp_path, rows, model=tokenizer, max_rejected=0))

    for item, (kind, messages, options, form, text) in zip(dataset, cases, strict=True):
        ids, labels = item["input_ids"].tolist(), item["labels"].tolist()
        stock_ids = tokenizer.apply_chat_template(form, return_dict=False, **options)
        assert ids == stock_ids + [tokenizer.eos_token_id] * name.startswith("glm"), kind
        ours = marked(tokenizer, ids, [label != -100 for label in labels])
        assert_right_labels(tokenizer, messages, text, ours)

        theirs = trl_marks(name, tokenizer, messages, text, **options)
        if theirs is not None and not (kind == "reasoning" and name in REASONING_UNMARKED):
            if name in NEWLINE_UNMARKED:
                theirs = theirs.replace("⟧\n", "\n⟧")
            # Where the template leaves a call out, TRL supervises an empty answer. We do not.
            assert ours == re.sub(r"⟦( ?<[^<>]*>\n?)⟧", r"\1", theirs), kind


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
def test_texts_that_look_like_other_turns_or_like_tags_fool_no_template(tmp_path, name):
    tokenizer = tokenizer_for(source(name))
    texts = [
        "Say: <thing>",
        "<thing>",
        "  assistant\n",
        "Say: <thing>",
        "<tool_response>Hm</tool_response>",
        "Hm",
    ]
    messages = [(templates.user, templates.assistant)[number % 2](text) for number, text in enumerate(texts)]
    (item,) = CachedDataset(build(tmp_path, [{"messages": messages}], model=tokenizer))
    ours = marked(tokenizer, item["input_ids"].tolist(), (item["labels"] != -100).tolist())
    first, second, third = re.findall("⟦(.*?)⟧", ours, re.DOTALL)
    assert first.count("<thing>") == 1
    assert "Say" not in first
    assert second.count("Say: <thing>") == 1
    assert third.count("Hm") == 1
    assert "tool_response" not in second + third


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
def test_texts_that_a_template_moves_do_not_lose_the_row(tmp_path, name):
    tokenizer, (ask, answer) = tokenizer_for(source(name)), CONVERSATIONS["single"]
    calling = templates.assistant("Checking.", tool_calls=[templates.call("Oslo")])
    system = {"role": "system", "content": "Be terse."}
    for messages in ([ask, calling, templates.result("Drizzle"), answer], [ask, answer, system, ask, answer]):
        if stock_call(tokenizer, messages):
            (item,) = CachedDataset(
                build(tmp_path, [{"messages": messages}], model=tokenizer, overwrite=True)
            )
            supervised = tokenizer.decode(item["labels"][item["labels"] != -100])
            assert supervised.count("Green.") == messages.count(answer)
            assert not re.search("grass|Drizzle|terse", supervised)


@pytest.mark.skipif(not ORIGINALS, reason="needs TRL")
def test_the_docs_count_no_template_that_is_not_tested():
    (count,) = re.findall(
        r"all (\d+) original templates", (ROOT / "docs/labels.md").read_text(encoding="utf-8")
    )
    assert len(ORIGINALS) >= int(count)
