"""Batches of preference pairs, against the stock processor on both sides."""

import random

import pytest
import torch

from gpucache import CachedDataset, Collator, Decoder, GpuCachedLoader, Mixture, OptionError
from gpucache.decode.host_decoder import HostDecoder
from gpucache.recipes.byte_tokenizer import IMAGE
from tests.support import models
from tests.support.data import build
from tests.support.resuming import assert_resumes_at_every_step, ranks
from tests.support.stock import (
    RECIPES,
    SIZES,
    assert_same_batch,
    preference_pairs,
    stock_batch,
    stock_prompts,
    supervised_text,
)


def sides(pairs):
    return [
        {"messages": pair["prompt"] + pair[side], "images": pair["images"]}
        for side in ("chosen", "rejected")
        for pair in pairs
    ]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    return build(folder, preference_pairs(folder, 23, seed=0, sizes=[(56, 56)] * 99))


@pytest.mark.parametrize("family", [*RECIPES, "mistral3"])
def test_a_batch_is_the_chosen_rows_and_then_the_rejected(tmp_path, family, backend):
    processor, pairs = models.processor(family), preference_pairs(tmp_path, 5, seed=1, sizes=SIZES)
    dataset = CachedDataset(build(tmp_path, pairs, model=processor), processor=processor)
    (batch,) = GpuCachedLoader(dataset, batch_size=5, device="cpu", backend=backend)
    decode = Decoder(dataset, device="cpu", backend=backend)
    apart = decode(Collator(dataset)([dataset[number] for number in batch.sample_ids]))
    torch.testing.assert_close(dict(apart), dict(batch))
    assert apart.num_tokens == batch.num_tokens == (batch["labels"] != -100).sum()

    rows = sides([pairs[number] for number in batch.sample_ids])
    for labels, row in zip(batch.pop("labels"), rows, strict=True):
        learned = supervised_text(processor.tokenizer, labels).partition("<")[0]
        assert learned.strip() == row["messages"][-1]["content"][0]["text"]
    assert_same_batch(batch, stock_batch(processor, rows, tmp_path))


def test_images_are_decoded_once(cache, monkeypatch):
    decode, calls = HostDecoder.steps, []
    monkeypatch.setattr(HostDecoder, "steps", lambda *given: calls.append(1) or decode(*given))
    batches = list(GpuCachedLoader(cache, batch_size=4, device="cpu", backend="cpu"))
    assert 2 * len(calls) == sum(len(batch.get("image_grid_thw", ())) for batch in batches) > 0


def test_each_side_is_cut_and_a_pair_without_an_answer_is_left_out(tmp_path):
    rows = [{"prompt": "p" * n, "chosen": "c" * 2, "rejected": "r" * 9} for n in (1, 6, 7)]
    with pytest.warns(UserWarning, match="1 samples"):
        dataset = CachedDataset(build(tmp_path, rows), max_length=25)  # a prompt has 18 tokens more
    learned = [
        [int((item[f"{side}_labels"] != -100).sum()) for side in ("chosen", "rejected")] for item in dataset
    ]
    assert learned == [[3, 6], [1, 1]]


@pytest.mark.parametrize("order", [{}, {"group_by_length": True}], ids=str)
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 2), (3, 1), (4, 5)])
def test_ranks_have_equal_shapes_and_their_weights_give_the_mean_over_pairs(
    cache, world_size, batch_size, order
):
    for batches in zip(*ranks(cache, world_size, batch_size=batch_size, **order), strict=True):
        assert len({batch["input_ids"].shape for batch in batches}) == 1
        count = sum(len(batch.sample_ids) for batch in batches)
        for batch in batches:
            assert batch.loss_weight == pytest.approx(world_size * len(batch.sample_ids) / count)
            assert torch.equal(*batch["pixel_values"].chunk(2))
            assert (batch["input_ids"] == IMAGE).sum() * 4 == len(batch["pixel_values"])


def test_pairs_resume_and_mix_only_with_pairs(cache, chat_cache):
    mixture = Mixture([cache, CachedDataset(cache).select([3, 4])], weights=[2, 1])
    assert_resumes_at_every_step(mixture, random.Random(0), group_by_length=True)
    with pytest.raises(OptionError, match="cannot share a batch"):
        Mixture([cache, chat_cache])
    with pytest.raises(OptionError, match="pairs"):
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=4096)


def test_a_cache_of_pairs_gives_prompts_too(tmp_path):
    processor, pairs = models.processor("qwen2"), preference_pairs(tmp_path, 4, seed=1, sizes=SIZES)
    cache = build(tmp_path, pairs, model=processor)
    (batch,) = GpuCachedLoader(cache, batch_size=4, shuffle=False, device="cpu", prompts_only=True)
    assert_same_batch(batch, stock_prompts(processor, sides(pairs)[:4], tmp_path))


def test_the_slow_path_refuses_pairs(tmp_path):
    with pytest.raises(OptionError, match="slow path"):
        build(
            tmp_path, preference_pairs(tmp_path, 2, seed=1, sizes=SIZES), model=models.processor("onevision")
        )
