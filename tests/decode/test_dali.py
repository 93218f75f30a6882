"""The real DALI graph on CPU operators, and what happens when it goes wrong."""

import logging
from importlib import metadata

import pytest
import torch

from gpucache import CachedDataset, Collator, DecodeError, Decoder, GpuCachedLoader
from gpucache.decode import engine
from gpucache.decode.backends import dali
from tests.support.data import build, save_picture, visualglm_rows

pipelines = pytest.importorskip("nvidia.dali")


@pytest.fixture
def auto_takes_dali(monkeypatch):
    monkeypatch.setattr(engine, "automatic_backend", lambda device: ("dali", "this test says so"))


def first_pixels(cache, **options):
    return next(iter(GpuCachedLoader(cache, batch_size=4, device="cpu", **options)))["image"]


def test_smooth_upsampling_is_asked_for_only_where_nvjpeg_has_it():
    names = [each.name.replace("_", "-") for each in metadata.distributions()]
    (major,) = {int(name[-3:-1]) for name in names if name.startswith("nvidia-dali-cuda")}
    assert dali.installed_build()[1][0] == major
    arguments = dali.mixed_arguments(dali.Tuning.for_card((8, 0)), (100, 100))
    assert arguments["jpeg_fancy_upsampling"] == (major > 11)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6)])
def test_dali_accepts_the_gpu_graph_and_its_tuning(capability):
    arguments = dali.mixed_arguments(dali.Tuning.for_card(capability), (1000, 1000))
    with pipelines.Pipeline(batch_size=4, num_threads=1, device_id=None):
        outputs = dali.define_graph(2, 2, "lanczos", arguments)
    assert [output.device for output in outputs] == ["gpu", "gpu"]
    assert (arguments["hw_decoder_load"] > 0) == (capability == (8, 0))


def test_auto_says_once_what_it_chose_and_why(visualglm_cache, caplog):
    engine._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gpucache"):
        backends = [GpuCachedLoader(visualglm_cache, batch_size=1, device="cpu").backend for _ in range(2)]
    assert backends == ["cpu", "cpu"]
    assert caplog.messages == ["Decoding with the cpu backend, because the device is cpu."]


def swap_channels(monkeypatch):
    monkeypatch.setattr(pipelines.types, "RGB", pipelines.types.BGR)


def refuse_to_start(monkeypatch):
    define = dali.define_graph
    monkeypatch.setattr(dali, "define_graph", lambda *given: define(*given[:3], {"device": "mixed"}))


@pytest.mark.parametrize(
    ("spoil", "sign"), [(swap_channels, "off the CPU's"), (refuse_to_start, "failed to start")]
)
def test_a_faulty_dali_makes_auto_fall_back_and_an_explicit_choice_raise(
    visualglm_cache, auto_takes_dali, monkeypatch, spoil, sign
):
    spoil(monkeypatch)
    with pytest.warns(UserWarning, match=sign):
        pixels = first_pixels(visualglm_cache)
    assert torch.equal(pixels, first_pixels(visualglm_cache, backend="cpu"))
    with pytest.raises(DecodeError, match=sign):
        first_pixels(visualglm_cache, backend="dali")


def test_a_batch_that_fails_is_redone_on_the_cpu_and_dali_goes_on(visualglm_cache, monkeypatch):
    run, calls = dali.DaliBackend._run, []

    def garble_the_second(self, images):
        calls.append(len(images))
        return run(
            self, [each._replace(data=each.data[:40]) for each in images] if len(calls) == 2 else images
        )

    monkeypatch.setattr(dali.DaliBackend, "_run", garble_the_second)
    options = {"batch_size": 7, "shuffle": False, "device": "cpu"}
    with pytest.warns(UserWarning, match=r"samples \[7, 8, 9, 10, 11, 12, 13\]") as warned:
        batches = list(GpuCachedLoader(visualglm_cache, backend="dali", **options))
    expected = list(GpuCachedLoader(visualglm_cache, backend="cpu", **options))
    assert (len([each for each in warned if "DALI" in str(each.message)]), calls) == (1, [7, 7, 7, 5])
    assert torch.equal(batches[1]["image"], expected[1]["image"])
    assert all(
        (ours["image"] - cpu["image"]).abs().mean() < 0.01
        for ours, cpu in zip(batches, expected, strict=True)
    )


def giant_among_small_ones(folder):
    from PIL import Image

    Image.new("RGB", (6000, 5000), "teal").save(folder / "giant.jpg")
    return build(folder, [*visualglm_rows(folder, 40), {"img": "giant.jpg", "prompt": "p", "label": "l"}])


def test_a_giant_among_small_pictures_never_reaches_dali(tmp_path, monkeypatch):
    run, seen = dali.DaliBackend._run, []
    monkeypatch.setattr(
        dali.DaliBackend, "_run", lambda self, images: seen.extend(images) or run(self, images)
    )
    (batch,) = GpuCachedLoader(giant_among_small_ones(tmp_path), batch_size=41, backend="dali", device="cpu")
    assert sorted(image.sample_id for image in seen) == list(range(40))
    assert len(batch["image"]) == 41


def test_a_batch_may_be_larger_than_one_call_of_dali(tmp_path):
    dataset = CachedDataset(build(tmp_path, visualglm_rows(tmp_path, dali.MAX_BATCH + 3)))
    collated = Collator(dataset)(list(dataset))
    ours, cpu = (
        Decoder(dataset, backend=backend, device="cpu")(collated)["image"] for backend in ("dali", "cpu")
    )
    assert (ours - cpu).abs().mean(dim=(1, 2, 3)).max() < 1 / 255 / 0.27


@pytest.mark.cuda
def test_auto_takes_dali_on_a_gpu_and_keeps_it(visualglm_cache):
    loader = GpuCachedLoader(visualglm_cache, batch_size=4)
    assert all(batch["image"].is_cuda and batch["input_ids"].is_cuda for batch in loader)
    assert loader.backend == "dali"


@pytest.mark.cuda
def test_gpu_memory_does_not_follow_a_giant(tmp_path):
    loader = GpuCachedLoader(
        giant_among_small_ones(tmp_path), batch_size=4, backend="dali", shuffle=False, prefetch=1
    )
    free = [torch.cuda.mem_get_info()[0] for _ in loader]
    assert free[4] - free[-1] < 6000 * 5000 * 3 / 2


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
