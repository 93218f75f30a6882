"""The same command again, after nothing, something or everything has changed."""

import json
import os
import shutil

import pytest

from gpucache import CachedDataset, CacheError, DataError, StaleCacheError
from gpucache.builder.workers.worker import Worker
from gpucache.store.manifest import read_manifest
from tests.support.data import answers, build, contents, save_picture, visualglm_rows, write_jsonl
from tests.support.faults import assert_holds_only_its_own
from tests.support.visualglm import GlmLikeTokenizer


@pytest.fixture
def built(monkeypatch):
    """The rows of each chunk that a worker is given, in chunks of four."""
    call, chunks = Worker.build, []
    monkeypatch.setattr("gpucache.builder.read.chunker._ROWS", (4, 4))
    monkeypatch.setattr(
        Worker, "build", lambda self, chunk, *images: chunks.append(len(chunk)) or call(self, chunk, *images)
    )
    return chunks


def files(cache):
    return {path.name: path.read_bytes() for path in cache.iterdir()}


def test_the_same_command_again_reads_no_image_and_changes_nothing(tmp_path, monkeypatch, capsys):
    rows = [*visualglm_rows(tmp_path, 30), {"img": "missing.jpg", "prompt": "p", "label": "l"}]
    before = files(build(tmp_path, rows))
    monkeypatch.setattr("gpucache.sources.storage.Storage.read", None)
    assert files(build(tmp_path, tmp_path / "train.jsonl", quiet=False)) == before
    assert "up to date" in capsys.readouterr().out


def test_files_that_were_moved_or_saved_another_way_are_not_built_again(tmp_path, built, capsys):
    rows = visualglm_rows(tmp_path / "old", 10)
    identity = read_manifest(build(tmp_path, write_jsonl(tmp_path / "old/train.jsonl", rows))).identity
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "old")
    (tmp_path / "new/data.json").write_text(json.dumps(rows, indent=2))
    assert read_manifest(build(tmp_path, tmp_path / "new/data.json")).identity == identity
    assert built == [4, 4, 2]
    build(tmp_path, tmp_path / "new/data.json", quiet=False)
    assert "up to date" in capsys.readouterr().out


def test_a_changed_column_is_kept_without_building_the_images_again(tmp_path):
    rows = visualglm_rows(tmp_path, 10)
    before = read_manifest(build(tmp_path, [{**row, "score": 1} for row in rows]))
    cache = build(tmp_path, [{**row, "score": 0.5} for row in rows])
    after = read_manifest(cache)
    assert after.identity == before.identity
    assert after.image_shards == before.image_shards
    assert CachedDataset(cache).row(9)["score"] == 0.5


def test_only_added_rows_and_files_are_built(tmp_path, built):
    rows = visualglm_rows(tmp_path, 13)
    rows[11]["img"] = rows[0]["img"]
    build(tmp_path, rows[:10])
    build(tmp_path, rows[:12])
    cache = build(tmp_path, [tmp_path / "train.jsonl", write_jsonl(tmp_path / "more.jsonl", rows[12:])])
    assert built == [4, 4, 2, 2, 1]
    clean = build(tmp_path, rows, out="clean")
    assert contents(cache) == contents(clean)
    assert read_manifest(cache).images == 12
    assert read_manifest(cache).identity == read_manifest(clean).identity


def test_an_image_that_was_missing_is_picked_up(tmp_path, built):
    rows = visualglm_rows(tmp_path, 12)
    rows[9]["img"] = "5.jpg"
    (tmp_path / "5.jpg").rename(tmp_path / "hidden")
    assert len(contents(build(tmp_path, rows, max_rejected=1))) == 10
    (tmp_path / "hidden").rename(tmp_path / "5.jpg")
    cache = build(tmp_path, tmp_path / "train.jsonl")
    assert built == [4, 4, 4, 4]
    assert contents(cache) == contents(build(tmp_path, rows, out="clean"))


def change_row(folder, rows):
    rows[6]["label"] = "another"


def change_image_but_not_its_size(folder, rows):
    content = bytearray((folder / "7.jpg").read_bytes())
    content[14] ^= 1  # the pixel density
    (folder / "7.jpg").write_bytes(content)
    os.utime(folder / "7.jpg", (1, 1))


@pytest.mark.parametrize(
    ("change", "options", "sign"),
    [
        (change_row, {}, "row 7 of .*train.jsonl has changed"),
        (lambda folder, rows: rows.pop(), {}, "from row 10 of"),
        (lambda folder, rows: (rows.pop(), rows.pop()), {}, "from row 9 of"),
        (lambda folder, rows: save_picture(folder / "3.jpg", seed=99), {}, "3.jpg has changed"),
        (change_image_but_not_its_size, {}, "7.jpg has changed"),
        (lambda folder, rows: (folder / "2.jpg").unlink(), {"max_rejected": 1}, "2.jpg is gone"),
        (lambda folder, rows: None, {"exif": "ignore"}, "exif"),
        (lambda folder, rows: None, {"recipe": "chat"}, "recipe"),
        (lambda folder, rows: None, {"model": GlmLikeTokenizer()}, "tokenizer"),
    ],
)
def test_a_change_is_named_and_needs_overwrite(tmp_path, built, change, options, sign):
    rows = visualglm_rows(tmp_path, 10)
    cache = build(tmp_path, rows)
    before, shards = contents(cache), set(cache.glob("records-*"))
    change(tmp_path, rows)
    with pytest.raises(StaleCacheError, match=f"{sign}.*--overwrite"):
        build(tmp_path, rows, **options)
    assert contents(cache) == before
    build(tmp_path, rows, overwrite=True, **options)
    assert contents(cache) == contents(build(tmp_path, rows, out="clean", **options))
    assert not shards & set(cache.glob("records-*"))


def test_the_old_cache_stays_whole_when_an_overwrite_fails(tmp_path, built):
    rows = visualglm_rows(tmp_path, 10)
    cache = build(tmp_path, rows)
    mine = {"notes.txt", "cache-0123456789abcdef.arrow", "part-1-0123456789abcdef.parquet"}
    for name in mine:
        (cache / name).write_text("mine")
    with pytest.raises(DataError):
        build(
            tmp_path,
            [{**row, "label": "" if number == 9 else "new"} for number, row in enumerate(rows)],
            overwrite=True,
        )
    assert answers(cache) == [row["label"] for row in rows]
    build(tmp_path, [{**row, "label": "new"} for row in rows], overwrite=True)
    assert built[6:] == [2]
    assert answers(cache) == ["new"] * 10
    assert_holds_only_its_own(cache, besides=mine)


def test_a_reader_keeps_its_data_through_rebuilds_and_its_files_go_once_it_has(tmp_path, built):
    import pickle

    rows = visualglm_rows(tmp_path, 8)
    cache = build(tmp_path, rows)
    dataset, before = CachedDataset(cache), [labels for _, labels, _ in contents(cache)]
    pickled = pickle.dumps(dataset)
    for word in ("new", "newer"):
        build(tmp_path, [{**row, "label": word} for row in rows], overwrite=True)
    assert [item["labels"].tolist() for item in dataset] == before
    assert pickle.loads(pickled)[7]["labels"].tolist() == before[7]
    del dataset
    build(tmp_path, tmp_path / "train.jsonl")
    assert_holds_only_its_own(cache)
    with pytest.raises(CacheError, match="rebuilt"):
        pickle.loads(pickled)


def test_python_rows_are_reused_only_under_a_fingerprint(tmp_path, built):
    def rows(count):
        return ({"prompt": "p", "response": str(number)} for number in range(count))

    build(tmp_path, rows(6))
    with pytest.raises(StaleCacheError, match="fingerprint"):
        build(tmp_path, rows(6))
    for count, fingerprint in [(6, "v1"), (6, "v1"), (7, "v2")]:
        cache = build(tmp_path, rows(count), out="named", fingerprint=fingerprint)
    assert built == [4, 2, 4, 2, 1]
    assert answers(cache) == list("0123456")


@pytest.mark.parametrize("name", ["manifest.json", "images-*.lmdb"])
def test_a_damaged_cache_is_reported_and_overwrite_mends_it(tmp_path, name):
    rows = visualglm_rows(tmp_path, 3)
    cache = build(tmp_path, rows)
    expected = contents(cache)
    os.truncate(next(cache.glob(name)), 100)
    with pytest.raises(CacheError, match="--overwrite"):
        build(tmp_path, rows)
    assert contents(build(tmp_path, rows, overwrite=True)) == expected


def test_an_unfinished_builds_work_is_not_reused_with_another_tokenizer(tmp_path, built):
    class Shifted(GlmLikeTokenizer):
        def encode(self, text, add_special_tokens=True):
            return [token + 1 for token in super().encode(text, add_special_tokens)]

    rows = [*visualglm_rows(tmp_path, 8), {"img": "missing.jpg", "prompt": "p", "label": "l"}]
    with pytest.raises(DataError, match="rejected"):  # after all of its parts are written
        build(tmp_path, rows, model=GlmLikeTokenizer())
    cache = build(tmp_path, rows, model=Shifted(), max_rejected=1)
    assert contents(cache) == contents(build(tmp_path, rows, out="clean", model=Shifted(), max_rejected=1))


def test_a_part_is_not_reused_after_its_images_were_numbered_anew(tmp_path, built):
    rows = visualglm_rows(tmp_path, 8)
    shutil.copy(tmp_path / "0.jpg", tmp_path / "1.jpg")
    expected = contents(build(tmp_path, rows))
    # Two files become one image, so every later image's number falls by one, though no row or picture
    # changes.
    (tmp_path / "1.jpg").unlink()
    (tmp_path / "1.jpg").symlink_to(tmp_path / "0.jpg")
    cache = build(tmp_path, rows)
    assert read_manifest(cache).images == 7
    assert contents(cache) == expected
