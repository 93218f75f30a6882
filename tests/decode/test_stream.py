"""The side stream and the threads that work on it."""

import threading

import pytest
import torch

from gpucache import CachedDataset, Collator, Decoder, GpuCachedLoader
from gpucache.decode.stream import SideStream
from tests.support.data import build, python, save_picture


def test_every_thread_that_uses_the_stream_is_first_bound_to_its_device(
    visualglm_cache, backend, monkeypatch
):
    bound, users, active = set(), set(), SideStream.active

    def note_use(stream):
        users.add(threading.current_thread())
        return active(stream)

    loader = GpuCachedLoader(visualglm_cache, batch_size=4, backend=backend, device="cpu")
    monkeypatch.setattr(SideStream, "bind_thread", lambda _: bound.add(threading.current_thread()))
    monkeypatch.setattr(SideStream, "active", note_use)
    list(loader)
    assert len(users) >= 2  # the reader and a decoder
    assert users <= bound


def test_a_decoder_that_is_dropped_unclosed_leaves_no_thread(visualglm_cache, backend):
    dataset, before = CachedDataset(visualglm_cache), set(threading.enumerate())
    decoder = Decoder(dataset, backend=backend, device="cpu")
    decoder(Collator(dataset)([dataset[0]]))
    started = set(threading.enumerate()) - before
    del decoder
    for thread in started:
        thread.join(10)
    assert started
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.cuda
@pytest.mark.parametrize("with_images", [True, False])
def test_a_rank_opens_no_context_on_another_ranks_gpu(visualglm_cache, tmp_path, backend, with_images):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cache = visualglm_cache if with_images else build(tmp_path, [{"prompt": "p", "response": "r"}] * 8)
    script = f"""
import gpucache, torch
with gpucache.GpuCachedLoader({str(cache)!r}, batch_size=4, device="cuda:1", backend={backend!r}) as loader:
    list(loader)
print([torch._C._cuda_hasPrimaryContext(card) for card in (0, 1)])
"""
    assert python("-c", script).stdout.splitlines()[-1] == "[False, True]"


@pytest.mark.cuda
def test_batches_survive_a_busy_training_stream(tmp_path, backend):
    """Each batch is read behind slow kernels and dropped at once, so memory reused too early would show."""
    rows = [
        {"img": save_picture(tmp_path / f"{n}.jpg", 300, 400, n), "prompt": "p", "label": "l"}
        for n in range(64)
    ]
    loader = GpuCachedLoader(
        build(tmp_path, rows), batch_size=4, shuffle=False, backend=backend, device="cuda"
    )
    expected = [batch["image"].cpu() for batch in loader]
    weights, copies = torch.randn(4096, 4096, device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            for _ in range(10):
                weights @ weights
            copies.append(batch["image"].clone())
    torch.cuda.synchronize()
    assert all((copy.cpu() - each).abs().mean() < 0.02 for copy, each in zip(copies, expected, strict=True))


@pytest.mark.cuda
def test_a_new_loader_for_each_evaluation_strands_no_memory(visualglm_cache, backend):
    reserved = []
    for _evaluation in range(8):
        with GpuCachedLoader(visualglm_cache, batch_size=26, backend=backend, num_threads=1) as loader:
            assert sum(len(batch["image"]) for batch in loader) == 26
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


@pytest.mark.cuda
def test_a_collated_batch_may_have_been_moved_to_the_gpu(visualglm_cache, backend):
    dataset = CachedDataset(visualglm_cache)
    collated = Collator(dataset)([dataset[0], dataset[1]])
    moved = {key: value.cuda() if torch.is_tensor(value) else value for key, value in collated.items()}
    decoder = Decoder(dataset, backend=backend)
    torch.testing.assert_close(dict(decoder(moved)), dict(decoder(collated)))
    decoder.close()


def test_staging_pictures_of_many_sizes_does_not_cost_a_batch_its_memory():
    stream = SideStream(torch.device("cpu"))
    stream.empty((4, 100_000), torch.float32).fill_(7)
    for power in range(12):
        stream.staging((3**power,))
    assert (stream.empty((4, 100_000), torch.float32) == 7).all()
