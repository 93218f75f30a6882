"""What the loader costs the training process: the host's share of the GPU path, the GIL, and waiting."""

import argparse
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import BATCH, decoding_alone, images_per_second, ours
from benchmarks.data import PhotoSet, photo_set
from benchmarks.harness import CORES, interleave, print_rates, print_table, run_parts, seconds, warm
from gpucache import CachedDataset, GpuCachedLoader
from gpucache.loading.reading import Reader
from gpucache.recipes import Example, Geometry, Pixels, Recipe, Resize, Tokens

_LAST_BATCHES = 32  # of an epoch, which have been read ahead, and before which the reading thread is alive
_SAMPLES_A_SECOND = 250
_SPIED_CPU_SECONDS = 40  # at a share of 5% that is 500 samples, and so an error of a twentieth


def share(options: argparse.Namespace) -> None:
    files = photo_set(options)
    trials = {
        "decoding": partial(decoding_alone, files.first(1280), threads=1),
        "plan, read, checksum, collate: first epoch": partial(_host_rate, files, warm_epochs=0),
        "the same, later epochs": partial(_host_rate, files, warm_epochs=1),
        "with feeding DALI and collecting from it, later epochs": partial(_dali_host_rate, files),
    }
    files.cache()
    files.cache("thumbnails", recipe=Thumbnails())
    print_rates("On one core", interleave(trials, options.rounds))


def _host_rate(files: PhotoSet, warm_epochs: int) -> float:
    """The first epoch of a process also pays for mapping each page."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    warm(files.cache().iterdir())
    reader = Reader(CachedDataset(files.cache()).source, batch_size=BATCH)

    def epoch(number: int) -> int:
        return sum(1 for _ in reader.read_from(reader.plan.start(number)))

    for number in range(warm_epochs):
        epoch(number)
    return files.count / seconds(partial(epoch, warm_epochs))


@dataclass(frozen=True, kw_only=True)
class Thumbnails(Recipe):
    """Its pictures are so small that copying and normalising them, which a GPU would do, takes no time."""

    name = "thumbnails"
    pixels = Pixels(cell=(8, 8), mean=(0.5,) * 3, std=(0.5,) * 3)

    def encode(self, example: Example) -> Tokens:
        ids = self.processor.encode(" ".join(turn.text for turn in example.turns))
        return Tokens([0, *ids], spans=[(1, 1 + len(ids))], slots=[0])

    def image_geometry(self, height: int, width: int) -> Geometry:
        return Geometry(resizes=(Resize(8, 8),), tokens=((0, 32),))


def _dali_host_rate(files: PhotoSet) -> float:
    """The real graph on CPU operators. Those run on DALI's own threads, whose time is left out."""
    options: dict[str, Any] = {"backend": "dali", "device": "cpu", "recipe": Thumbnails()}
    loader = GpuCachedLoader(files.cache("thumbnails"), batch_size=BATCH, **options)
    sum(1 for _ in loader)
    batches = iter(loader)
    next(batches)
    timed = len(loader) - _LAST_BATCHES
    began = _cpu_seconds_of_python_threads()
    sum(1 for _ in itertools.islice(batches, timed))
    return timed * BATCH / (_cpu_seconds_of_python_threads() - began)


def _cpu_seconds_of_python_threads() -> float:
    threads = (thread.ident for thread in threading.enumerate() if thread.ident)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)


def gil(options: argparse.Namespace) -> None:
    files = photo_set(options)
    trials = {
        store: partial(_gil_share, files.cache(store, store=store), options.scratch / "gil.txt")
        for store in ("raw", "fit", "pixels")
    }
    rows = [
        [name, f"{statistics.median(own):.1%}"] for name, own in interleave(trials, options.rounds).items()
    ]
    print_table(["--store", "the GIL's share of the loader's CPU time"], rows)


def _gil_share(cache: Path, profile: Path) -> float:
    """py-spy counts the moments at which a thread holds it."""
    loader = GpuCachedLoader(cache, batch_size=BATCH, device="cpu", num_threads=CORES)
    sum(1 for _ in loader)
    record = f"record --gil --nonblocking --format raw --rate {_SAMPLES_A_SECOND} --pid {os.getpid()}"
    command = [Path(sys.executable).with_name("py-spy"), *record.split(), "--output", profile]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as spy:
        assert spy.stdout is not None
        spy.stdout.readline()  # it has begun
        began = time.process_time()
        while (cpu_seconds := time.process_time() - began) < _SPIED_CPU_SECONDS:
            sum(1 for _ in loader)
        spy.send_signal(signal.SIGINT)
        spy.communicate()
    # A stack that changed while it was read can hold any bytes, line breaks among them.
    held = sum(map(int, re.findall(rb" (\d+)$", profile.read_bytes(), re.MULTILINE)))
    return held / _SAMPLES_A_SECOND / cpu_seconds


def waiting(options: argparse.Namespace) -> None:
    files = photo_set(options)
    steps = {"a sleep": time.sleep, "eager torch calls": _eager, "pure Python": _spin}
    trials = {name: partial(_waiting_share, files, step) for name, step in steps.items()}
    runs = interleave(trials, options.rounds)
    rows = [[name, f"{statistics.median(own):.1%}"] for name, own in runs.items()]
    print_table(["A step of twice a batch's cost, spent in", "waiting for data"], rows)


def _waiting_share(files: PhotoSet, step: Callable[[float], None]) -> float:
    """Timed from outside, not by the loader's own `stats()`."""
    loader = GpuCachedLoader(files.cache(), batch_size=BATCH, device="cpu", num_threads=CORES)
    batches = iter(loader)
    next(batches)
    cost = seconds(lambda: sum(1 for _ in itertools.islice(batches, 48))) / 48
    waited = trained = 0.0
    for _ in range(64):
        trained += seconds(partial(step, 2 * cost))
        waited += seconds(batches.__next__)
    return waited / (waited + trained)


def _eager(duration: float) -> None:
    """As a forward pass on a GPU does: Python, which lets go of the GIL only to launch each small kernel."""
    layer, values = torch.nn.Linear(8, 8), torch.ones(8)
    end = time.perf_counter() + duration
    while time.perf_counter() < end:
        layer(values)


def _spin(duration: float) -> None:
    end = time.perf_counter() + duration
    while time.perf_counter() < end:
        pass


def compiler(options: argparse.Namespace) -> None:
    files = photo_set(options)
    for store in ("raw", "fit", "pixels"):
        trials = {
            "with the compiled loop": partial(_rate, files, store, compiled=True),
            "without": partial(_rate, files, store, compiled=False),
        }
        print_rates(f"--store {store}", interleave(trials, options.rounds))


def _rate(files: PhotoSet, store: str, *, compiled: bool) -> float:
    if not compiled:
        sys.modules["gpucache.decode._normalise"] = None
    warm(files.cache(store, store=store).iterdir())
    return images_per_second(partial(ours, store=store), files)


if __name__ == "__main__":
    run_parts(__doc__, share, gil, waiting, compiler)
