"""Batches that wait for DALI share a call of it, and each still gets its own pixels and its own errors."""

import threading

import pytest
import torch

from gpucache import CachedDataset, CacheError, Collator, DecodeError, Decoder, GpuCachedLoader
from gpucache.decode.backends import table
from gpucache.decode.backends.cpu import CpuBackend
from gpucache.decode.backends.dali import DaliBackend
from gpucache.decode.backlog import Backlog
from gpucache.decode.jobs import NO_SAMPLE
from gpucache.decode.threads import Threads
from tests.support import models
from tests.support.data import build, save_picture, visualglm_rows

pytest.importorskip("nvidia.dali")

PREFETCH = 4


def samples_in(runs):
    return [image.sample_id for run in runs for image in run]


@pytest.fixture
def behind(monkeypatch):
    """A loader whose first batch keeps DALI busy until the next three wait, and the samples of its calls."""

    def open_loader(cache, batch_size, fails_on=None):
        calls, has_begun, three_wait = [], threading.Event(), threading.Event()

        class Busy(DaliBackend):
            def accepts(self, image):
                if image.sample_id == batch_size:
                    assert has_begun.wait(60)
                if image.sample_id == PREFETCH * batch_size:  # of a fifth batch, which is kept from DALI
                    three_wait.set()
                return image.sample_id < PREFETCH * batch_size

            def decode(self, runs):
                has_begun.set()
                assert three_wait.wait(60)
                samples = samples_in(runs)
                if NO_SAMPLE not in samples:
                    calls.append(samples)
                if fails_on in samples:
                    raise RuntimeError("cannot decode it")
                return super().decode(runs)

        monkeypatch.setitem(table.BACKENDS, "busy", table.BackendKind(open=Busy))
        options = {"shuffle": False, "device": "cpu", "backend": "busy", "prefetch": PREFETCH}
        return GpuCachedLoader(cache, batch_size=batch_size, **options), calls

    return open_loader


@pytest.mark.filterwarnings("error:The dali backend")
@pytest.mark.parametrize("model", ["llava", "qwen2", "smolvlm"], ids=["one size", "many", "two views"])
def test_batches_that_share_a_call_get_the_pixels_that_each_gets_alone(tmp_path, behind, model):
    names = [save_picture(tmp_path / f"{n}.jpg", 60 + 15 * n, 200 - 11 * n, seed=n) for n in range(10)]
    rows = [{"image": name, "prompt": "p", "response": "r"} for name in names]
    dataset = CachedDataset(build(tmp_path, rows, model=models.processor(model)))
    loader, calls = behind(dataset, batch_size=2)
    batches = list(loader)
    assert calls == [[0, 1], [2, 3, 4, 5, 6, 7]]
    alone = Decoder(dataset, backend="dali", device="cpu")
    for batch in batches[:PREFETCH]:
        expected = alone(Collator(dataset)([dataset[sample] for sample in batch.sample_ids]))
        assert torch.equal(batch["pixel_values"], expected["pixel_values"])


def test_a_shared_call_has_at_most_64_images(tmp_path, behind):
    loader, calls = behind(build(tmp_path, visualglm_rows(tmp_path, 4 * 22 + 1)), batch_size=22)
    list(loader)
    assert [len(samples) for samples in calls] == [22, 44, 22]


@pytest.mark.filterwarnings("ignore:The dali backend failed")
def test_an_error_comes_with_its_own_batch_and_not_with_an_earlier_one(visualglm_cache, behind, monkeypatch):
    def fail_too(backend, runs, decode=CpuBackend.decode):
        if 5 in samples_in(runs):
            raise DecodeError("sample 5 is beyond the reference too")
        return decode(backend, runs)

    monkeypatch.setattr(CpuBackend, "decode", fail_too)
    loader, calls = behind(visualglm_cache, batch_size=2, fails_on=5)
    batches = iter(loader)
    assert [next(batches).sample_ids for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(DecodeError, match="sample 5"):
        next(batches)
    assert calls[1] == [2, 3, 4, 5, 6, 7]


@pytest.fixture
def keeping_up(monkeypatch):
    """A loader that never has work waiting for DALI when it reads on, and the samples of its calls."""

    def open_loader(cache, **options):
        calls = []

        class Noted(DaliBackend):
            def decode(self, runs):
                if NO_SAMPLE not in samples_in(runs):
                    calls.append(samples_in(runs))
                return super().decode(runs)

        def submit_and_wait(threads, *work, submit=Threads.submit_serial):
            future = submit(threads, *work)
            future.exception()
            return future

        monkeypatch.setattr(Threads, "submit_serial", submit_and_wait)
        monkeypatch.setitem(table.BACKENDS, "noted", table.BackendKind(open=Noted))
        options = {"batch_size": 2, "shuffle": False, "device": "cpu", "backend": "noted", **options}
        return GpuCachedLoader(cache, **options), calls

    return open_loader


@pytest.mark.parametrize(
    ("prefetch", "expected"),
    [(2, [[0, 1], [2, 3, 4, 5], [6, 7]]), (1, [[0, 1], [2, 3], [4, 5], [6, 7]])],
    ids=["in twos after the first", "alone where nothing would hide a longer call"],
)
def test_the_calls_of_a_loader_that_keeps_up(visualglm_cache, keeping_up, prefetch, expected):
    loader, calls = keeping_up(visualglm_cache, limit=8, prefetch=prefetch)
    assert [batch.sample_ids for batch in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert calls == expected


def test_a_damaged_image_never_reaches_dali_nor_stops_the_batch_before_it(tmp_path, keeping_up):
    rows = visualglm_rows(tmp_path, 8)
    cache = build(tmp_path, rows)
    image = (tmp_path / rows[5]["img"]).read_bytes()
    (shard,) = cache.glob("images-*.lmdb")
    shard.chmod(0o644)
    shard.write_bytes(shard.read_bytes().replace(image, image[::-1]))
    loader, calls = keeping_up(cache)
    batches = iter(loader)
    assert [next(batches).sample_ids for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(CacheError, match="fails its checksum"):
        next(batches)
    assert calls == [[0, 1], [2, 3]]


class Echo:
    """Its images are numbers, and so are their pictures."""

    def __init__(self):
        self.calls = []

    def decode(self, runs):
        self.calls.append(runs)
        return self.calls[-1]


def test_a_batch_whose_work_was_dropped_is_not_decoded():
    backend = Echo()
    backlog = Backlog(backend)
    first, dropped, last = (backlog.add([[number]]) for number in range(3))
    del dropped
    assert (first(), last()) == ([[0]], [[2]])
    assert backend.calls == [[[0], [2]]]


def test_batches_from_several_threads_may_be_decoded_out_of_order_and_still_once_each():
    backend = Echo()
    backlog = Backlog(backend)
    large, small, other = (backlog.add([images]) for images in ([0] * 64, [1], [2]))
    assert (small(), large(), other()) == ([[1]], [[0] * 64], [[2]])
    assert backend.calls == [[[1]], [[0] * 64], [[2]]]
