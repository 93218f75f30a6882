"""Edits and other models take over the images that a cache has already checked."""

import errno
import os
import random
import shutil

import pytest

from gpucache import CachedDataset, CacheError, DataError, OptionError
from gpucache.builder.images import write
from gpucache.cli import main
from gpucache.store.manifest import read_manifest
from tests.support.data import (
    build,
    contents,
    rejections,
    save_picture,
    visualglm_rows,
    write_jsonl,
)
from tests.support.rows import chat


@pytest.fixture
def checked(monkeypatch):
    """The images that have been decoded to check them, in chunks of four rows."""
    contents_checked, check = [], write.check_image
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (4, 4))
    monkeypatch.setattr(
        write,
        "check_image",
        lambda content, policy: contents_checked.append(content) or check(content, policy),
    )
    return contents_checked


def described(cache):
    manifest, dataset = read_manifest(cache), CachedDataset(cache)
    held_out = [item["sample_id"] for item in CachedDataset(cache, split="train", val_fraction=0.3)]
    notes = {
        note: count for note, count in manifest.notes.items() if "bytes" not in note and "key" not in note
    }
    rows = [dataset.row(number) for number in range(len(dataset))]
    return contents(cache), manifest.identity, manifest.images, notes, rejections(cache), held_out, rows


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"\xff\xda") + 20] ^= 1
    path.write_bytes(content)


def test_an_overwrite_checks_only_the_images_that_have_changed(tmp_path, checked):
    rows = visualglm_rows(tmp_path, 12)
    build(tmp_path, rows)
    checked.clear()
    (tmp_path / "3.jpg").rename(tmp_path / "moved.jpg")
    rows[3]["img"] = "moved.jpg"
    save_picture(tmp_path / "5.jpg", seed=99)
    cache = build(tmp_path, [*visualglm_rows(tmp_path, 1, start=50), *rows[::-1]], overwrite=True)
    assert checked == [(tmp_path / name).read_bytes() for name in ("50.jpg", "5.jpg")]
    assert described(cache) == described(build(tmp_path, tmp_path / "train.jsonl", out="clean"))


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_a_rebuild_equals_a_clean_build(tmp_path, checked, seed):
    rng = random.Random(seed)

    def new_picture(name):
        options = rng.choice([{}, {"orientation": 6}, {"kind": "BMP"}])
        return save_picture(
            tmp_path / name, rng.choice([30, 150]), rng.choice([40, 200]), rng.getrandbits(20), **options
        )

    def new_row():
        return chat(
            "q",
            str(rng.random()),
            images=rng.choices([*names, "absent.jpg"], k=rng.randint(0, 2)),
            n=rng.random(),
        )

    names = [new_picture(f"{number}.jpg") for number in range(14)]
    rows = [new_row() for _ in range(20)]
    options = {"store": "raw", "max_pixels": 4000, "max_rejected": 1}
    edits = [
        lambda: rows.insert(rng.randint(0, len(rows)), new_row()),
        lambda: rows.__delitem__(slice(rng.randint(5, 9), None, rng.randint(1, 3))),
        lambda: rng.shuffle(rows),
        lambda: new_picture(rng.choice(names)),
        lambda: shutil.copy(*(tmp_path / name for name in rng.sample(names, 2))),
        lambda: options.update(
            store=rng.choice(["raw", "fit", "pixels"]), max_pixels=rng.choice([4000, 9000])
        ),
        lambda: options.update(exif=rng.choice(["apply", "ignore"])),
        lambda: rows.extend(new_row() for _ in range(6)),
    ]
    for round_number in range(10):
        cache = build(tmp_path, rows, overwrite=True, **options)
        assert described(cache) == described(build(tmp_path, rows, out=f"clean {round_number}", **options))
        assert main(["verify", str(cache)]) == 0
        for edit in rng.sample(edits, 2):
            edit()


def test_an_overwrite_takes_nothing_from_a_damaged_shard(tmp_path, checked):
    rows = visualglm_rows(tmp_path, 12)
    cache = build(tmp_path, rows)
    expected = contents(cache)
    flip_a_byte(cache / read_manifest(cache).image_shards[1].name)
    checked.clear()
    assert contents(build(tmp_path, rows, overwrite=True)) == expected
    assert len(checked) == 4
    assert main(["verify", str(cache)]) == 0


def test_space_is_given_back_once_it_is_a_large_share(tmp_path, checked, monkeypatch):
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (10, 10))
    rows = [{"image": save_picture(tmp_path / f"{n}.jpg", 300, 300, n), "caption": "c"} for n in range(30)]
    before = read_manifest(build(tmp_path, rows)).image_shards
    assert read_manifest(build(tmp_path, rows[2:], overwrite=True)).image_shards == before
    cache = build(tmp_path, rows[2::2], overwrite=True)
    assert len(checked) == 30
    clean = build(tmp_path, rows[2::2], out="clean")
    assert contents(cache) == contents(clean)
    assert sum(path.stat().st_size for path in cache.iterdir()) < 1.1 * read_manifest(clean).size


@pytest.fixture
def source(tmp_path):
    """Rows of every kind, their cache, and what they give with a smaller pixel budget."""
    (folder := tmp_path / "files").mkdir()
    names = [save_picture(folder / f"{n}.jpg", 150, 200, n, orientation=1 + n) for n in range(6)]
    detailed = chat("a", "b", "c", "d", tools=[{"name": "f"}], id=7)
    detailed["messages"][1].update(weight=0)
    detailed["messages"][3].update(reasoning_content="Hm.", name="bot")
    rows = [
        *(chat("q", name, images=[name, names[0]]) for name in names),
        detailed,
        {"image": names[1], "caption": ["x", "y"]},
    ]
    data = write_jsonl(folder / "train.jsonl", rows)
    for store in ("raw", "fit", "pixels"):
        build(tmp_path, data, out=f"expected {store}", max_pixels=4000, store=store)
    cache = build(tmp_path, data)
    shutil.rmtree(folder)
    return cache


@pytest.mark.parametrize("can_link", [True, False])
def test_another_model_needs_no_source_file_and_shares_the_images(
    tmp_path, source, checked, monkeypatch, can_link, capsys
):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another file system")

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    command = [
        "build",
        str(source),
        "--out",
        str(tmp_path / "other"),
        "--model",
        "bytes",
        "--max-pixels",
        "4000",
    ]
    assert main([*command, "--workers", "1"]) == 0
    assert checked == []
    assert main(command) == 0
    assert "is up to date" in capsys.readouterr().out
    (shard,) = read_manifest(tmp_path / "other").image_shards
    assert (source / shard.name).samefile(tmp_path / "other" / shard.name) == can_link

    shutil.rmtree(source)
    moved = (tmp_path / "other").rename(tmp_path / "moved")
    ours, _, *counts_and_rows = described(moved)
    theirs, _, *expected = described(tmp_path / "expected raw")
    assert ours == theirs
    assert counts_and_rows == expected


def test_a_raw_cache_can_be_fitted_and_a_fitted_one_serves_only_the_same_sizes(tmp_path, source):
    fitted = build(tmp_path, source, out="fitted", store="fit", max_pixels=4000, workers=2)
    assert contents(fitted) == contents(tmp_path / "expected fit")
    assert contents(build(tmp_path, fitted, out="again", store="fit", max_pixels=4000)) == contents(fitted)
    for options in ({"store": "fit", "max_pixels": 9000}, {"max_pixels": 4000}):
        with pytest.raises(DataError, match="fitted has them for bytes --store fit --max-pixels 4000"):
            build(tmp_path, fitted, out="refused", **options)


def test_damage_that_two_caches_share_is_named_by_both_and_each_can_be_mended(tmp_path):
    rows = visualglm_rows(tmp_path, 5)
    first = build(tmp_path, rows)
    second = build(tmp_path, first, out="second", recipe="chat")
    expected = contents(second)
    (shard,) = read_manifest(first).image_shards
    flip_a_byte(first / shard.name)
    for attempt in (lambda: contents(second), lambda: build(tmp_path, first, out="third")):
        with pytest.raises(CacheError, match=shard.name):
            attempt()
    build(tmp_path, rows, overwrite=True)
    assert contents(build(tmp_path, first, out="second", recipe="chat", overwrite=True)) == expected


def test_files_may_follow_a_cache_and_options_that_cannot_apply_are_refused(tmp_path, source):
    more = write_jsonl(
        tmp_path / "more.jsonl", [chat("q", "more", image=save_picture(tmp_path / "more.jpg"))]
    )
    assert contents(build(tmp_path, [source, more], out="both"))[:-1] == contents(source)
    for data, options, sign in [
        ([more, source], {}, "Name it before"),
        (source, {"exif": "ignore"}, "Pass --exif apply again"),
        (source, {"prompt": "{id}"}, "Leave out the options"),
    ]:
        with pytest.raises(OptionError, match=sign):
            build(tmp_path, data, out="refused", **options)


def test_a_cache_replaces_itself_only_when_told_to(tmp_path, source):
    with pytest.raises(OptionError, match=r"both a source and the result.*--overwrite"):
        build(tmp_path, source, max_pixels=4000)
    cache = build(tmp_path, source, max_pixels=4000, overwrite=True)
    assert contents(cache) == contents(tmp_path / "expected raw")


def test_the_limit_on_images_holds_for_a_caches_rows(tmp_path, source):
    cache = build(tmp_path, source, out="other", max_images=1, max_rejected=1)
    assert [(each["row"], each["reason"]) for each in rejections(cache)] == [
        (row, "too many images: 2 is over 1; raise --max-images") for row in range(1, 7)
    ]


def test_a_document_that_was_stored_in_pieces_is_whole_again(tmp_path):
    cache = build(tmp_path, [{"text": "猫 and dog. " * 3000}, {"text": "short"}])
    assert contents(build(tmp_path, cache, out="again"), max_length=64) == contents(cache, max_length=64)


def test_pixels_come_from_a_raw_cache_and_serve_only_their_like(tmp_path, source):
    options = {"store": "pixels", "max_pixels": 4000}
    pixels = build(tmp_path, source, out="pixels", **options)
    assert contents(pixels) == contents(tmp_path / "expected pixels")
    assert contents(build(tmp_path, pixels, out="again", **options)) == contents(pixels)
    fitted = tmp_path / "expected fit"
    caches = {"pixels": pixels, "fit": fitted}
    for own_store, store in (("pixels", "raw"), ("pixels", "fit"), ("fit", "pixels")):
        remedy = f"made for another store, model or max_pixels.*--store {own_store} .*pass those options too"
        with pytest.raises(DataError, match=remedy):
            build(tmp_path, caches[own_store], out=f"other {store}", store=store, max_pixels=4000)
