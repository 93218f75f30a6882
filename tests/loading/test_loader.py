import json
import pickle
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gpucache import Batch, CachedDataset, Collator, Decoder, GpuCachedLoader, OptionError, _host
from gpucache.decode.engine import Engine
from gpucache.decode.host_decoder import HostDecoder
from gpucache.loading import stats
from tests.support.data import build, python, save_picture, visualglm_rows


def ids(batches):
    return [batch.sample_ids for batch in batches]


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("gpucache")]


def test_only_a_finished_pass_moves_on_to_the_next_epoch(visualglm_cache):
    loader = GpuCachedLoader(visualglm_cache, batch_size=4)
    interrupted = next(iter(loader)).sample_ids
    first, second = ids(loader), ids(loader)
    assert interrupted == first[0]
    assert first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(26))
    assert len(loader) == len(first) == 7
    loader.set_epoch(1)
    assert ids(loader) == second
    assert len(ids(GpuCachedLoader(visualglm_cache, batch_size=4, drop_last=True))) == 6


@pytest.mark.parametrize(
    "options",
    [{}, {"group_by_length": True}, {"pack": True, "max_length": 400}],
    ids=["plain", "grouped", "packed"],
)
def test_resuming_at_every_step_gives_the_same_tail(chat_cache, options):
    options = {"batch_size": 5, "rank": 1, "world_size": 2, "device": "cpu", **options}
    loader = GpuCachedLoader(chat_cache, **options)
    loader.set_epoch(2)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(json.loads(json.dumps(loader.state_dict())))
    next_epoch = ids(loader)
    for consumed, state in enumerate(states):
        resumed = GpuCachedLoader(chat_cache, **options)
        resumed.load_state_dict(state)
        resumed.set_epoch(2)
        assert len(resumed) == len(batches)
        for ours, expected in zip(resumed, batches[consumed:], strict=True):
            torch.testing.assert_close(dict(ours), dict(expected), rtol=0, atol=0)
        assert ids(resumed) == next_epoch


def test_resuming_decodes_nothing_that_it_skips(visualglm_cache, monkeypatch):
    loader = GpuCachedLoader(visualglm_cache, batch_size=4, backend="cpu")
    seen = [sample for _, batch in zip(range(3), loader, strict=False) for sample in batch.sample_ids]
    state, decoded, decode = loader.state_dict(), [], HostDecoder.steps
    monkeypatch.setattr(
        HostDecoder,
        "steps",
        lambda self, image, views: decoded.append(image.sample_id) or decode(self, image, views),
    )
    loader.load_state_dict(state)
    list(loader)
    assert sorted(seen + decoded) == list(range(26))


def test_another_epoch_discards_a_loaded_position(visualglm_cache):
    loader = GpuCachedLoader(visualglm_cache, batch_size=4)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert len(ids(loader)) == 7


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"shuffle": False},
        {"max_length": 999},
        {"max_pixels": 9999},
        {"group_by_length": True},
        {"limit": 9},
        {"split": "train", "val_fraction": 0.5},
    ],
)
def test_a_state_is_refused_by_the_name_of_what_changed(chat_cache, change):
    state = GpuCachedLoader(chat_cache, batch_size=4).state_dict()
    with pytest.raises(OptionError, match=next(iter(change))):
        GpuCachedLoader(chat_cache, batch_size=4, **change).load_state_dict(state)


@pytest.mark.parametrize("changed", ["a row", "an image"])
def test_a_state_is_refused_on_other_data_of_the_same_size_and_recipe(tmp_path, changed):
    rows = visualglm_rows(tmp_path, 3)
    state = GpuCachedLoader(build(tmp_path, rows), batch_size=1).state_dict()
    GpuCachedLoader(build(tmp_path, rows, out="same"), batch_size=1).load_state_dict(state)
    if changed == "a row":
        rows[1]["label"] = "答案 9"
    else:
        save_picture(tmp_path / rows[1]["img"], 41, 55, seed=99)
    with pytest.raises(OptionError, match="another cache"):
        GpuCachedLoader(build(tmp_path, rows, out="other"), batch_size=1).load_state_dict(state)


def test_a_state_from_another_cache_or_version_is_refused(chat_cache, visualglm_cache):
    loader, state = (
        GpuCachedLoader(chat_cache, batch_size=4),
        GpuCachedLoader(visualglm_cache, batch_size=4).state_dict(),
    )
    for wrong, sign in [(state, "another cache"), ({**state, "version": 9}, "version 9"), ({}, "state_dict")]:
        with pytest.raises(OptionError, match=sign):
            loader.load_state_dict(wrong)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"backend": "gpu"},
        {"dtype": torch.int8},
        {"device": "nowhere"},
        {"rank": 2, "world_size": 2},
        {"world_size": 2},
        {"split": "val"},
        {"val_fraction": 2, "split": "val"},
        {"pack": True},
        {"drop_last": True, "batch_size": 99},
        {"num_threads": 0},
    ],
)
def test_wrong_options_are_refused_by_name(visualglm_cache, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        GpuCachedLoader(visualglm_cache, **{"batch_size": 2, **options})


def test_batches_stay_valid_and_writable_after_the_loader_is_closed(visualglm_cache, backend):
    with GpuCachedLoader(visualglm_cache, batch_size=2, backend=backend) as loader:
        held = [(batch, batch["image"].clone()) for batch in loader]
        for batch in loader:
            batch["labels"].fill_(7)
            batch["image"].zero_()
    assert all(torch.equal(batch["image"], copy) and batch["image"].is_contiguous() for batch, copy in held)
    assert all((batch["labels"] != 7).any() for batch, _ in held)


def test_a_batch_keeps_its_attributes_when_moved_or_pickled(visualglm_cache):
    batch = next(iter(GpuCachedLoader(visualglm_cache, batch_size=3, shuffle=False)))
    for moved in (batch.to("cpu", torch.bfloat16), pickle.loads(pickle.dumps(batch.to(torch.bfloat16)))):
        assert isinstance(moved, Batch)
        assert moved.sample_ids == [0, 1, 2]
        assert moved.num_tokens == batch.num_tokens
        assert moved.loss_weight == 1
        assert moved["image"].dtype == torch.bfloat16
        assert moved["labels"].dtype == torch.int64


def test_global_thread_settings_and_random_state_are_untouched(visualglm_cache, backend):
    def state():
        in_new_thread = []
        thread = threading.Thread(target=lambda: in_new_thread.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        return (
            torch.get_num_threads(),
            in_new_thread,
            random.getstate(),
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
        )

    before = state()
    assert all(state() == before for _ in GpuCachedLoader(visualglm_cache, batch_size=9, backend=backend))


def test_prefetching_is_bounded_and_break_leaves_no_thread(visualglm_cache, monkeypatch, backend):
    started, start, enough = [], Engine.start, threading.Event()

    def count(engine, batch, dtype, copies):
        started.append(batch)
        if len(started) == 4:
            enough.set()
        return start(engine, batch, dtype, copies=copies)

    monkeypatch.setattr(Engine, "start", count)
    for _ in GpuCachedLoader(visualglm_cache, batch_size=1, prefetch=3, backend=backend):
        assert enough.wait(60)  # three more are started while this one is in use
        time.sleep(0.05)
        break
    assert len(started) == 4
    assert our_threads() == []


@pytest.mark.parametrize(
    "stage",
    [
        "gpucache.decode.host_decoder.HostDecoder.steps",
        "gpucache.loading.samples.cached.CachedSamples.locate",
    ],
)
def test_an_error_in_a_thread_reaches_the_caller(visualglm_cache, monkeypatch, stage):
    monkeypatch.setattr(stage, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(GpuCachedLoader(visualglm_cache, batch_size=2, backend="cpu"))
    assert our_threads() == []


def test_an_older_pass_cannot_go_on_after_a_newer_one(visualglm_cache):
    loader = GpuCachedLoader(visualglm_cache, batch_size=2)
    older = iter(loader)
    next(older)
    assert len(list(loader)) == 13
    with pytest.raises(OptionError, match="newer"):
        next(older)


def test_exit_is_clean_in_mid_epoch_and_on_ctrl_c(visualglm_cache, backend):
    script = f"""
import os, signal, gpucache
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
open_loader = lambda: gpucache.GpuCachedLoader({str(visualglm_cache)!r}, batch_size=2, backend={backend!r})
try:
    for batch in open_loader():
        os.kill(os.getpid(), signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
abandoned = iter(open_loader())
next(abandoned)
"""
    done = python("-c", script)
    assert done.stdout.strip() == "interrupted"
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_three_parts_work_in_a_data_loader_beside_open_loaders(chat_cache, method):
    options = {"batch_size": 8, "shuffle": False}
    training = iter(GpuCachedLoader(chat_cache, **options))
    next(training)
    dataset = CachedDataset(chat_cache)
    decode = Decoder(dataset)
    collated = DataLoader(
        dataset, collate_fn=Collator(dataset), num_workers=1, multiprocessing_context=method, **options
    )
    for ours, expected in zip(map(decode, collated), GpuCachedLoader(dataset, **options), strict=True):
        torch.testing.assert_close(dict(ours), dict(expected), rtol=0, atol=0)
        assert ours.sample_ids == expected.sample_ids
        assert ours.num_tokens == expected.num_tokens
    assert len(list(training)) == 7
    decode.close()


def test_items_are_fresh_and_indexed_like_a_list(visualglm_cache):
    dataset = CachedDataset(visualglm_cache)
    dataset[0].pop("input_ids")[:] = 0
    assert dataset[np.int64(0)]["input_ids"].any()
    assert dataset[-1]["sample_id"] == 25
    with pytest.raises(IndexError):
        dataset[26]


def test_decoding_works_in_inference_mode(visualglm_cache):
    dataset = CachedDataset(visualglm_cache)
    with torch.inference_mode():
        decoder = Decoder(dataset)
        alone = decoder(Collator(dataset)([dataset[0]]))
        assert torch.equal(
            alone["image"], next(iter(GpuCachedLoader(dataset, batch_size=1, shuffle=False)))["image"]
        )
    decoder.close()


def test_default_threads_respect_affinity_quota_and_ranks(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert _host.cpu_quota(tmp_path) == float("inf")
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("250000\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert _host.cpu_quota(tmp_path) == 2.5
    (tmp_path / "cpu.max").write_text("1600000 100000\n")
    assert _host.cpu_quota(tmp_path) == 16
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for quota, share in [(float("inf"), 3), (16, 2), (0.5, 1)]:
        monkeypatch.setattr(_host, "cpu_quota", lambda quota=quota: quota)
        assert _host.cpus_per_rank() == share


def test_stats_count_the_batches(visualglm_cache):
    loader = GpuCachedLoader(visualglm_cache, batch_size=4)
    list(loader)
    assert loader.stats()["batches"] == 7
    assert loader.stats()["training_seconds"] > 0


@pytest.mark.parametrize(("read", "decode", "stage"), [(0.9, 0.1, "read"), (0.1, 0.9, "decode")])
def test_a_lasting_wait_is_blamed_on_its_stage_with_one_warning(read, decode, stage, recwarn):
    waits = stats.Waits()
    for number in range(201):
        waits.add(read=read, decode=decode, first=number == 0)
        waits.training += 3 * (number > 0)
    assert waits.summary()["wait_share"] == pytest.approx(0.25)
    assert waits.summary()["bottleneck"] == stage
    (warning,) = recwarn
    assert stage[:4] in str(warning.message).lower()
