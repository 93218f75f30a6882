import json
import os
import shutil
import threading

import lmdb
import pytest

from gpucache import CacheError, DataError, GpuCachedLoader, OptionError, build_cache
from gpucache.sources.storage import Storage
from gpucache.store.manifest import read_manifest
from tests.support.data import answers, build, contents, rejections, save_picture, visualglm_rows, write_jsonl


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (4, 4))


def test_shards_are_plain_lmdb_holding_the_files_bytes(visualglm_cache):
    (shard,) = visualglm_cache.glob("images-*.lmdb")
    with (
        lmdb.open(str(shard), subdir=False, readonly=True, lock=False) as environment,
        environment.begin() as read,
    ):
        stored = [value for _, value in read.cursor()]
    assert stored == [(visualglm_cache.parent / f"{number}.jpg").read_bytes() for number in range(26)]


def test_samples_and_order_do_not_depend_on_workers_or_chunks(tmp_path, monkeypatch):
    rows = visualglm_rows(tmp_path, 30)
    rows += [{**row, "label": "again"} for row in rows[::3]]
    whole = build(tmp_path, rows, out="whole")
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (4, 4))
    split = build(tmp_path, rows, out="split", workers=3)
    assert len(read_manifest(split).record_shards) == 10
    assert contents(split) == contents(whole)
    assert answers(split) == [row["label"] for row in rows]
    assert read_manifest(split).identity == read_manifest(whole).identity


def test_an_image_under_many_names_is_read_and_stored_once(tmp_path, small_chunks, monkeypatch):
    save_picture(tmp_path / "pictures/a.jpg")
    (tmp_path / "link.jpg").symlink_to("pictures/a.jpg")
    (tmp_path / "linked").symlink_to("pictures")
    names = [
        "pictures/a.jpg",
        "./pictures/../pictures/a.jpg",
        "link.jpg",
        "linked/a.jpg",
        str(tmp_path / "pictures/a.jpg"),
    ]
    read, reads = Storage.read, []
    monkeypatch.setattr(Storage, "read", lambda self, *given: reads.append(given) or read(self, *given))
    manifest = read_manifest(
        build(tmp_path, [{"img": name, "prompt": "p", "label": "l"} for name in names * 3])
    )
    assert manifest.samples == 15
    assert manifest.images == 1
    assert len(reads) == 1


def test_bad_rows_are_listed_and_the_rest_go_on(tmp_path, small_chunks, capsys):
    rows = visualglm_rows(tmp_path, 12)
    (tmp_path / "1.jpg").write_bytes(b"not a picture")
    (tmp_path / "5.jpg").unlink()
    (tmp_path / "6.jpg").unlink()
    (tmp_path / "6.jpg").mkdir()
    rows[10]["img"] = "1.jpg"  # checked in another chunk
    cache = build(tmp_path, rows, max_rejected=0.5, quiet=False)
    listed = [(each["source"], each["row"], each["reason"].split(":")[0]) for each in rejections(cache)]
    kinds = {2: "undecodable image", 6: "missing image", 7: "not an image", 11: "undecodable image"}
    assert listed == [(str(tmp_path / "train.jsonl"), row, kind) for row, kind in kinds.items()]
    assert answers(cache) == [row["label"] for number, row in enumerate(rows, 1) if number not in kinds]
    output = capsys.readouterr()
    assert all(
        each in output.out for each in ("8 samples", "2 undecodable image", f"GpuCachedLoader({str(cache)!r}")
    )
    assert "12/12" in output.err


def test_an_unreadable_image_is_rejected_and_tried_again(tmp_path, monkeypatch):
    rows, read = visualglm_rows(tmp_path, 3), Storage.read

    def refuse(self, location, most):
        if location.endswith("1.jpg"):
            raise PermissionError(13, "Permission denied")
        return read(self, location, most)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "read", refuse)
        assert "Permission denied" in rejections(build(tmp_path, rows, max_rejected=1))[0]["reason"]
    assert len(contents(build(tmp_path, tmp_path / "train.jsonl"))) == 3


def test_paths_are_tried_in_the_documented_order(tmp_path, monkeypatch):
    places = [tmp_path / name for name in ("media", "data", "working")]
    for rank, place in enumerate(places):
        for name in ["all", "two", "one"][: rank + 1]:
            save_picture(place / f"子 目录/{name}.jpg", seed=rank)
    monkeypatch.chdir(places[2])
    names = ["子 目录/all.jpg", "子 目录\\two.jpg", " 子 目录/one.jpg", "none.jpg"]
    data = write_jsonl(
        places[1] / "train.jsonl", [{"img": name, "prompt": "p", "label": "l"} for name in names]
    )
    cache = build(tmp_path, data, media_dir=places[0], max_rejected=1)
    assert [images[0] for *_, images in contents(cache)] == [
        (place / "子 目录/all.jpg").read_bytes() for place in places
    ]
    assert ", ".join(str(place / "none.jpg") for place in places) in rejections(cache)[0]["reason"]


def test_a_build_with_every_early_image_missing_stops_at_once(tmp_path):
    rows = ({"img": f"{number}.jpg", "prompt": "p", "label": "l"} for number in range(10**9))
    with pytest.raises(DataError, match="--media-dir"):
        build(tmp_path, rows)


def test_a_build_with_the_wrong_recipe_stops_at_once(tmp_path):
    with pytest.raises(DataError, match="--recipe text"):
        build(tmp_path, ({"text": f"document {number}"} for number in range(10**9)), recipe="chat")


def test_too_many_rejections_fail_and_a_higher_limit_reuses_the_work(tmp_path):
    rows = visualglm_rows(tmp_path, 10)
    rows[3]["label"] = ""
    with pytest.raises(DataError, match=r"(?s)1 of 10 rows.*1 nothing to learn from.*row 4.*--max-rejected"):
        build(tmp_path, rows)
    with pytest.raises(CacheError, match="not finished"):
        GpuCachedLoader(tmp_path / "cache", batch_size=1)
    shards = set((tmp_path / "cache").glob("*.lmdb"))
    assert set(build(tmp_path, rows, max_rejected=0.1).glob("*.lmdb")) == shards


def test_slow_storage_is_read_concurrently(tmp_path, monkeypatch):
    rows, read, together = visualglm_rows(tmp_path, 43), Storage.read, threading.Barrier(40, timeout=60)

    def slow(self, location, most):
        if threading.current_thread() is threading.main_thread():
            threading.Event().wait(0.01)
        else:
            together.wait()  # passes only with 40 reads in flight
        return read(self, location, most)

    monkeypatch.setattr(Storage, "read", slow)
    assert answers(build(tmp_path, rows)) == [row["label"] for row in rows]
    assert not together.broken


def test_a_folder_with_other_things_is_refused_even_with_overwrite(tmp_path):
    rows = visualglm_rows(tmp_path, 2)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(CacheError, match="other things"):
        build(tmp_path, rows, overwrite=True)
    assert os.listdir(tmp_path / "cache") == ["manifest.json"]


def test_a_cache_trains_when_moved_read_only_and_without_its_sources(tmp_path):
    cache = build(tmp_path / "data", visualglm_rows(tmp_path / "data", 5))
    expected, moved = contents(cache), shutil.move(cache, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "data")
    for path in (*moved.iterdir(), moved):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (*moved.iterdir(), moved)}
    assert contents(moved) == expected
    assert len(list(GpuCachedLoader(moved, batch_size=2))) == 3
    assert {path: path.stat().st_mtime_ns for path in (*moved.iterdir(), moved)} == before


def test_a_malformed_manifest_leaves_nothing_that_looks_like_a_cache(tmp_path, small_chunks):
    rows = visualglm_rows(tmp_path, 20)
    (tmp_path / "train.json").write_text(json.dumps(rows, indent=1)[:-20])
    with pytest.raises(DataError, match=r"train.json, line 100, column \d+ \(row 20\)"):
        build(tmp_path, tmp_path / "train.json")
    assert not (tmp_path / "cache/manifest.json").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"store": "tiny"},
        {"recipe": "poem"},
        {"max_rejected": 5},
        {"encoding": "klingon"},
        {"columns": {"x": "y"}},
        {"model": None},
        {"train_on": "last"},
        {"max_pixels": 9999},
        {"fingerprint": "v1"},
        {"out": "s3://bucket/cache"},
    ],
)
def test_wrong_options_are_refused_by_name(tmp_path, options):
    data = write_jsonl(tmp_path / "train.jsonl", visualglm_rows(tmp_path, 1))
    with pytest.raises(OptionError, match=next(iter(options))):
        build_cache(data, **{"out": tmp_path / "cache", "model": "bytes", **options})
    assert not (tmp_path / "cache").exists()
