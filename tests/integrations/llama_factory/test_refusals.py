"""Options and releases of LLaMA-Factory that cannot be honoured."""

import pytest

from gpucache.cli import main
from tests.support.factory import chats, pairs, write_run

pytest.importorskip("llamafactory")


@pytest.mark.parametrize(
    "option",
    [
        "streaming=true",
        "tokenized_path=x",
        "stage=kto",
        "train_on_prompt=true",
        "template=qwen",
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tmp_path, capsys, option):
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 2, [(56, 56)]), max_steps=1)
    assert main(["llamafactory", "train", str(config), option]) == 2
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_an_older_release_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.9.4")
    assert main(["llamafactory", "train", "a.yaml"]) == 2
    assert "0.9.4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {"packing": True}), ("qwen2", {"stage": "dpo"}), ("text", {"stage": "pt"})],
)
def test_a_newer_release_is_tried_with_a_warning(tmp_path, monkeypatch, steps, family, settings):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.10.0")
    if family == "text":
        data = "documents", [{"text": f"so {number} end " * 9} for number in range(20)]
    elif "stage" in settings:
        data = "pairs", pairs(tmp_path, 4)
    else:
        data = "chat", chats(tmp_path, 12, [(56, 84), (300, 200)])
    config = write_run(
        tmp_path, family, *data, max_steps=1, cutoff_len=32 if family == "text" else 400, **settings
    )
    with pytest.warns(UserWarning, match=r"not been tested with LLaMA-Factory 0\.10\.0"):
        assert main(["llamafactory", "train", str(config)]) == 0
    assert len(steps) == 1


@pytest.mark.parametrize("change", ["a hook is gone", "pictures are resized otherwise"])
def test_a_newer_release_that_differs_is_refused(tmp_path, monkeypatch, capsys, steps, change):
    monkeypatch.setattr("llamafactory.extras.env.VERSION", "0.10.0")
    if change == "a hook is gone":
        monkeypatch.delattr("llamafactory.train.sft.workflow.SFTDataCollatorWith4DAttentionMask")
    else:
        resize = "llamafactory.data.mm_plugin.Qwen2VLPlugin._preprocess_image"
        monkeypatch.setattr(resize, lambda self, image, **_: image.resize((140, 140)))
    config = write_run(tmp_path, "qwen2", "chat", chats(tmp_path, 4, [(56, 84)]), max_steps=1)
    assert main(["llamafactory", "train", str(config)]) == 2
    reason = "lacks a name" if change == "a hook is gone" else "other tokens"
    assert reason in capsys.readouterr().err.splitlines()[-1]
    assert not steps
