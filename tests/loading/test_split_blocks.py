import pickle
import random
import re
import warnings

import pytest

from gpucache import CachedDataset, GpuCachedLoader
from gpucache.loading.dataset import give_model, with_max_length
from gpucache.recipes.byte_tokenizer import ByteTokenizer
from tests.support import models
from tests.support.data import build

SIDES = ("train", "val")
END = ByteTokenizer().eos_token_id


def documents(count, seed=0):
    """The longest are stored in several records."""
    rng = random.Random(seed)
    lengths = [20_000 if number % 100 == 7 else rng.randint(0, 30) for number in range(count)]
    return [{"id": number, "text": f"[{number}]" + "x" * length} for number, length in enumerate(lengths)]


def side_of(cache, split, **options):
    return CachedDataset(cache, split=split, **{"val_fraction": 0.3, "max_length": 2, **options})


def blocks_of(dataset):
    return [item["input_ids"].tolist() for item in dataset.__getitems__(range(len(dataset)))]


def numbers_in(dataset, decode=lambda ids: bytes(token for token in ids if token != END).decode()):
    text = decode([token for block in blocks_of(dataset) for token in block])
    return [int(number) for number in re.findall(r"\[\s*(\d+)", text)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rows = documents(400)
    return rows, build(tmp_path_factory.mktemp("corpus"), rows)


@pytest.mark.parametrize("length", [7, 64, 3000])
def test_each_side_is_its_own_documents_end_to_end(corpus, monkeypatch, length):
    monkeypatch.setattr("gpucache.store.index._SCAN_ENTRIES", 128)
    rows, cache = corpus
    held_out = set(numbers_in(side_of(cache, "val")))
    assert 80 < len(held_out) < 160
    ids_of_side = []
    for split in SIDES:
        own = [row for row in rows if (row["id"] in held_out) == (split == "val")]
        tokens = [token for row in own for token in (*row["text"].encode(), END)]
        owners = [row["id"] for row in own for _ in range(len(row["text"]) + 1)]
        starts = range(0, max(1, len(tokens) - length + 1), length)
        dataset = pickle.loads(pickle.dumps(side_of(cache, split, max_length=length)))
        assert blocks_of(dataset) == [tokens[start : start + length] for start in starts]
        for number in (0, len(dataset) // 2, -1):
            assert dataset.row(dataset[number]["sample_id"])["id"] == owners[starts[number]]

        loader = GpuCachedLoader(dataset, batch_size=256, device="cpu")
        loaded = {
            sample_id: ids[mask == 1].tolist()
            for batch in loader
            for sample_id, ids, mask in zip(
                batch.sample_ids, batch["input_ids"], batch["attention_mask"], strict=True
            )
        }
        assert [loaded[sample_id] for sample_id in sorted(loaded)] == blocks_of(dataset)
        ids_of_side.append(set(loaded))
    assert not set.intersection(*ids_of_side)


def test_a_documents_side_survives_edits_and_is_the_same_for_every_model(corpus, tmp_path):
    rows, cache = corpus
    before = set(numbers_in(side_of(cache, "val")))
    kept = random.Random(1).sample(rows, 300)
    edited = build(tmp_path, [{"id": 400, "text": "[400] is new"}, *kept])
    assert set(numbers_in(side_of(edited, "val"))) - {400} == before & {row["id"] for row in kept}
    assert set(numbers_in(side_of(cache, "val", split_seed=1))) != before

    tokenizer = models.tokenizer()
    other = build(tmp_path, cache, out="other", model=tokenizer)
    assert set(numbers_in(side_of(other, "val"), tokenizer.decode)) == before


def test_a_trainers_own_length_and_model_keep_the_sides(corpus):
    _, cache = corpus
    dataset = with_max_length(side_of(cache, "val"), 50)
    give_model(dataset, {"model_type": "llama"})
    assert blocks_of(dataset) == blocks_of(side_of(cache, "val", max_length=50))


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.999])
def test_a_side_that_is_shorter_than_a_block_is_one_short_block(tmp_path, fraction):
    cache = build(tmp_path, [{"text": "aa"}, {"text": "bb"}, {"text": "aa"}])
    for seed in range(8):
        options = {"val_fraction": fraction, "split_seed": seed, "max_length": 8}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The split leaves")
            sides = [blocks_of(side_of(cache, split, **options)) for split in SIDES]
        assert sorted(sides) == [[[*b"aa", END] * 2], [[*b"bb", END]]]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_single_document_is_split_by_its_blocks(tmp_path, copies):
    cache = build(tmp_path, [{"text": "x" * (20_000 // copies)}] * copies)
    train, val = (side_of(cache, split, max_length=100, val_fraction=0.1) for split in SIDES)
    assert (len(train), len(val)) == (180, 20)


def test_a_split_that_leaves_little_to_train_on_is_warned_of(tmp_path):
    cache = build(tmp_path, [{"text": "x" * 20_000}, {"text": "a preface"}])
    with pytest.warns(UserWarning, match="only 0% of the tokens .* Divide long ones"):
        lengths = {len(side_of(cache, "train", max_length=100, split_seed=seed)) for seed in range(8)}
    assert lengths == {1, 200}
