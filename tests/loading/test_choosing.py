import itertools

import pytest

from gpucache import CachedDataset
from tests.support.data import build, save_picture


def samples(cache, **options):
    return [item["sample_id"] for item in CachedDataset(cache, **options)]


@pytest.mark.parametrize("seed", range(4))
def test_samples_joined_by_images_stay_on_one_side(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("gpucache.builder.read.chunks._ROWS", (7, 7))
    names = [save_picture(tmp_path / f"{number}.jpg", 8, 8) for number in range(60)]
    # Chains of three images, each joined only by the rows at the end; and rows with no image.
    images = (
        [[name] for name in names]
        + [[]] * 20
        + [[names[n + step], names[n + step - 20]] for step in (40, 20) for n in range(20)]
    )
    cache = build(tmp_path, [{"images": each, "prompt": "p", "response": "r"} for each in images])
    train, val = (
        samples(cache, split=split, val_fraction=0.25, split_seed=seed) for split in ("train", "val")
    )
    assert sorted(train + val) == list(range(120))
    sides = [set(itertools.chain.from_iterable(images[number] for number in side)) for side in (train, val)]
    assert not sides[0] & sides[1]
    assert len(val) == 5 * 5 + 5


def test_the_split_is_pinned_and_follows_only_its_own_seed(visualglm_cache):
    options = {"split": "val", "val_fraction": 0.2}
    assert samples(visualglm_cache, **options) == [1, 9, 13, 16, 21]
    assert samples(visualglm_cache, **options, split_seed=1) != samples(visualglm_cache, **options)


def test_a_limit_takes_the_first_samples_of_the_split(visualglm_cache):
    options = {"split": "train", "val_fraction": 0.5}
    assert samples(visualglm_cache, limit=3) == [0, 1, 2]
    assert samples(visualglm_cache, limit=4, **options) == samples(visualglm_cache, **options)[:4]
    assert len(samples(visualglm_cache, limit=99)) == 26
