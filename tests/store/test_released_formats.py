"""Caches of each released format still open, whole. Never rebuild these: add a folder for a new format."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpucache import GpuCachedLoader
from gpucache.cli import main
from tests.support.data import contents
from tests.support.visualglm import MEAN, STD

FORMAT_1 = Path(__file__).with_name("format-1")
PAD, BOS, EOS, GMASK, START, IMAGE, END = range(256, 263)
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def chat(question, answer):
    context = [BOS, *b"user\n", *question, EOS, BOS, *b"assistant\n"]
    return [*context, *answer.encode(), EOS], [*[-100] * len(context), *answer.encode(), EOS]


def colours(pixels):
    """Of normalised pixels whose last axis is the channel."""
    return (np.asarray(pixels) * STD + MEAN) * 255


@pytest.mark.parametrize("recipe", ["chat", "visualglm", "seq2seq", "text"])
def test_every_command_reads_it(recipe):
    for command in (["verify", "--decode"], ["info"], ["show"]):
        limit = ["--max-length", "4"] if recipe == "text" and command[0] != "verify" else []
        assert main([*command, str(FORMAT_1 / recipe), *limit]) == 0


def test_chat_keeps_its_tokens_and_pictures(backend):
    turned, clear = ([START, *[IMAGE] * tokens, END] for tokens in (8, 4))
    assert [sample[:2] for sample in contents(FORMAT_1 / "chat")] == [
        chat([*turned, *b"What?"], "两色"),
        chat(b"Hi", "Hello"),
        chat([*clear, *b"or", *turned], "Both"),
    ]
    (batch,) = GpuCachedLoader(FORMAT_1 / "chat", batch_size=3, shuffle=False, device="cpu", backend=backend)
    assert batch["image_grid_thw"].tolist() == [[1, 8, 4], [1, 4, 4], [1, 8, 4]]
    patches = colours(batch["pixel_values"].view(80, 3, -1).mean(-1))
    np.testing.assert_allclose(patches, np.repeat([RED, BLUE, WHITE, RED, BLUE], 16, axis=0), atol=2)


def test_visualglm_keeps_its_tokens_and_picture():
    (batch,) = GpuCachedLoader(FORMAT_1 / "visualglm", batch_size=1, max_source_length=80, device="cpu")
    ids = [*b"<img>", *[PAD] * 32, *"</img>问：What?\n答：".encode(), GMASK, BOS, *"两色".encode(), EOS]
    assert batch["input_ids"].tolist() == [ids + [PAD] * (336 - len(ids))]
    np.testing.assert_allclose(colours(batch["image"][0, :, [0, -1], 0].T), [RED, BLUE], atol=2)


def test_text_recipes_keep_their_tokens():
    assert contents(FORMAT_1 / "seq2seq") == [([*b"Hi", EOS], [*b"Hello", EOS], [])]
    blocks = [ids for ids, _, _ in contents(FORMAT_1 / "text", max_length=4)]
    assert blocks == [[*b"abcd"], [*b"e", EOS, *b"fg"]]


def test_a_saved_position_still_resumes():
    loader = GpuCachedLoader(FORMAT_1 / "chat", batch_size=1, seed=7)
    epoch = [batch.sample_ids for batch in loader]
    loader.load_state_dict(json.loads((FORMAT_1 / "chat-state.json").read_text()))
    assert [batch.sample_ids for batch in loader] == epoch[1:]
