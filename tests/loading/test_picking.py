"""`filter` and `select`."""

import pickle
import random

import numpy as np
import pytest
import torch

from gpucache import CachedDataset, GpuCachedLoader, OptionError
from gpucache.loading.dataset import with_max_length
from tests.support.data import build, chat_rows
from tests.support.resuming import assert_resumes_at_every_step, epochs

SCORES = [random.Random(number).random() for number in range(60)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    rows = chat_rows(folder, len(SCORES))
    return build(folder, [{**row, "score": score} for row, score in zip(rows, SCORES, strict=True)])


def ids(dataset):
    return [item["sample_id"] for item in dataset]


def test_a_filter_keeps_the_ids_and_the_samples(cache, monkeypatch):
    monkeypatch.setattr("gpucache.loading.samples.picked._ROWS_AT_ONCE", 7)
    whole = CachedDataset(cache)
    good = pickle.loads(pickle.dumps(whole.filter(lambda row: row["score"] > 0.5)))
    expected = [number for number, score in enumerate(SCORES) if score > 0.5]
    assert ids(good) == expected
    assert [item["input_ids"].tolist() for item in good] == [whole[n]["input_ids"].tolist() for n in expected]
    first, second = epochs(good, 2)
    assert sorted(first) == sorted(second) == expected
    assert first != second


def test_choices_narrow_one_another_and_a_split(cache):
    train = CachedDataset(cache, split="train", val_fraction=0.3)
    backwards = ids(train)[::-1]
    narrowed = train.select(torch.tensor(backwards)).filter(lambda row: row["score"] < 0.5)
    assert ids(narrowed) == [number for number in backwards if SCORES[number] < 0.5]
    held_out = min(set(range(60)) - set(backwards))
    with pytest.raises(OptionError, match=f"no sample with the ID {held_out}"):
        train.select([backwards[0], held_out])


@pytest.mark.parametrize("given", [[], [-1], [60], [0.5], np.ones(60, bool)])
def test_what_are_no_ids_of_it_is_refused(cache, given):
    with pytest.raises(OptionError):
        CachedDataset(cache).select(given)


def test_a_column_that_a_row_lacks_is_named_with_the_row(cache):
    with pytest.raises(OptionError, match=r"train\.jsonl, row 1: the filter asks for 'scor'.*'score'"):
        CachedDataset(cache).filter(lambda row: row["scor"])


@pytest.mark.filterwarnings("error:The filter")
def test_a_filter_keeps_the_blocks_of_its_documents(tmp_path):
    rows = [{"text": letter * 15, "letter": letter} for letter in "abab"]
    blocks = CachedDataset(build(tmp_path, rows), max_length=8).filter(lambda row: row["letter"] == "b")
    assert [chr(item["input_ids"][1]) for item in blocks] == ["b"] * 4
    with pytest.raises(OptionError, match="other blocks"):
        with_max_length(blocks, 4)


@pytest.mark.parametrize("split", [{}, {"split": "train", "val_fraction": 0.3}], ids=["whole", "split"])
def test_no_block_holds_text_that_the_filter_drops_and_the_loss_is_told(tmp_path, split):
    rng = random.Random(0)
    letters = rng.choices("kkkd", k=80)
    rows = [
        {"text": letter * rng.randint(2, 25) + str(n), "letter": letter} for n, letter in enumerate(letters)
    ]
    whole = CachedDataset(build(tmp_path, rows), max_length=16, **split)
    letters_in, letter = {}, None
    for item in whole:  # a number and an end token belong to the letter before them
        found = letters_in[item["sample_id"]] = set()
        for token in item["input_ids"].tolist():
            letter = chr(token) if token in (*b"kd",) else letter
            found.add(letter)
    mixed = sum(len(found) == 2 for found in letters_in.values())
    with pytest.warns(UserWarning, match=f"The filter drops {mixed} blocks .* Build a cache"):
        kept = whole.filter(lambda row: row["letter"] == "k")
    assert ids(kept) == [sample_id for sample_id, found in letters_in.items() if found == {"k"}]


def test_a_filter_sees_every_document_of_joined_datasets(tmp_path):
    rows = [{"text": letter * 3, "letter": letter} for letter in "kdkk"]  # two to a block
    part = CachedDataset(build(tmp_path, rows), max_length=8)
    joined = GpuCachedLoader(torch.utils.data.ConcatDataset([part, part]), batch_size=1).dataset
    with pytest.warns(UserWarning, match="The filter drops 2 blocks"):
        kept = joined.filter(lambda row: row["letter"] == "k")
    assert ids(kept) == [1, 3]
    assert [joined.row(sample_id)["__row__"] for sample_id in range(4)] == [1, 3, 1, 3]


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_trainers_limit_applies_to_what_was_picked(cache):
    limited = with_max_length(CachedDataset(cache).select(range(0, 60, 2)), 40)
    assert ids(limited) == [number for number in ids(CachedDataset(cache, max_length=40)) if number % 2 == 0]
    assert 0 < limited.left_out == 30 - len(limited)


def test_a_position_holds_only_for_the_same_samples(cache):
    whole = CachedDataset(cache)

    def resume(saved_by, loaded_by):
        state = GpuCachedLoader(saved_by, batch_size=2).state_dict()
        GpuCachedLoader(loaded_by, batch_size=2).load_state_dict(state)

    resume(whole.select([0, 1]), whole.filter(lambda row: row["__row__"] <= 2))
    for first, second in [(whole.select([0, 1]), whole.select([0, 2])), (whole.select([0, 1]), whole)]:
        for pair in ((first, second), (second, first)):
            with pytest.raises(OptionError, match="selection"):
                resume(*pair)


@pytest.mark.filterwarnings("ignore:.*type is not known")
@pytest.mark.parametrize("order", [{}, {"group_by_length": True}, {"pack": True}], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_a_selection_resumes_at_every_step_on_any_ranks(cache, seed, order):
    rng = random.Random(seed)
    dataset = CachedDataset(cache, max_length=400).select(rng.sample(range(60), 45))
    assert_resumes_at_every_step(dataset.filter(lambda row: row["score"] > 0.2), rng, seed=seed, **order)
