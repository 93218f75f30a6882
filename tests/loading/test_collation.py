"""Fillers, dummies and reading ahead."""

import itertools

import pytest
import torch

from gpucache import CachedDataset, Collator, Decoder, GpuCachedLoader
from gpucache.loading.collation import Collation
from gpucache.loading.reading import Reader


def supervised(batch):
    return (batch["labels"][:, 1:] != -100).sum(dim=1).tolist()


def test_a_filler_beside_a_real_sample_has_no_labels(visualglm_cache):
    # Three samples on two ranks: the second has one, and a filler.
    (batch,) = GpuCachedLoader(visualglm_cache, batch_size=2, limit=3, shuffle=False, rank=1, world_size=2)
    real, filler = supervised(batch)
    assert batch.sample_ids == [2]
    assert real > 0
    assert filler == 0


def test_a_rank_with_only_a_filler_keeps_its_labels_and_has_no_weight(visualglm_cache):
    (batch,) = GpuCachedLoader(visualglm_cache, batch_size=2, limit=1, rank=1, world_size=2)
    assert batch.sample_ids == []
    assert batch.loss_weight == 0
    assert supervised(batch)[0] > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_collator_adds_a_dummy_image_only_among_several_ranks(chat_cache, monkeypatch, ranks):
    dataset = CachedDataset(chat_cache)
    items = [item for item in dataset if not item["images"]][:3]
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    decoder = Decoder(dataset, device="cpu")
    batch = decoder(Collator(dataset)(items))
    decoder.close()
    assert ("pixel_values" in batch) == (ranks == 2)
    assert batch["attention_mask"].sum(dim=1).tolist() == [len(item["input_ids"]) for item in items]
    assert supervised(batch) == [(item["labels"] != -100).sum() for item in items]
    if ranks == 2:
        image_tokens = batch["input_ids"] == 261
        assert image_tokens.sum() == batch["image_grid_thw"].prod() // 4
        assert not batch["attention_mask"][image_tokens].any()


def test_bytes_are_asked_for_before_the_step_that_needs_them(visualglm_cache, monkeypatch):
    asked = set()
    source = CachedDataset(visualglm_cache).source
    monkeypatch.setattr(
        source.whole.cache.images, "read_ahead", lambda ranges: asked.update(ranges["offset"])
    )
    reader = Reader(source, batch_size=2)
    ahead = [len(asked) - 2 * steps for steps, _ in enumerate(reader.read_from(reader.plan.start(0)), 1)]
    assert ahead[0] == 0  # the first batch waits for no other
    assert min(ahead[1:-1]) >= 2
    assert len(asked) == 26


def test_any_error_in_collating_comes_after_the_steps_before_it(visualglm_cache, monkeypatch):
    of_step, steps = Collation.of_step, itertools.count()

    def fails_at_the_seventh(*arguments):
        if next(steps) == 6:
            raise KeyError("as a user's recipe might")
        return of_step(*arguments)

    monkeypatch.setattr(Collation, "of_step", fails_at_the_seventh)
    batches = iter(GpuCachedLoader(visualglm_cache, batch_size=1, shuffle=False, device="cpu"))
    assert [next(batches).sample_ids for _ in range(6)] == [[number] for number in range(6)]
    with pytest.raises(KeyError, match="recipe"):
        next(batches)


def test_drop_last_drops_only_the_packs_that_fill_no_step(chat_cache):
    options = {"pack": True, "max_length": 400, "batch_size": 7}
    *whole_steps, last = GpuCachedLoader(chat_cache, **options)
    loader = GpuCachedLoader(chat_cache, drop_last=True, **options)
    assert len(last["input_ids"]) < 7
    assert len(loader) == len(whole_steps)
    for batch, expected in zip(loader, whole_steps, strict=True):
        assert torch.equal(batch["input_ids"], expected["input_ids"])
