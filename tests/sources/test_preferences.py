"""Preference pairs in each project's layout, from the file to the sample."""

import json

import pytest

from gpucache import CachedDataset, DataError, OptionError, StaleCacheError
from gpucache.cli import main
from tests.support.data import build, write_jsonl
from tests.support.rows import PICTURES, chat, command, samples, save_pictures, write_table

ASK, GOOD, _, BAD = chat("Which?", "Good.", "", "Bad.")["messages"]
TEXTS = {"prompt": "Which?", "chosen": "Good.", "rejected": "Bad."}


def pair(prompt="user: Which?"):
    return f"{prompt}|assistant: ⟦Good.⟧ over {prompt}|assistant: ⟦Bad.⟧"


def as_sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


PICTURED, LATER = pair("user: <a.jpg>Which?"), pair("user: Which?|assistant: Bad.|user: Which?")
LAYOUTS = {
    "TRL's texts": (TEXTS, pair()),
    "TRL's messages": ({"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD], "images": ["a.jpg"]}, PICTURED),
    "TRL's implicit prompt": ({"chosen": [ASK, BAD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}, LATER),
    "UltraFeedback": (
        {"prompt": "Which?", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]}
        | {"score_chosen": 8.0, "score_rejected": 3.5},
        pair(),
    ),
    "LLaMA-Factory's ShareGPT": (
        {"conversations": list(map(as_sharegpt, [ASK, BAD, ASK]))}
        | {"chosen": as_sharegpt(GOOD), "rejected": as_sharegpt(BAD)},
        LATER,
    ),
    "LLaMA-Factory's Alpaca": (
        {"instruction": "Which?", "input": "", "chosen": "Good.", "rejected": "Bad.", "system": "Be."},
        pair("system: Be.|user: Which?"),
    ),
    "RLAIF-V": (
        {
            "image": "a.jpg",
            "question": "Which?",
            "chosen": "Good.",
            "rejected": "Bad.",
            "image_path": "x/1.jpg",
        },
        PICTURED,
    ),
    "ms-swift's answer": ({"messages": [ASK, BAD, ASK, GOOD], "rejected_response": "Bad."}, LATER),
    "ms-swift's messages": ({"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, pair()),
    "scores in words": ({**TEXTS, "score_chosen": "8,5", "score_rejected": "3 of 10"}, pair()),
    "numbers": (
        {"prompt": "Which?", "chosen": 4, "rejected": 5},
        pair().replace("Good.", "4").replace("Bad.", "5"),
    ),
}


@pytest.mark.parametrize("container", ["jsonl", "json", "csv", "parquet", "python"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_pair_in_every_container(tmp_path, layout, container):
    row, expected = LAYOUTS[layout]
    save_pictures(tmp_path)
    data = (
        iter([row] * 2) if container == "python" else write_table(tmp_path / f"pairs.{container}", [row] * 2)
    )
    assert samples(build(tmp_path, data, media_dir=tmp_path, max_rejected=0)) == [expected] * 2


def test_a_cache_of_pairs_is_a_source_and_stores_each_prompt_once(tmp_path):
    row = {**TEXTS, "image": PICTURES["a.jpg"], "prompt": "Which?" * 100, "id": 7}
    cache = build(tmp_path, iter([row]))
    assert 600 < json.loads((cache / "manifest.json").read_text())["tokens"] < 700
    again = build(tmp_path, cache, out="again")
    assert samples(again) == [pair("user: <a.jpg>" + row["prompt"])]
    assert CachedDataset(again).row(0).items() >= {"id": 7, "chosen": "Good.", "rejected": "Bad."}.items()


def test_an_edit_of_the_rejected_answer_alone_is_noticed(tmp_path):
    build(tmp_path, [TEXTS])
    with pytest.raises(StaleCacheError):
        build(tmp_path, [{**TEXTS, "rejected": "Worse."}])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**TEXTS, "rejected": ""}, "'rejected' is empty"),
        ({"chosen": [ASK, GOOD], "rejected": chat("What?", "Bad.")["messages"]}, "differ in a question"),
        ({"messages": [ASK, GOOD], "chosen": "Good.", "rejected": "Bad."}, "end in an answer"),
        ({**TEXTS, "image": "a.jpg", "rejected_images": ["b.jpg"]}, "share their images"),
        ({"prompt": "Which?", "response": "Good."}, "no rejected answer"),
    ],
)
def test_what_is_no_pair_is_rejected_with_its_reason(tmp_path, row, reason):
    save_pictures(tmp_path)
    cache = build(tmp_path, [TEXTS, row], max_rejected=1)
    assert samples(cache) == [pair()]
    assert reason in json.loads((cache / "rejected.jsonl").read_text())["reason"]


def test_a_pair_is_never_learned_as_an_ordinary_row(tmp_path):
    with pytest.raises(DataError, match="not of pairs"):
        build(tmp_path, [chat("Which?", "Good."), TEXTS], max_rejected=0)
    with pytest.raises(DataError, match="--ignore rejected"):
        build(tmp_path, [TEXTS], columns={"response": "chosen"})
    with pytest.raises(DataError, match="without a prompt"):
        build(tmp_path, [{"chosen": "The sky is blue.", "rejected": "The sky is green."}])
    for options in ({"recipe": "seq2seq"}, {"train_on": "all"}):
        with pytest.raises(OptionError, match="pairs"):
            build(tmp_path, [TEXTS], **options)
    alone = build(tmp_path, [TEXTS], columns={"response": "chosen"}, ignore=["rejected"], recipe="chat")
    assert samples(alone) == [pair().partition(" over ")[0]]


def test_the_summary_and_show_print_both_answers(tmp_path, capsys):
    assert command(write_jsonl(tmp_path / "pairs.jsonl", [TEXTS])) == 0
    summary, cache = capsys.readouterr().out, str(tmp_path / "cache")
    assert "ignored" not in summary
    assert main(["show", cache]) == 0
    for printed in (summary, capsys.readouterr().out):
        assert printed.count("Which?") == 1
        assert "(chosen) [[Good." in printed
        assert "(rejected) [[Bad." in printed
    for arguments in (["info"], ["verify", "--decode"], ["show", "--html", str(tmp_path / "page.html")]):
        assert main([*arguments, cache]) == 0
    assert "Bad." in (tmp_path / "page.html").read_text(encoding="utf-8")
