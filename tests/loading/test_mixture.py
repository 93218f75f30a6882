import collections
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, random_split

from gpucache import CachedDataset, Collator, Decoder, GpuCachedLoader, Mixture, ModelError, OptionError
from gpucache.plan.population import Shuffle
from tests.support import models
from tests.support.data import build, chat_rows
from tests.support.resuming import assert_resumes_at_every_step, epochs, ranks
from tests.support.stock import conversations, stock_batch

pytestmark = pytest.mark.filterwarnings("ignore:.*type is not known")


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    rows = [{"prompt": "p" * (n % 40 + 1), "response": str(n), "number": n} for n in range(700)]
    return build(tmp_path_factory.mktemp("texts"), rows, recipe="chat")


@given(
    parts=st.lists(st.tuples(st.integers(5, 700), st.integers(0, 9)), min_size=1, max_size=5),
    samples=st.integers(50, 2600),
    seed=st.none() | st.integers(0, 9),
)
def test_counts_are_exact_and_nothing_repeats_before_its_whole_part(texts, parts, samples, seed):
    sizes, weights = zip(*parts, strict=True)
    weights = weights if any(weights) else [1] * len(parts)
    mixture = Mixture([CachedDataset(texts, limit=size) for size in sizes], weights=weights, samples=samples)
    drawn = [mixture.source.draw(epoch, np.arange(samples), Shuffle(seed)) for epoch in range(3)]
    counts = np.array([np.bincount(ids // 700, minlength=len(parts)) for ids in drawn])
    assert (counts == counts[0]).all()
    assert np.abs(counts[0] - samples * np.array(weights) / sum(weights)).max() < 1
    stream = np.concatenate(drawn)
    for number, size in enumerate(sizes):
        own = (stream[stream // 700 == number] % 700).tolist()
        laps = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(lap)) == len(lap) and max(lap) < size for lap in laps)
    some = np.random.default_rng(0).integers(0, samples, 20)
    assert mixture.source.draw(1, some, Shuffle(seed)).tolist() == drawn[1][some].tolist()


def test_the_order_is_pinned_and_each_lap_and_part_has_its_own(texts):
    part = CachedDataset(texts, limit=6)
    first, second = epochs(Mixture([part, part], weights=[0.7, 0.3], samples=10), 2)
    assert first == [3, 700, 0, 2, 5, 4, 705, 704, 1, 0]  # saved positions depend on it
    assert sum(sample_id < 700 for sample_id in second) == 7
    (both,) = epochs(Mixture([part, part], samples=24), 1)
    laps = [
        [n % 700 for n in both if n // 700 == part][start : start + 6] for part in (0, 1) for start in (0, 6)
    ]
    assert len(set(map(tuple, laps))) == 4


def test_unshuffled_parts_follow_one_another_unless_they_have_weights(texts):
    parts = [CachedDataset(texts, limit=3)] * 2
    assert epochs(Mixture(parts), 1, shuffle=False) == [[0, 1, 2, 700, 701, 702]]
    assert epochs(Mixture(parts, weights=[1, 1]), 1, shuffle=False) == [[0, 700, 1, 701, 2, 702]]


@pytest.mark.parametrize("order", [{}, {"group_by_length": True}, {"pack": True}], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_a_mixture_resumes_at_every_step_on_any_ranks(texts, chat_cache, seed, order):
    rng = random.Random(seed)
    parts = [CachedDataset(texts, max_length=300).select(range(9)), CachedDataset(chat_cache, max_length=400)]
    mixture = Mixture(parts, weights=[rng.random(), rng.random()], samples=45)
    assert_resumes_at_every_step(mixture, rng, seed=seed, **order)


def test_a_position_is_refused_by_another_mixture(texts):
    a, b = CachedDataset(texts, limit=10), CachedDataset(texts, limit=20)
    state = GpuCachedLoader(Mixture([a, b], weights=[1, 1]), batch_size=2).state_dict()
    for other in (Mixture([a, b], weights=[1, 2]), Mixture([b, a], weights=[1, 1]), a):
        with pytest.raises(OptionError):
            GpuCachedLoader(other, batch_size=2).load_state_dict(state)


@pytest.mark.parametrize("family", ["qwen2", "smolvlm", "mistral3"])
def test_a_batch_across_parts_is_the_stock_processors(tmp_path, backend, family):
    processor = models.processor(family)
    rows = conversations(tmp_path, 5, seed=0, sizes=[(60 + 9 * n, 90) for n in range(30)])
    rows = [rows[4], *rows[:4]]  # the first has no image
    caches = [
        build(tmp_path, some, out=f"cache-{len(some)}-{number}", model=processor)
        for number, some in enumerate((rows[:1], rows[1:3], rows[3:]))
    ]
    mixture = pickle.loads(pickle.dumps(Mixture(caches)))
    (batch,) = GpuCachedLoader(mixture, batch_size=5, device="cpu", backend=backend, processor=processor)
    theirs = stock_batch(processor, [rows[sample_id] for sample_id in batch.sample_ids], tmp_path)
    assert batch.sample_ids != sorted(batch.sample_ids)
    assert torch.equal(batch["input_ids"], theirs["input_ids"])
    assert (batch["pixel_values"] - theirs["pixel_values"]).abs().mean() < 0.01
    assert [mixture.row(sample_id)["__row__"] for sample_id in range(5)] == [1, 1, 2, 1, 2]


def test_packs_hold_several_parts_and_a_rank_of_text_gets_a_dummy(texts, chat_cache, tmp_path):
    blocks = CachedDataset(build(tmp_path, [{"text": "word " * 200}]), max_length=100)
    parts = [CachedDataset(texts, max_length=64, limit=40), CachedDataset(chat_cache, max_length=512), blocks]
    batches = list(GpuCachedLoader(Mixture(parts), batch_size=1, pack=True, device="cpu"))
    assert {batch["input_ids"].shape[1] for batch in batches} == {512}
    parts_of_packs = [set(np.searchsorted([700, 761], batch.sample_ids, "right")) for batch in batches]
    assert {part for of_pack in parts_of_packs if len(of_pack) > 1 for part in of_pack} == {0, 1, 2}
    assert all("pixel_values" in batch for batch in itertools.chain(*ranks(Mixture(parts), 2, batch_size=4)))


def test_parts_for_different_models_are_refused(tmp_path, chat_cache):
    rows, usual = chat_rows(tmp_path, 6), models.processor("qwen2")
    ours = build(tmp_path, rows, out="ours", model=usual)
    others = {
        "the tokenizer": chat_cache,
        "the chat template": build(tmp_path, rows, out="a", model=usual, chat_template="." + models.CHATML),
        "patch": build(tmp_path, rows, out="b", model=models.processor("qwen3")),
    }
    for difference, other in others.items():
        with pytest.raises(ModelError, match=f"different models.*{difference}"):
            Mixture([ours, other])
    assert len(Mixture([ours, CachedDataset(ours, max_pixels=56 * 56)])) == 12
    with pytest.raises(OptionError, match="cannot share a batch"):
        Mixture([chat_cache, build(tmp_path, [{"prompt": "p", "response": "r"}], recipe="seq2seq")])


@pytest.mark.parametrize(
    "options",
    [
        *({"weights": each} for each in ([1], [1, -1], [0, 0], [1, float("nan")], ["1", "2"], [1, 1e-9])),
        {"samples": 0},
    ],
    ids=str,
)
def test_wrong_weights_and_sizes_are_refused(texts, options):
    with pytest.raises(OptionError, match=next(iter(options)).removesuffix("s")):
        Mixture([texts, texts], **options)


def test_torchs_views_give_the_samples_that_they_index(texts, chat_cache):
    joined = ConcatDataset([Subset(CachedDataset(texts), [5, -1, 5]), CachedDataset(chat_cache)])
    view, _ = random_split(joined, [50, 14], torch.Generator().manual_seed(0))
    loader = GpuCachedLoader(view, batch_size=1, shuffle=False, device="cpu")
    collate, decode = Collator(view), Decoder(view, device="cpu")
    for number, batch in enumerate(loader):
        torch.testing.assert_close(dict(batch), dict(decode(collate([view[number]]))))
    assert len(loader) == 50
    assert collections.Counter(epochs(joined, 1)[0])[5] == 2


def test_anything_else_is_told_the_way(texts):
    class Changed(Subset):
        pass

    dataset = CachedDataset(texts)
    for other in (Changed(dataset, [0]), [dataset, dataset], ConcatDataset([dataset, [1]])):
        with pytest.raises(OptionError, match="Mixture"):
            GpuCachedLoader(other, batch_size=1)
    with pytest.raises(OptionError, match="Filter its parts"):
        Mixture([dataset]).filter(bool)
