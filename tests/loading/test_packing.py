"""Packed rows, filler rows and dummy images must not change what a real token computes."""

import functools
import json
import re

import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader, OptionError
from gpucache.recipes.tasks.packable import PACKABLE
from tests.support import models
from tests.support.data import ROOT, build, chat_rows
from tests.support.flash_attention import use_flash_attention
from tests.support.stock import conversations

# Each type with a vision tower that may be packed, and the family whose processor it has.
VISION = {
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2.5",
    "qwen3_vl": "qwen3",
    "idefics3": "smolvlm",
    **{name: name for name in ("smolvlm", "llava", "gemma3", "gemma4", "glm4v", "glm46v", "internvl")},
    **{name: name for name in ("llava_next", "mistral3")},
}
TEXT = sorted(PACKABLE - VISION.keys())


def cache_and_model(folder, model_type, rows, **text):
    """As for a user, the processor is an object that has been loaded from the model's folder."""
    family = VISION[model_type]
    processor, model = models.processor(family), models.model(family, model_type, **text)
    assert model.config.model_type == model_type
    model.config.save_pretrained(folder / "model")
    processor.tokenizer.name_or_path = str(folder / "model")
    return functools.partial(CachedDataset, build(folder, rows, model=processor), processor=processor), model


@torch.no_grad()
def worst_difference(
    model, opened, spoil=lambda batch: batch, before_batches=lambda: None, max_length=None, **options
):
    """Between each sample's logits in its batch, and its logits alone."""
    dataset, worst = opened(), 0.0
    alone = [
        model(**batch).logits[0]
        for batch in GpuCachedLoader(dataset, batch_size=1, shuffle=False, device="cpu")
    ]
    before_batches()
    for batch in GpuCachedLoader(
        opened(max_length=max_length), **{"batch_size": 2, "device": "cpu", **options}
    ):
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


def without_masks(batch):
    return {key: value for key, value in batch.items() if key != "attention_mask"}


@pytest.mark.filterwarnings("error:pack=True")
@pytest.mark.parametrize("model_type", VISION)
def test_packed_logits_equal_unpacked_on_vision_models(tmp_path, model_type):
    opened, model = cache_and_model(tmp_path, model_type, conversations(tmp_path, 10, seed=0, sizes=[]))
    options = {"pack": True, "max_length": 700}
    assert worst_difference(model, opened, **options) < 1e-3
    assert worst_difference(model, opened, with_a_mask, **options) > 1e-2


@pytest.mark.parametrize("model_type", VISION)
def test_packed_logits_equal_unpacked_on_vision_models_with_a_cache_of_text(tmp_path, model_type):
    model, tokenizer = models.model(VISION[model_type], model_type), models.tokenizer()
    model.config.save_pretrained(tmp_path / "model")
    tokenizer.name_or_path = str(tmp_path / "model")
    cache = build(tmp_path, [{**row, "images": []} for row in chat_rows(tmp_path, 9)], model=tokenizer)
    assert worst_difference(model, functools.partial(CachedDataset, cache), pack=True, max_length=300) < 1e-3


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4"])
def test_gemmas_packs_are_exact_only_with_their_masks_which_eager_attention_takes_too(tmp_path, model_type):
    opened, model = cache_and_model(tmp_path, model_type, conversations(tmp_path, 8, seed=0, sizes=[]))
    model.set_attn_implementation("eager")
    options = {"pack": True, "max_length": 900}
    assert worst_difference(model, opened, lambda batch: batch.to("cpu", torch.float32), **options) < 1e-3
    assert worst_difference(model, opened, without_masks, **options) > 1e-2


def test_a_gemma_4_whose_image_tokens_do_not_see_ahead_needs_no_masks(tmp_path):
    rows = conversations(tmp_path, 6, seed=0, sizes=[])
    opened, model = cache_and_model(tmp_path, "gemma4", rows, use_bidirectional_attention=None)
    assert worst_difference(model, opened, pack=True, max_length=900) < 1e-3
    assert "attention_mask" not in next(
        iter(GpuCachedLoader(opened(max_length=900), batch_size=1, pack=True))
    )


@pytest.mark.parametrize("model_type", [name for name in VISION if "gemma" not in name])  # which refuse it
@pytest.mark.parametrize("packs", [1, 2])
def test_packed_logits_equal_unpacked_under_flash_attention(tmp_path, monkeypatch, model_type, packs):
    opened, model = cache_and_model(tmp_path, model_type, conversations(tmp_path, 6, seed=0, sizes=[]))
    options = {"pack": True, "max_length": 500, "batch_size": packs}
    difference = worst_difference(
        model, opened, before_batches=lambda: use_flash_attention(model, monkeypatch), **options
    )
    assert difference < 1e-3


@pytest.mark.parametrize("model_type", TEXT)
def test_packed_logits_equal_unpacked_on_every_text_model_that_is_allowed(tmp_path, model_type):
    rows = [{**row, "images": []} for row in chat_rows(tmp_path, 9)]
    opened = functools.partial(CachedDataset, build(tmp_path, rows, model=models.tokenizer()))
    model, options = models.text_model(model_type), {"pack": True, "max_length": 300}
    assert worst_difference(model, opened, **options) < 1e-3
    assert worst_difference(model, opened, with_a_mask, **options) > 1e-3


@pytest.mark.parametrize("model_type", VISION)
@pytest.mark.parametrize("options", [{}, {"pack": True, "max_length": 200}])
def test_a_dummy_image_is_unseen_by_real_tokens(tmp_path, model_type, options):
    rows = [
        {"messages": row["messages"][:2], "images": row["images"][: number == 0]}
        for number, row in enumerate(chat_rows(tmp_path, 9))
    ]
    opened, model = cache_and_model(tmp_path, model_type, rows)
    ranks = {"rank": 1, "world_size": 2, "pack": bool(options)}
    loader = GpuCachedLoader(opened(max_length=options.get("max_length")), batch_size=2, **ranks)
    assert all("pixel_values" in batch for batch in loader)
    assert worst_difference(model, opened, **{**ranks, **options}) < 1e-3


def test_the_manual_lists_the_types_that_may_be_packed():
    lines = re.findall(
        r"^\| (?:Text|Vision).*", (ROOT / "docs/distributed.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert set(re.findall(r"`(\w+)`", "".join(lines))) == PACKABLE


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


@pytest.mark.parametrize(
    ("config", "named", "as_object"),
    [
        ({"model_type": "mamba"}, "mamba", False),
        ({"model_type": "qwen3_5"}, "qwen3_5", True),
        ({"model_type": "llava", "text_config": {"model_type": "bloom"}}, "bloom", True),
    ],
)
def test_packing_is_refused_where_it_is_not_safe(tmp_path, config, named, as_object):
    tokenizer = models.tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    tokenizer.name_or_path = str(tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    cache = build(
        tmp_path, [{"prompt": "a", "response": "b"}], model=tokenizer if as_object else tmp_path / "model"
    )
    with pytest.raises(OptionError, match=named):
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=99)


def test_the_processor_of_the_run_tells_the_type_that_the_cache_lacks(tmp_path):
    tokenizer = models.tokenizer()
    cache = build(tmp_path, [{"prompt": "a", "response": "b"}], model=tokenizer)
    with pytest.warns(UserWarning, match="type is not known"):
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=99)
    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    tokenizer.name_or_path = str(tmp_path)
    with pytest.raises(OptionError, match="bloom"):
        GpuCachedLoader(cache, batch_size=1, pack=True, max_length=99, processor=tokenizer)


def test_an_unknown_model_that_may_be_qwen_3_5_gets_the_boundaries_that_make_it_raise(tmp_path):
    rows = [{**row, "images": []} for row in chat_rows(tmp_path, 9)]
    opened = functools.partial(CachedDataset, build(tmp_path, rows, model=models.processor("qwen3")))
    with pytest.warns(UserWarning, match="type is not known"):
        batch = next(iter(GpuCachedLoader(opened(max_length=300), batch_size=1, pack=True)))
    recurrent = models.text_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    del batch["mm_token_type_ids"]
    with pytest.raises((ValueError, RuntimeError, ImportError), match=r"(?i)pack|cu_seqlens"):
        recurrent(**batch)
    assert worst_difference(models.model("qwen3"), opened, pack=True, max_length=300, batch_size=1) < 1e-3


def test_packing_is_refused_without_what_it_takes_to_be_exact(tmp_path):
    rows = conversations(tmp_path, 2, seed=0, sizes=[])
    gemma = build(tmp_path, rows, model=models.processor("gemma3"))
    with pytest.raises(OptionError, match="configuration"):
        GpuCachedLoader(gemma, batch_size=1, pack=True, max_length=999)
    # The general path has no positions for M-RoPE.
    odd = models.processor("qwen2", resample=0)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2_vl"}')
    odd.tokenizer.name_or_path = str(tmp_path)
    with pytest.raises(OptionError, match="qwen2_vl"):
        GpuCachedLoader(build(tmp_path, rows, out="odd", model=odd), batch_size=1, pack=True, max_length=999)
