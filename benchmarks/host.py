"""What the loader costs the training process: the host's share of the GPU path, and time spent waiting."""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.contenders import BATCH, decoding_alone
from benchmarks.data import PhotoSet, photo_set
from benchmarks.harness import CORES, interleave, print_rates, print_table, run_parts, seconds
from gpucache import CachedDataset, GpuCachedLoader
from gpucache.loading.reading import Reader


def share(options: argparse.Namespace) -> None:
    files = photo_set(options)
    trials = {
        "decoding": partial(decoding_alone, files.first(1280), threads=1),
        "plan, read, checksum, collate: first epoch": partial(_host_rate, files, warm_epochs=0),
        "the same, later epochs": partial(_host_rate, files, warm_epochs=1),
    }
    files.cache()
    print_rates("On one core", interleave(trials, options.rounds))


def _host_rate(files: PhotoSet, warm_epochs: int) -> float:
    """The first epoch of a process also pays for mapping each page."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    reader = Reader(CachedDataset(files.cache()).source, batch_size=BATCH)

    def epoch(number: int) -> int:
        return sum(1 for _ in reader.read_from(reader.plan.start(number)))

    for number in range(warm_epochs):
        epoch(number)
    return files.count / seconds(partial(epoch, warm_epochs))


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


if __name__ == "__main__":
    run_parts(__doc__, share, waiting)
