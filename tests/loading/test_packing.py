"""Packed rows, filler rows and dummy images must not change what a real token computes."""

import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader, OptionError
from gpucache.recipes.tasks.packing import PACKABLE
from tests.support import models
from tests.support.data import build, chat_rows
from tests.support.flash_attention import use_flash_attention
from tests.support.stock import conversations

VISION = {
    "qwen2": "qwen2_vl",
    "qwen2.5": "qwen2_5_vl",
    "qwen3": "qwen3_vl",
    "smolvlm": "idefics3",
    "llava": "llava",
}
TEXT = sorted(PACKABLE - {*VISION.values(), "smolvlm"})


@torch.no_grad()
def worst_difference(model, cache, spoil=lambda batch: batch, before_batches=lambda: None, **options):
    """Between each sample's logits in its batch, and its logits alone."""
    dataset, worst = CachedDataset(cache), 0.0
    alone = [
        model(**batch).logits[0]
        for batch in GpuCachedLoader(cache, batch_size=1, shuffle=False, device="cpu")
    ]
    before_batches()
    for batch in GpuCachedLoader(cache, **{"batch_size": 2, "device": "cpu", **options}):
        logits, start = model(**spoil(batch)).logits.flatten(0, 1), 0
        for sample in batch.sample_ids:
            ids, labels = (torch.from_numpy(dataset[sample][key]) for key in ("input_ids", "labels"))
            while not torch.equal(batch["input_ids"].flatten()[start : start + len(ids)], ids):
                start += 1  # past padding and dummies
                assert start < len(logits)
            own = slice(start, start + len(ids))
            assert batch["labels"].flatten()[own].tolist() == [-100, *labels[1:].tolist()]
            worst, start = max(worst, (logits[own] - alone[sample][: len(ids)]).abs().max()), own.stop
    return worst


def with_a_mask(batch):
    return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}


@pytest.mark.parametrize("family", VISION)
def test_packed_logits_equal_unpacked_on_vision_models(tmp_path, family):
    cache = build(tmp_path, conversations(tmp_path, 10, seed=0, sizes=[]), model=models.processor(family))
    model, options = models.model(family), {"pack": True, "max_length": 600}
    assert (
        worst_difference(model, cache, **options)
        < 1e-3
        < worst_difference(model, cache, with_a_mask, **options)
    )


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("packs", [1, 2])
def test_packed_logits_equal_unpacked_under_flash_attention(tmp_path, monkeypatch, family, packs):
    cache = build(tmp_path, conversations(tmp_path, 6, seed=0, sizes=[]), model=models.processor(family))
    model, options = models.model(family), {"pack": True, "max_length": 500, "batch_size": packs}
    difference = worst_difference(
        model, cache, before_batches=lambda: use_flash_attention(model, monkeypatch), **options
    )
    assert difference < 1e-3


@pytest.mark.parametrize("model_type", TEXT)
def test_packed_logits_equal_unpacked_on_every_text_model_that_is_allowed(tmp_path, model_type):
    rows = [{**row, "images": []} for row in chat_rows(tmp_path, 9)]
    cache, model = build(tmp_path, rows, model=models.tokenizer()), models.text_model(model_type)
    options = {"pack": True, "max_length": 300}
    assert (
        worst_difference(model, cache, **options)
        < 1e-3
        < worst_difference(model, cache, with_a_mask, **options)
    )


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("options", [{}, {"pack": True, "max_length": 130}])
def test_a_dummy_image_is_unseen_by_real_tokens(tmp_path, family, options):
    rows = chat_rows(tmp_path, 9)
    rows = [
        {"messages": row["messages"][:2], "images": row["images"][: number == 0]}
        for number, row in enumerate(rows)
    ]
    cache, ranks = (
        build(tmp_path, rows, model=models.processor(family)),
        {"rank": 1, "world_size": 2, **options},
    )
    assert all("pixel_values" in batch for batch in GpuCachedLoader(cache, batch_size=2, **ranks))
    assert worst_difference(models.model(family), cache, **ranks) < 1e-3


def test_packs_of_several_rows_carry_their_boundaries_for_flash_attention(chat_cache):
    batch = next(iter(GpuCachedLoader(chat_cache, batch_size=3, pack=True, max_length=400)))
    starts = (batch["position_ids"][0].flatten() == 0).nonzero().flatten().tolist()
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [*starts, 1200]
    assert batch["max_length_q"] == batch["cu_seq_lens_q"].diff().max()


def test_no_label_crosses_a_boundary_even_when_everything_is_supervised(tmp_path):
    cache = build(tmp_path, chat_rows(tmp_path, 9), train_on="all")
    (batch,) = GpuCachedLoader(cache, batch_size=9, pack=True, max_length=600)
    assert (batch["labels"][batch["position_ids"][0] == 0] == -100).all()
    assert batch.num_tokens == (batch["labels"] != -100).sum()


def test_packing_is_refused_where_it_is_not_safe(tmp_path):
    models.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "mamba"}')
    cache = build(tmp_path, [{"prompt": "a", "response": "b"}], model=tmp_path / "model")
    with pytest.raises(OptionError, match="mamba"):
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=99)
