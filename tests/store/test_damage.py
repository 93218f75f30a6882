import json
import os
import shutil

import pytest

from gpucache import CachedDataset, CacheError, GpuCachedLoader, Mixture
from tests.support import models
from tests.support.data import (
    build,
    chat_rows,
    contents,
    python,
    rewrite_manifest,
    save_picture,
    visualglm_rows,
)
from tests.support.faults import damage_and_read


@pytest.fixture
def cache(visualglm_cache, tmp_path):
    return shutil.copytree(visualglm_cache, tmp_path / "cache")


def test_flipped_bits_and_truncations_give_the_right_data_or_an_error(tmp_path):
    outcomes = damage_and_read(build(tmp_path, chat_rows(tmp_path, 12)), trials=200, seed=0)
    assert outcomes["error"] > 50


def test_a_missing_shard_is_named_at_opening(cache):
    shard = next(cache.glob("images-*.lmdb"))
    shard.unlink()
    with pytest.raises(CacheError, match=shard.name):
        CachedDataset(cache)


def test_a_newer_format_is_refused_by_name(cache):
    (cache / "manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(CacheError, match=r"format version 3.*Upgrade"):
        CachedDataset(cache)


def test_a_strangers_cache_cannot_lead_outside_its_folder(cache, tmp_path):
    ((name, *rest),) = json.loads((cache / "manifest.json").read_text())["image_shards"]
    (cache / name).rename(tmp_path / name)
    (cache / name).symlink_to(tmp_path / name)
    with pytest.raises(CacheError, match="is a link"):
        CachedDataset(cache)
    (cache / name).unlink()
    os.mkfifo(cache / name)
    with pytest.raises(CacheError, match="not a regular file"):
        CachedDataset(cache)
    for outside in (f"../{name}", str(tmp_path / name)):
        rewrite_manifest(cache, image_shards=[[outside, *rest]])
        with pytest.raises(CacheError, match="not the name of a file in the cache"):
            CachedDataset(cache)


def test_a_manifest_cannot_name_code(cache):
    from gpucache import GpuCacheError

    rewrite_manifest(cache, recipe="os.system")
    with pytest.raises(GpuCacheError, match="recipe="):
        CachedDataset(cache)


def test_an_image_outlives_its_dataset(cache):
    import gc

    image = CachedDataset(cache)[0]["images"][0]
    expected = contents(cache)[0][2][0]
    shutil.rmtree(cache)
    gc.collect()
    assert bytes(image.data) == expected


@pytest.mark.parametrize("batch_size", [8, 150])
def test_more_shards_than_open_files(tmp_path, monkeypatch, batch_size):
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (1, 1))
    cache = build(tmp_path, visualglm_rows(tmp_path, 150))
    script = f"""
import resource, gpucache
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
loader = gpucache.GpuCachedLoader({str(cache)!r}, batch_size={batch_size})
print(sorted(sample for batch in loader for sample in batch.sample_ids))
"""
    assert python("-c", script).stdout.strip() == str(list(range(150)))


def rows_with_up_to_two_images(folder, answers):
    """Row 8 has two, of which the second is 7.jpg."""
    rows = []
    for number in range(12):
        names = [f"before-{number}.jpg", f"{number}.jpg"][(number + 2) % 3 :]
        for seed, name in enumerate(names, 2 * number):
            save_picture(folder / name, 40, 50, seed=seed)
        rows.append({"images": names, "prompt": "<image>" * len(names) + "p", **answers})
    return rows


def in_two_parts(cache):
    dataset = CachedDataset(cache)
    return Mixture([dataset.select(range(0, 12, 2)), dataset.select(range(1, 12, 2))])


@pytest.mark.parametrize(
    ("answers", "opened"),
    [
        ({"response": "r"}, CachedDataset),
        ({"response": "r"}, lambda cache: CachedDataset(cache, prompts_only=True)),
        ({"chosen": "good", "rejected": "bad"}, CachedDataset),
        ({"response": "r"}, in_two_parts),
    ],
    ids=["samples", "prompts", "pairs", "a mixture"],
)
def test_a_damaged_image_stops_training_at_its_own_step(tmp_path, answers, opened):
    cache = build(tmp_path, rows_with_up_to_two_images(tmp_path, answers), model=models.processor("llava"))
    intact = opened(cache)
    sample_ids = [item["sample_id"] for item in intact]
    place = [intact.row(sample_id)["__row__"] for sample_id in sample_ids].index(8)
    image = (tmp_path / "7.jpg").read_bytes()
    (shard,) = cache.glob("images-*.lmdb")
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(image, image[::-1]))
    dataset = opened(cache)
    batches = iter(GpuCachedLoader(dataset, batch_size=1, shuffle=False, device="cpu"))
    assert [next(batches).sample_ids for _ in range(place)] == [[each] for each in sample_ids[:place]]
    with pytest.raises(CacheError, match=f"{shard.name} fails its checksum"):
        next(batches)
    with pytest.raises(CacheError, match=f"{shard.name} fails its checksum"):
        dataset[place]
