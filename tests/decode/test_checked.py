"""The wrapper that checks one backend against another, with the `cpu` backend spoiled as its candidate."""

import io
import logging
import threading
import weakref

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image

from gpucache import DecodeError, GpuCachedLoader
from gpucache.decode.backends import table
from gpucache.decode.backends.cpu import CpuBackend
from gpucache.decode.jobs import NO_SAMPLE
from tests.support.data import build, encoded, levels, page_of_text, picture


class Candidate(CpuBackend):
    """Records what it is given. Subclasses go wrong in the ways that a GPU's decoder can."""

    name = "candidate"
    serial = True

    def __init__(self, options):
        super().__init__(options)
        self.batches, self.closed = [], 0

    def decode(self, runs):
        samples = [image.sample_id for run in runs for image in run]
        if NO_SAMPLE not in samples:
            self.batches.append(samples)
            self.before_batch(len(self.batches))
        runs = [[self.spoil_image(image) for image in run] for run in runs]
        return [[self.spoil_view(view) for view in views] for views in super().decode(runs)]

    def close(self):
        self.closed += 1

    def before_batch(self, number):
        pass

    def spoil_image(self, image):
        return image

    def spoil_view(self, view):
        return view


class SwapsChannels(Candidate):
    def spoil_view(self, view):
        return view[..., [2, 1, 0]]


class Flips(Candidate):
    def spoil_view(self, view):
        return view.flip(1)


class Shifts(Candidate):
    def spoil_view(self, view):
        return view.roll(1, dims=2)


class CannotStart(Candidate):
    def spoil_image(self, image):
        raise RuntimeError("no driver")


class SpoilsOnlyJpegs(Candidate):
    def spoil_image(self, image):
        opened = Image.open(io.BytesIO(image.data))
        return as_png(image, opened.convert("L")) if opened.format == "JPEG" else image


class RepeatsChroma(Candidate):
    """As nvJPEG does before 12.1, which is coarser than libjpeg but no fault."""

    def spoil_image(self, image):
        return as_png(image, Image.fromarray(simplejpeg.decode_jpeg(image.data, fastupsample=True)))


def failing_on(*numbers):
    class Fails(Candidate):
        def before_batch(self, number):
            if number in numbers:
                raise RuntimeError("out of memory")

    return Fails


def as_png(image, pixels):
    return image._replace(data=np.frombuffer(encoded(pixels, "PNG"), np.uint8))


@pytest.fixture
def offer(monkeypatch, a_call_for_each_batch):
    """Puts a class in the table, as the first choice on a CPU. Returns the list of its instances."""

    def put(kind):
        instances = []

        def open_one(options):
            instances.append(kind(options))
            return instances[-1]

        monkeypatch.setitem(
            table.BACKENDS, "candidate", table.BackendKind(open=open_one, automatic_on=("cpu",))
        )
        return instances

    return put


def loader_of(cache, backend, batch_size=4):
    return GpuCachedLoader(cache, batch_size=batch_size, shuffle=False, device="cpu", backend=backend)


def pixels_of(loader):
    return torch.cat([batch["image"] for batch in loader])


def cache_of(folder, content):
    (folder / "picture").write_bytes(content)
    return build(folder, [{"img": "picture", "prompt": "p", "label": "l"}] * 4)


def test_auto_says_once_what_it_chose_and_why(visualglm_cache, caplog):
    table.log_once.cache_clear()
    with caplog.at_level(logging.INFO, "gpucache"):
        backends = [loader_of(visualglm_cache, "auto").backend for _ in range(2)]
    assert backends == ["cpu", "cpu"]
    assert caplog.messages == ["Decoding with the cpu backend, because the device is cpu."]


def test_a_backend_that_is_not_installed_is_passed_over_or_refused(visualglm_cache, monkeypatch):
    kind = table.BackendKind(open=Candidate, automatic_on=("cpu",), missing=lambda: "a wheel: pip install it")
    monkeypatch.setitem(table.BACKENDS, "candidate", kind)
    assert loader_of(visualglm_cache, "auto").backend == "cpu"
    with pytest.raises(DecodeError, match="pip install it"):
        loader_of(visualglm_cache, "candidate")


@pytest.mark.filterwarnings("error:The candidate")
def test_a_sound_backend_is_kept_and_gets_every_image_that_it_accepts(visualglm_cache, offer):
    class TakesEvenSamples(Candidate):
        def accepts(self, image):
            return image.sample_id % 2 == 0

    instances = offer(TakesEvenSamples)
    with loader_of(visualglm_cache, "auto", batch_size=13) as loader:
        assert torch.equal(pixels_of(loader), pixels_of(loader_of(visualglm_cache, "cpu")))
        assert loader.backend == "candidate"
        assert instances[0].closed == 0
    assert instances[0].batches == [list(range(0, 13, 2)), list(range(14, 26, 2))]
    assert instances[0].closed == 1


@pytest.mark.parametrize(
    ("kind", "sign"),
    [
        (SwapsChannels, "levels off"),
        (Flips, "levels off"),
        (Shifts, "levels off"),
        (CannotStart, "no driver"),
    ],
)
def test_a_faulty_backend_makes_auto_fall_back_and_an_explicit_choice_raise(
    visualglm_cache, offer, kind, sign
):
    instances = offer(kind)
    loader = loader_of(visualglm_cache, "auto")
    with pytest.warns(UserWarning, match=sign):
        pixels = pixels_of(loader)
    assert torch.equal(pixels, pixels_of(loader_of(visualglm_cache, "cpu")))
    assert loader.backend == "cpu"
    assert instances[0].batches == []
    assert instances[0].closed == 1

    explicit = loader_of(visualglm_cache, "candidate")
    for _attempt in range(2):
        with pytest.raises(DecodeError, match=sign):
            pixels_of(explicit)


def test_jpeg_decoding_is_checked_even_when_the_first_images_are_png(tmp_path, offer):
    offer(SpoilsOnlyJpegs)
    with pytest.raises(DecodeError, match="levels off"):
        pixels_of(loader_of(cache_of(tmp_path, encoded(picture(), "PNG")), "candidate"))


def test_coloured_text_does_not_condemn_a_decoder_that_repeats_chroma(tmp_path, offer):
    offer(RepeatsChroma)
    cache = cache_of(tmp_path, encoded(page_of_text((224, 224), ground="yellow", ink="blue"), quality=90))
    coarse, smooth = pixels_of(loader_of(cache, "candidate")), pixels_of(loader_of(cache, "cpu"))
    assert 3 < levels(coarse, smooth, 0.27) < 14  # beyond the tolerance, and within what the manual states


def test_a_batch_that_fails_is_redone_by_the_reference_and_the_backend_goes_on(visualglm_cache, offer):
    instances = offer(failing_on(1, 2, 4, 5))
    loader = loader_of(visualglm_cache, "auto")
    with pytest.warns(UserWarning, match="redone on the CPU: out of memory") as warned:
        pixels = pixels_of(loader)
    assert "samples [4, 5, 6, 7]" in str(warned[1].message)
    assert torch.equal(pixels, pixels_of(loader_of(visualglm_cache, "cpu")))
    assert len(instances[0].batches) == 7
    assert loader.backend == "candidate"


def test_nothing_of_a_failed_call_is_alive_when_the_backend_is_closed(visualglm_cache, offer):
    buffers, alive_at_close = weakref.WeakSet(), []

    class Fails(Candidate):
        def before_batch(self, number):
            held = torch.empty(1)
            buffers.add(held)
            raise RuntimeError("out of memory")

        def close(self):
            alive_at_close.append(len(buffers))

    offer(Fails)
    with pytest.warns(UserWarning, match="The candidate backend failed"):
        pixels_of(loader_of(visualglm_cache, "auto"))
    assert alive_at_close == [0]


@pytest.mark.parametrize(("choice", "tries", "final"), [("auto", 3, "cpu"), ("candidate", 7, "candidate")])
def test_only_auto_gives_up_a_backend_that_keeps_failing(visualglm_cache, offer, choice, tries, final):
    instances = offer(failing_on(*range(1, 8)))
    loader = loader_of(visualglm_cache, choice)
    with pytest.warns(UserWarning, match="The candidate backend failed"):
        pixels = pixels_of(loader)
    assert torch.equal(pixels, pixels_of(loader_of(visualglm_cache, "cpu")))
    assert len(instances[0].batches) == tries
    assert loader.backend == final


def test_a_backend_for_many_threads_gets_them_and_is_checked_once(visualglm_cache, offer):
    both_inside, checks = threading.Barrier(2, timeout=20), []

    class Parallel(Candidate):
        serial = False

        def spoil_image(self, image):
            if image.sample_id == NO_SAMPLE:
                checks.append(image)
            return image

        def before_batch(self, number):
            both_inside.wait()

    offer(Parallel)
    loader = GpuCachedLoader(visualglm_cache, batch_size=2, limit=2, device="cpu", num_threads=2)
    assert len(pixels_of(loader)) == 2
    assert not both_inside.broken
    assert len(checks) == 2  # the two probes
