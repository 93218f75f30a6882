"""The real DALI graph on CPU operators, and on a GPU where there is one."""

import math
import re
import warnings
from importlib import metadata

import pytest
import torch
from PIL import Image

from gpucache import CachedDataset, Collator, DecodeError, Decoder, GpuCachedLoader
from gpucache.decode.backends import dali, dali_graph, dali_install
from gpucache.decode.backends.dali_graph import Chain, Tuning
from gpucache.decode.backends.dali_memory import MOST_IMAGES_PER_CALL
from gpucache.decode.jobs import NO_SAMPLE
from tests.support import models
from tests.support.data import ROOT, build, encoded, levels, picture, save_picture, visualglm_rows

nvidia_dali = pytest.importorskip("nvidia.dali")

A800, A10 = (8, 0), (8, 6)
PHOTOGRAPH = 3000, 4000


@pytest.fixture
def builds(monkeypatch):
    """The threads and the batch size of each pipeline that is built."""
    seen, real = [], nvidia_dali.Pipeline.build

    def build_and_note(pipeline):
        if not pipeline._built:  # noqa: SLF001
            seen.append((pipeline.num_threads, pipeline.max_batch_size))
        real(pipeline)

    monkeypatch.setattr(nvidia_dali.Pipeline, "build", build_and_note)
    return seen


@pytest.fixture
def calls(monkeypatch):
    """The samples' images in each run of a pipeline."""
    seen = []

    def note(chain, images):
        if images[0].sample_id != NO_SAMPLE:
            seen.append(images)
        return dali_graph.graph_inputs(chain, images)

    monkeypatch.setattr(dali, "graph_inputs", note)
    return seen


def on_cpu_operators(cache, **options):
    return GpuCachedLoader(cache, **{"shuffle": False, "backend": "dali", "device": "cpu", **options})


def photographs(folder, count, **options):
    (folder / "large.jpg").write_bytes(encoded(picture(300, 400).resize(PHOTOGRAPH[::-1]), subsampling=0))
    return build(folder, [{"img": "large.jpg", "prompt": "p", "label": "l"}] * count, **options)


def test_the_cuda_version_is_that_of_the_installed_wheel():
    names = [distribution.name.replace("_", "-") for distribution in metadata.distributions()]
    (major,) = {int(name[-3:-1]) for name in names if name.startswith("nvidia-dali-cuda")}
    assert dali_install.installed_build().cuda[0] == major


@pytest.mark.parametrize(
    ("digits", "smooth"), [(11889, False), (120140, False), (121105, True), (13088, True)]
)
def test_smooth_upsampling_is_asked_for_only_where_nvjpeg_has_it(monkeypatch, digits, smooth):
    monkeypatch.setattr(nvidia_dali, "__cuda_version__", digits)
    assert dali_graph.mixed_arguments(Tuning.for_card(A800), 10_000)["jpeg_fancy_upsampling"] is smooth


@pytest.mark.parametrize("card", [A800, A10])
def test_dali_accepts_the_gpu_graph_and_its_tuning(card):
    arguments = dali_graph.mixed_arguments(Tuning.for_card(card), 1_000_000)
    with nvidia_dali.Pipeline(batch_size=4, num_threads=1, device_id=None):
        outputs = dali_graph.define_graph(Chain(2, 2, crops=True), "lanczos", arguments)
        with pytest.raises(
            (KeyError, RuntimeError, TypeError), match="hw_decoder_lode"
        ):  # so DALI did look at the arguments
            dali_graph.define_graph(Chain(1, 1), "lanczos", {**arguments, "hw_decoder_lode": 0})
    assert [output.device for output in outputs] == ["gpu", "gpu"]


def test_the_check_catches_dali_giving_wrong_colours(visualglm_cache, monkeypatch):
    monkeypatch.setattr(nvidia_dali.types, "RGB", nvidia_dali.types.BGR)
    with pytest.raises(DecodeError, match="levels off"):
        list(on_cpu_operators(visualglm_cache, batch_size=4))


def test_the_check_catches_dali_failing_to_start(visualglm_cache, monkeypatch):
    monkeypatch.setattr(
        dali, "define_graph", lambda *given: dali_graph.define_graph(*given[:2], {"device": "?"})
    )
    with pytest.raises(DecodeError, match="failed to start"):
        list(on_cpu_operators(visualglm_cache, batch_size=4))


@pytest.mark.usefixtures("a_call_for_each_batch")
def test_dali_goes_on_after_a_batch_that_it_cannot_decode(visualglm_cache, monkeypatch):
    def garble_sample_nine(chain, images):
        images = [image._replace(data=image.data[:40]) if image.sample_id == 9 else image for image in images]
        return dali_graph.graph_inputs(chain, images)

    monkeypatch.setattr(dali, "graph_inputs", garble_sample_nine)
    with pytest.warns(UserWarning, match=r"samples \[7, 8, 9, 10, 11, 12, 13\]") as warned:
        batches = list(on_cpu_operators(visualglm_cache, batch_size=7))
    assert sum("dali backend" in str(warning.message) for warning in warned) == 1
    expected = list(on_cpu_operators(visualglm_cache, batch_size=7, backend="cpu"))
    assert torch.equal(batches[1]["image"], expected[1]["image"])
    for batch, on_cpu in zip(batches, expected, strict=True):
        assert levels(batch["image"], on_cpu["image"], 0.27) < 0.5


def test_the_pipeline_is_built_once_and_not_before_the_first_batch(tmp_path, builds):
    # Two resizes for the small picture, and three for the large one.
    names = [save_picture(tmp_path / f"{edge}.jpg", edge, edge + 30) for edge in (40, 300)]
    rows = [{"image": name, "prompt": "p", "response": "r"} for name in names * 2]
    loader = on_cpu_operators(build(tmp_path, rows, model=models.processor("smolvlm")), batch_size=2)
    assert builds == []
    for _epoch in range(2):
        list(loader)
    assert len(builds) == 1


@pytest.mark.filterwarnings("error:The dali backend")
@pytest.mark.parametrize(("widths", "pipelines"), [((60, 90, 60), 2), ((90, 60), 1), ((60, 60), 1)])
@pytest.mark.usefixtures("a_call_for_each_batch")
def test_the_graph_learns_to_crop_when_a_picture_needs_it(tmp_path, builds, widths, pipelines):
    names = [save_picture(tmp_path / f"{n}.jpg", 60, width, seed=n) for n, width in enumerate(widths)]
    rows = [{"image": name, "prompt": "p", "response": "r"} for name in names]
    processor = models.processor("llava")  # which cuts a square from the middle
    batches = on_cpu_operators(build(tmp_path, rows, model=processor), batch_size=1)
    for name, batch in zip(names, batches, strict=True):
        stock = processor.image_processor(Image.open(tmp_path / name), return_tensors="pt")["pixel_values"]
        assert levels(batch["pixel_values"], stock, processor.image_processor.image_std) <= 1.0
    assert len(builds) == pipelines


def test_closing_gives_dalis_pools_back_and_the_loader_still_works(visualglm_cache, monkeypatch):
    released, release = [], nvidia_dali.backend.ReleaseUnusedMemory
    monkeypatch.setattr(nvidia_dali.backend, "ReleaseUnusedMemory", lambda: released.append(release()))
    with on_cpu_operators(visualglm_cache, batch_size=26) as loader:
        (before,) = loader
        assert len(released) == 0
    assert len(released) == 1
    loader.set_epoch(0)
    (after,) = loader
    assert torch.equal(before["image"], after["image"])


@pytest.mark.parametrize(
    ("options", "view_pixels", "megabytes"),
    [
        ({}, 3000 * 224, (168, 18, 852)),
        ({"recipe": "chat", "max_pixels": 12_845_056}, 12_000_000, (168, 18, 864)),
    ],
    ids=["224 x 224", "full size"],
)
@pytest.mark.slow
def test_twelve_megapixels_on_sixteen_threads_take_under_a_gigabyte(
    tmp_path, builds, calls, options, view_pixels, megabytes
):
    """The threads and calls are a real run's. The buffers' sizes follow DALI's and nvImageCodec's source."""
    list(
        on_cpu_operators(
            photographs(tmp_path, 8, **options), batch_size=8 if not options else 2, num_threads=16
        )
    )
    ((threads, batch_size),) = builds
    arguments = dali_graph.mixed_arguments(Tuning.for_card(A800), largest_pixels=16_000_000)

    def hardware_decoder(images, pixels):
        """Its share of a call, rounded up to its five engines, at three bytes a pixel."""
        return 3 * pixels * 5 * math.ceil(arguments["hw_decoder_load"] * images / 5)

    hinted = arguments["preallocate_height_hint"] * arguments["preallocate_width_hint"]
    reserved_gpu = threads * arguments["device_memory_padding"] + hardware_decoder(batch_size, hinted)
    reserved_pinned = threads * 2 * arguments["host_memory_padding"]

    pixels, images = math.prod(PHOTOGRAPH), max(map(len, calls))
    on_threads = threads * pixels * (6 + 2 * 3)
    in_a_call = images * (3 * pixels + (2 * 3 + 12) * view_pixels)
    on_hardware = max(hardware_decoder(batch_size, hinted), hardware_decoder(images, pixels))
    grown = on_threads + in_a_call + on_hardware

    assert reserved_gpu + reserved_pinned < grown < 1e9
    assert [round(count / 1e6) for count in (reserved_gpu, reserved_pinned, grown)] == list(megabytes)


def test_ordinary_photographs_get_every_thread_and_whole_calls(tmp_path, builds, calls):
    name = save_picture(tmp_path / "a.jpg", 375, 500)
    cache = build(tmp_path, [{"img": name, "prompt": "p", "label": "l"}] * 64)
    list(on_cpu_operators(cache, batch_size=64, num_threads=16))
    assert builds == [(16, 64)]
    assert [len(images) for images in calls] == [64]


def giant_among_small_ones(folder):
    Image.new("RGB", (6000, 5000), "teal").save(folder / "giant.jpg")
    return build(folder, [*visualglm_rows(folder, 40), {"img": "giant.jpg", "prompt": "p", "label": "l"}])


def test_a_giant_among_small_pictures_never_reaches_dali(tmp_path, calls):
    (batch,) = on_cpu_operators(giant_among_small_ones(tmp_path), batch_size=41)
    assert [image.sample_id for images in calls for image in images] == list(range(40))
    assert len(batch["image"]) == 41


def test_a_rare_picture_of_a_few_megapixels_does_reach_dali(tmp_path, builds, calls):
    Image.new("RGB", (2400, 1600), "teal").save(tmp_path / "rare.jpg")
    rows = [*visualglm_rows(tmp_path, 40), {"img": "rare.jpg", "prompt": "p", "label": "l"}]
    list(on_cpu_operators(build(tmp_path, rows), batch_size=41, num_threads=16))
    assert [image.sample_id for images in calls for image in images] == list(range(41))
    assert builds == [(13, 64)]  # as many threads as can each hold it within the bound on memory


def test_a_batch_may_be_larger_than_one_call_of_dali(tmp_path):
    dataset = CachedDataset(build(tmp_path, visualglm_rows(tmp_path, MOST_IMAGES_PER_CALL + 3)))
    collated = Collator(dataset)(list(dataset))
    ours = Decoder(dataset, backend="dali", device="cpu")(collated)["image"]
    on_cpu = Decoder(dataset, backend="cpu", device="cpu")(collated)["image"]
    assert (ours - on_cpu).abs().mean(dim=(1, 2, 3)).max() < 1 / 255 / 0.27


def test_the_manual_explains_dalis_warnings_about_libraries_that_the_graph_does_not_use(monkeypatch):
    monkeypatch.setattr(nvidia_dali.backend, "cuda_checked", False)
    with warnings.catch_warnings(record=True) as warned:
        nvidia_dali.backend.check_cuda_runtime()  # as building a GPU pipeline does
    text = " ".join(str(warning.message) for warning in warned)
    libraries = re.findall(r"no longer shipped with CUDA runtime\. .*? (\w+) is typically", text)
    if not libraries:
        pytest.skip("this DALI finds all of its libraries")
    manual = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    section = manual.partition('## "no longer shipped with CUDA runtime"')[2].partition("\n## ")[0]
    assert [library for library in libraries if library not in section] == []


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:The dali backend")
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
def test_gpu_memory_for_twelve_megapixels_is_bounded_and_comes_back(tmp_path, visualglm_cache):
    def free_bytes():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    with GpuCachedLoader(visualglm_cache, batch_size=4, backend="dali") as loader:
        list(loader)  # loads DALI's kernels, which stay
    before = free_bytes()
    with GpuCachedLoader(photographs(tmp_path, 64), batch_size=16, backend="dali", num_threads=16) as loader:
        taken = before - min(free_bytes() for _ in loader)
    assert taken < 1e9
    assert before - free_bytes() < taken / 4
