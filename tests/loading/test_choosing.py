import itertools
import random
import shutil

import pytest

from gpucache import CachedDataset
from tests.support.data import build, save_picture
from tests.support.own_recipes import Plain


def samples(cache, **options):
    return [item["sample_id"] for item in CachedDataset(cache, **options)]


@pytest.mark.parametrize("seed", range(4))
def test_samples_joined_by_images_stay_on_one_side(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (7, 7))
    names = [save_picture(tmp_path / f"{number}.jpg", 8, 8, number) for number in range(60)]
    # Chains of three images, each joined only by the rows at the end; and rows with no image.
    images = (
        [[name] for name in names]
        + [[]] * 20
        + [[names[n + step], names[n + step - 20]] for step in (40, 20) for n in range(20)]
    )
    cache = build(
        tmp_path, [{"images": each, "prompt": "p", "response": str(n)} for n, each in enumerate(images)]
    )
    train, val = (
        samples(cache, split=split, val_fraction=0.25, split_seed=seed) for split in ("train", "val")
    )
    assert sorted(train + val) == list(range(120))
    sides = [set(itertools.chain.from_iterable(images[number] for number in side)) for side in (train, val)]
    assert not sides[0] & sides[1]
    assert 5 < len(val) < 60


def test_the_split_is_pinned_and_follows_only_its_own_seed(tmp_path):
    cache = build(tmp_path, [{"prompt": "p", "response": str(number)} for number in range(26)])
    options = {"split": "val", "val_fraction": 0.2}
    assert samples(cache, **options) == [2, 10, 11, 14]
    assert samples(cache, **options, split_seed=1) != samples(cache, **options)


def held_out(cache, **options):
    dataset = CachedDataset(cache, split="val", **{"val_fraction": 0.3, **options})
    return {dataset.row(item["sample_id"])["id"] for item in dataset}


def test_a_samples_side_survives_edits_and_is_the_same_for_every_model(tmp_path):
    rng = random.Random(0)
    names = [save_picture(tmp_path / f"{number}.jpg", 16, 16, number) for number in range(40)]
    rows = [
        {"id": n, "prompt": "p", "response": str(n), "image": names[n % 40] if n < 80 else None}
        for n in range(200)
    ]
    before = held_out(build(tmp_path, rows, recipe="chat"))
    assert 30 < len(before) < 90
    assert held_out(build(tmp_path, rows, out="other", recipe=Plain()), recipe=Plain()) == before

    shutil.copy(tmp_path / "7.jpg", tmp_path / "copy.jpg")
    kept = rng.sample(rows, 150)
    new = [
        {"id": -1, "prompt": "new", "response": "r", "image": "copy.jpg"},
        {"id": -2, "prompt": "p", "response": "r"},
    ]
    after = held_out(build(tmp_path, [*new, *kept], recipe="chat", overwrite=True))
    assert after - {-1, -2} == before & {row["id"] for row in kept}
    assert (-1 in after) == (7 in before)


def test_groups_that_a_new_row_joins_are_counted(tmp_path, capsys):
    names = [save_picture(tmp_path / f"{number}.jpg", 16, 16, number) for number in range(4)]
    rows = [{"images": each, "prompt": "p", "response": "r"} for each in [*names, names[:3]]]
    build(tmp_path, rows[:4], recipe="chat")
    build(tmp_path, rows, recipe="chat", quiet=False)
    assert "2 split groups were joined to others" in capsys.readouterr().out


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.999])
def test_neither_side_is_empty_where_there_are_two_groups(tmp_path, fraction):
    cache = build(tmp_path, [{"prompt": "p", "response": text} for text in "abab"])
    for seed in range(8):
        sides = [
            samples(cache, split=side, val_fraction=fraction, split_seed=seed) for side in ("train", "val")
        ]
        assert sorted(sides) == [[0, 2], [1, 3]]


def test_a_limit_takes_the_first_samples_of_the_split(visualglm_cache):
    options = {"split": "train", "val_fraction": 0.5}
    assert samples(visualglm_cache, limit=3) == [0, 1, 2]
    assert samples(visualglm_cache, limit=4, **options) == samples(visualglm_cache, **options)[:4]
    assert len(samples(visualglm_cache, limit=99)) == 26
