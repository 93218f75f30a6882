"""Caches and positions that commit 18cd7d4 made, against what that commit gave for them.

The archives are never recorded again. `tests/support/release.py` says what is in them.
"""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpucache import CachedDataset, GpuCachedLoader, ModelError, OptionError, StaleCacheError, build_cache
from gpucache._versions import transformers_version
from gpucache.builder.workers import worker
from gpucache.cli import main
from tests.support import models
from tests.support.data import contents, only_cache
from tests.support.release import (
    FACTORY_COMMAND,
    FACTORY_KINDS,
    KINDS,
    POSITIONS,
    build_from_python,
    build_kind,
    build_misread,
    factory_loaders,
    long_loader,
    model_options,
    run_loader,
)

BYTES_KINDS = [name for name, kind in KINDS.items() if kind.build["model"] == "bytes"]
# Their template ends an answer with nothing, so they taught a model that never stops.
WRONG_KINDS = ["llava", "slow-path"]


def usable(kind):
    if kind not in BYTES_KINDS and transformers_version() < (5, 3):
        pytest.skip("its model was saved by a newer transformers")
    return kind


@pytest.fixture(params=KINDS)
def name(request):
    return usable(request.param)


@pytest.fixture(params=[kind for kind in KINDS if kind not in WRONG_KINDS])
def right(request):
    return usable(request.param)


@pytest.mark.parametrize("kind", WRONG_KINDS)
@pytest.mark.parametrize("more", [{}, {"rows": None}], ids=["same rows", "more rows"])
def test_a_cache_that_lacks_its_stops_is_stale(release, kind, more):
    release("caches")
    before = manifest_of(f"caches/{usable(kind)}")
    with pytest.raises(StaleCacheError, match=r"without a stop token.*--overwrite"):
        build_kind(kind, **more)
    assert manifest_of(f"caches/{kind}") == before
    assert manifest_of(build_kind(kind, overwrite=True))["tokens"] > before["tokens"]


@pytest.fixture
def rows_built(monkeypatch):
    counts, write = [], worker.write_records
    monkeypatch.setattr(
        worker,
        "write_records",
        lambda job, chunk, *rest: counts.append(len(chunk)) or write(job, chunk, *rest),
    )
    return counts


def assert_same_run(ours, recorded):
    assert ours["state"] == recorded["state"]
    assert len(ours["batches"]) == len(recorded["batches"])
    for batch, expected in zip(ours["batches"], recorded["batches"], strict=True):
        assert batch.keys() == expected.keys()
        for key, value in expected.items():
            if isinstance(value, dict) and "float" in value["dtype"]:
                assert {**batch[key], "values": None} == {**value, "values": None}
                # About a level, because Pillow's versions resize in different orders and we follow suit.
                assert np.abs(np.subtract(batch[key]["values"], value["values"])).mean() < 0.02, key
            else:
                assert batch[key] == value, key


def manifest_of(cache):
    return json.loads(Path(cache, "manifest.json").read_text())


def test_a_cache_gives_the_recorded_batches_and_accepts_its_processor(release, name):
    recorded = release("caches")
    for options, run in zip(KINDS[name].loaders, recorded[name], strict=True):
        if transformers_version() >= (5, 0) or not options.get("pack"):
            assert_same_run(run_loader(f"caches/{name}", **model_options(name), **options), run)


def test_a_cache_refuses_another_processor(release, name):
    release("caches")
    other = {**model_options(name), "processor": models.tokenizer(["<new>", "<newer>"])}
    if KINDS[name].build["model"] == "text":
        other["processor"] = "bytes"
    with pytest.raises(ModelError, match="vocabulary"):
        GpuCachedLoader(f"caches/{name}", batch_size=1, **other)


def test_every_command_reads_a_cache(release, name):
    release("caches")
    limit = ["--max-length", "16"] if name == "text" else []
    for command in (["verify", "--decode"], ["info", *limit], ["show", *limit]):
        assert main([*command, f"caches/{name}"]) == 0


def test_a_cache_is_found_up_to_date(release, right, rows_built, capsys):
    release("caches")
    before = manifest_of(f"caches/{right}")
    after = manifest_of(build_kind(right))  # the files have moved, so this compares their content
    assert rows_built == []
    for key in (
        "identity",
        "settings",
        "policies",
        "tokenizer",
        "record_shards",
        "image_shards",
        "safe_length",
    ):
        assert after[key] == before[key], key
    build_kind(right, quiet=False)
    assert "up to date" in capsys.readouterr().out


def test_a_cache_whose_source_has_not_moved_is_up_to_date(release, capsys):
    release("caches")
    build_from_python()
    assert "up to date" in capsys.readouterr().out


def test_a_cache_can_be_extended(release, right, rows_built):
    recorded = release("caches")
    cache = build_kind(right, rows=None)
    assert rows_built == [3]
    ours = run_loader(cache, **model_options(right), **KINDS[right].loaders[0])
    assert_same_run(ours, recorded[f"{right}, extended"])


def test_a_new_build_of_the_same_data_is_the_same_cache(release, right):
    """So a position that was saved with the old one resumes with it."""
    release("caches")
    old, new = manifest_of(f"caches/{right}"), manifest_of(build_kind(right, out="new"))
    for key in (
        "identity",
        "recipe",
        "settings",
        "policies",
        "tokenizer",
        "samples",
        "tokens",
        "safe_length",
    ):
        assert new[key] == old[key], key
    assert new["notes"].keys() - {"image bytes as pixels"} == old["notes"].keys()


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("exempt", "the earlier release that built the cache read it differently"),
        ("context", "the earlier release that built the cache read it differently"),
        ("rejected", "the earlier release that built the cache read it differently"),
        ("labels", "now has other labels"),
        ("refused", "was rejected then, and can now be read"),
    ],
)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_cache_that_was_misread_opens_as_it_is_but_is_never_extended(release, case, reason, workers):
    if case in ("labels", "refused") and transformers_version() < (5, 3):
        pytest.skip("its tokenizer was trained by a newer library")
    recorded = release("misread")[case]
    before = manifest_of(case)
    for added in ("", '{"prompt": "More?", "response": "Yes."}\n'):
        with open(f"{case}.jsonl", "a") as rows:
            rows.write(added)
        with pytest.raises(StaleCacheError, match=f"row 2 of {case}.jsonl .*{reason}.*--overwrite"):
            build_misread(case, workers=workers)
    assert manifest_of(case) == before
    assert_same_run(run_loader(case), recorded)
    assert contents(build_misread(case, overwrite=True)) == contents(build_misread(case, out="new"))
    assert CachedDataset(case).row(2)["prompt"] == "More?"


def test_a_cache_keeps_its_split_when_it_is_extended_and_a_new_one_refuses_its_positions(release):
    release("caches")
    split = {"split": "val", "val_fraction": 0.3}
    old = GpuCachedLoader("caches/bytes-chat", batch_size=1, **split)
    before = [item["sample_id"] for item in old.dataset]
    with pytest.raises(OptionError, match="split_by"):
        GpuCachedLoader(build_kind("bytes-chat", out="new"), batch_size=1, **split).load_state_dict(
            old.state_dict()
        )
    after = [item["sample_id"] for item in CachedDataset(build_kind("bytes-chat", rows=None), **split)]
    assert [sample for sample in after if sample < 11] == before


def test_a_cache_of_documents_keeps_the_split_of_its_blocks(release):
    release("caches")
    whole = contents(f"caches/{usable('text')}", max_length=4)
    split = {"split": "val", "val_fraction": 0.25, "max_length": 4}
    held_out = [item["sample_id"] for item in CachedDataset("caches/text", **split)]
    assert held_out[:4] == [1, 7, 8, 15]  # as that commit has them
    assert contents("caches/text", **split) == [whole[sample_id] for sample_id in held_out]
    after = [item["sample_id"] for item in CachedDataset(build_kind("text", rows=None), **split)]
    assert after[: len(held_out)] == held_out


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fit"])
def test_a_cache_serves_as_a_source_without_its_files(release, kind):
    release("caches")
    expected = build_kind(usable(kind), out="from files")
    for path in (*Path().glob("*.jpg"), *Path().glob("*.jsonl")):
        path.unlink()
    options = {"workers": 1, "quiet": True, **KINDS[kind].build}
    cache = build_cache(f"caches/{kind}", out="from the cache", **options)
    limits = {**model_options(kind), **({"max_length": 16} if kind == "text" else {})}
    assert contents(cache, **limits) == contents(expected, **limits)


def test_a_source_that_may_have_been_misread_is_warned_of(release, capsys):
    release("misread")
    for source, out, is_warned in (
        ("exempt", "second", True),
        (build_misread("exempt", out="new"), "third", False),
    ):
        build_cache(source, out=out, model="bytes", recipe="chat", workers=1)
        assert ("is of format 1" in capsys.readouterr().out) == is_warned


def test_a_cache_of_shrunk_images_serves_as_a_source_for_the_same_sizes(release):
    release("caches")
    for path in (*Path().glob("*.jpg"), *Path().glob("*.jsonl")):
        path.unlink()
    cache = build_cache(f"caches/{usable('fit')}", out="new", workers=1, quiet=True, **KINDS["fit"].build)
    assert contents(cache) == contents("caches/fit")


@pytest.mark.parametrize("kind", FACTORY_KINDS)
def test_a_llamafactory_cache_serves_as_a_source_without_its_files(release, kind):
    release("llamafactory", kind)
    data, recipe = ("documents.jsonl", "text") if kind == "text" else ("chat.jsonl", "chat")
    options = {"model": "bytes", "exif": "ignore", "workers": 1, "quiet": True}
    expected = build_cache(data, out="from files", **options)
    for path in (*Path().glob("*.jpg"), *Path().glob("*.jsonl")):
        path.unlink()
    old = only_cache("caches")
    cache = build_cache(old, out="from the cache", **options)
    assert manifest_of(cache)["recipe"].startswith(recipe)
    limits = {"max_length": 16} if kind == "text" else {}
    assert contents(cache, **limits) == contents(expected, **limits)


def test_a_cache_is_checked_once_and_knows_only_where_its_old_rows_came_from(release, monkeypatch):
    release("caches")
    build_kind("bytes-chat")
    monkeypatch.setattr(worker, "rechecked", None)
    dataset = CachedDataset(build_kind("bytes-chat", rows=None))
    assert dataset.row(0) == {"__source__": "pairs-12.jsonl", "__row__": 1}
    assert dataset.row(len(dataset) - 1).keys() == {"prompt", "response", "__source__", "__row__"}


@pytest.mark.parametrize("way", POSITIONS)
def test_a_position_beyond_the_first_window_resumes(release, way):
    recorded = release("caches")[f"position, {way}"]
    loader = long_loader(POSITIONS[way][0])
    loader.load_state_dict(recorded["state"])
    assert [batch.sample_ids for batch in itertools.islice(loader, 2)] == recorded["following"]


@pytest.mark.parametrize("kind", FACTORY_KINDS)
def test_a_llamafactory_cache_gives_the_recorded_batches(release, kind):
    if transformers_version() < (5, 3):
        pytest.skip("its model was saved by a newer transformers")
    recorded = release("llamafactory", kind)[kind]
    cache = only_cache("caches")
    for options, run in zip(factory_loaders(kind), recorded["runs"], strict=True):
        assert_same_run(run_loader(cache, **options), run)


@pytest.mark.parametrize("kind", FACTORY_KINDS)
def test_llamafactory_finds_its_cache_again_and_extends_it(release, kind, rows_built, monkeypatch, capsys):
    datasets = pytest.importorskip("gpucache.integrations.llamafactory.datasets", exc_type=ImportError)
    family, dataset, _ = FACTORY_KINDS[kind]
    recorded = release("llamafactory", kind)[kind]
    (models.text_model() if family == "text" else models.model(family)).save_pretrained("model")
    cache = only_cache("caches")
    before = manifest_of(cache)
    # The cache's name follows from the dataset's folder, among other things.
    digest = datasets.digest
    monkeypatch.setattr(datasets, "digest", lambda key: digest([recorded["folder"], *key[1:]]))
    monkeypatch.setenv("GPUCACHE_ROOT", "restored afterwards")
    command = [*FACTORY_COMMAND, "overwrite_cache=false", "preprocessing_num_workers=1"]

    assert main(command) == 0
    assert rows_built == []
    assert manifest_of(cache)["identity"] == before["identity"]
    capsys.readouterr()
    assert main(command) == 0
    assert "up to date" in capsys.readouterr().out

    shutil.copy("all.jsonl", f"{dataset}.jsonl")
    assert main(command) == 0
    assert rows_built == [3]
    assert manifest_of(cache)["samples"] == before["samples"] + 3
    assert only_cache("caches") == cache
