"""What `gpucache doctor` looks at."""

import itertools
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import simplejpeg
import torch

from gpucache._host import usable_cpus
from gpucache._photos import photo_like
from gpucache._text import printable
from gpucache.builder.build import build_cache
from gpucache.decode.backends import dali_install
from gpucache.decode.backends.checked import GPU_TOLERANCE
from gpucache.decode.backends.dali_graph import has_hardware_decoder
from gpucache.decode.backends.table import installed_backends
from gpucache.decode.driver import driver_cuda, why_the_gpu_is_unused
from gpucache.decode.normalisers import is_compiled
from gpucache.errors import GpuCacheError
from gpucache.loading.dataset import CachedDataset
from gpucache.loading.loader import GpuCachedLoader
from gpucache.loading.pixel_error import sample_errors

_SECONDS_MEASURED = 1.0
_GOOD_ENOUGH = 0.9  # of the best speed; fewer threads leave more of the host to training


class Check(NamedTuple):
    state: Literal["ok", "missing", "failed"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return printable(f"{self.state:9}{self.subject:18}{self.detail}")


def check_stack() -> Iterator[Check]:
    driver = driver_cuda()
    if driver:
        yield Check("ok", "driver", f"supports CUDA {driver[0]}.{driver[1]}")
    else:
        yield Check("missing", "driver", "nvidia-smi finds no GPU; the cpu backend needs none")
    if cause := why_the_gpu_is_unused():
        yield Check("failed", "torch", f"{torch.__version__} cannot use the GPU: {cause}")
    else:
        target = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU"
        yield Check("ok", "torch", f"{torch.__version__}, built for {target}")
    yield _check_dali()
    yield _check_normaliser()
    if not torch.cuda.is_available():
        yield Check("missing", "hardware decoder", "there is no GPU")
    elif has_hardware_decoder(torch.cuda.get_device_capability()):
        yield Check(
            "ok", "hardware decoder", f"{torch.cuda.get_device_name()} is of a generation that has one"
        )
    else:
        yield Check(
            "missing", "hardware decoder", f"{torch.cuda.get_device_name()} has none; CUDA kernels decode"
        )


def _check_dali() -> Check:
    if dali_install.missing():
        return Check("missing", "DALI", dali_install.install_command())
    try:
        build = dali_install.installed_build()
    except Exception as error:  # a broken native library fails in many ways
        return Check("failed", "DALI", f"{error}: {dali_install.install_command()} --force-reinstall")
    major, minor = build.cuda
    detail = f"{build.version}, built for CUDA {major}.{minor}"
    if not build.smooths_chroma:
        detail += "; on a GPU it coarsens small coloured text, so use backend='cpu' for that"
    return Check("ok", "DALI", detail)


def _check_normaliser() -> Check:
    if is_compiled():
        return Check("ok", "CPU normaliser", "compiled")
    remedy = "install a C compiler and Python's headers, and then gpucache again"
    return Check("missing", "CPU normaliser", f"a GPU needs none; for faster batches on the CPU, {remedy}")


def check_decoding() -> Iterator[tuple[str, Check]]:
    with tempfile.TemporaryDirectory() as folder:
        dataset = CachedDataset(_small_cache(Path(folder)))
        for backend in installed_backends():
            subject = f"backend {backend}"
            try:
                error = max(sample_errors(dataset, backend, range(len(dataset))))
            except GpuCacheError as failure:
                yield backend, Check("failed", subject, str(failure))
                continue
            where = "GPU" if torch.cuda.is_available() else "CPU"
            detail = f"a batch on the {where} is within {error:.2f} levels of Pillow's"
            yield backend, Check("ok" if error <= GPU_TOLERANCE else "failed", subject, detail)


def _small_cache(folder: Path) -> Path:
    jpegs = [
        simplejpeg.encode_jpeg(photo_like(375, 500, seed), 95, colorsubsampling="420") for seed in range(4)
    ]
    rows = [{"img": jpeg, "prompt": "What is it?", "label": "A test."} for jpeg in jpegs]
    return build_cache(rows, out=folder, model="bytes", workers=1, quiet=True)


def recommend(dataset: CachedDataset, backends: Sequence[str]) -> Iterator[str]:
    about = dataset.source.about
    if about.recipe.vision.pixels is None or not about.has_images:
        yield "\nThis cache has no images that a backend resizes, so the defaults serve."
        return
    yield "\nSamples a second from this cache, with nothing else running:"
    counts = sorted({min(2**power, usable_cpus()) for power in range(5)})
    speeds = {}
    for backend, threads in itertools.product(backends, counts):
        speeds[threads, backend] = _samples_per_second(dataset, backend, threads)
        yield f"  {backend:5}{threads:3} threads {speeds[threads, backend]:9,.0f}"
    good_enough = _GOOD_ENOUGH * max(speeds.values())
    threads, backend = min(setting for setting, speed in speeds.items() if speed >= good_enough)
    yield f"Recommended: backend={backend!r}, num_threads={threads}, if each rank has that many cores."


def _samples_per_second(dataset: CachedDataset, backend: str, threads: int) -> float:
    with (
        GpuCachedLoader(dataset, batch_size=8, backend=backend, num_threads=threads) as loader,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        began = time.perf_counter()
        samples = 0
        while (elapsed := time.perf_counter() - began) < _SECONDS_MEASURED:
            samples += len(next(batches).sample_ids)
    return samples / elapsed
