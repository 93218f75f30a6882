"""What every benchmark shares: its arguments, fresh processes, interleaved rounds and tables."""

import argparse
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from gpucache._host import usable_cpus
from gpucache.bench.machine import hardware

T = TypeVar("T")

CORES = usable_cpus()
Runs = dict[str, list[float]]


def parse_arguments(description: str | None, parts: Iterable[str] = ()) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG photographs; default: generated ones")
    parser.add_argument("--scratch", type=Path, default=Path(".benchmarks"), help="data is kept here")
    parser.add_argument("--rounds", type=int, default=5)
    if parts := list(parts):
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    options.scratch = options.scratch.absolute() / (options.photos.name if options.photos else "generated")
    options.scratch.mkdir(parents=True, exist_ok=True)
    print(hardware())
    return options


def run_parts(description: str | None, *parts: Callable[[argparse.Namespace], None]) -> None:
    by_name = {part.__name__: part for part in parts}
    options = parse_arguments(description, by_name)
    for name in options.parts:
        by_name[name](options)


def isolated(trial: Callable[[], T]) -> T:
    """Run in a new process, so that no trial inherits another's threads, heap or mapped pages."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision", "gpucache.loading.loader"])
    with ProcessPoolExecutor(1, context, _like_a_training_script) as pool:
        return pool.submit(trial).result()


def _like_a_training_script() -> None:
    multiprocessing.set_start_method("fork", force=True)
    warnings.filterwarnings("ignore", "Training has waited")


def interleave(trials: Mapping[str, Callable[[], float]], rounds: int) -> Runs:
    runs: Runs = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            runs[name].append(isolated(trial))
            print(f"  {name}: {runs[name][-1]:,.3f}", file=sys.stderr)
    return runs


def ratio(runs: Runs, name: str, baseline: str) -> float:
    """The median of each round's ratio, which a machine's slow minutes disturb least."""
    return statistics.median(own / other for own, other in zip(runs[name], runs[baseline], strict=True))


def warm(paths: Iterable[str | Path]) -> None:
    """Into the page cache, from which a virtual machine may drop files that lie idle."""
    buffer = bytearray(1 << 20)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def print_rates(title: str, runs: Runs, unit: str = "images/s", **columns: Mapping[str, str]) -> None:
    """Ratios are against the first contender."""
    rows = [
        [
            name,
            f"{statistics.median(own):,.{0 if min(own) > 100 else 1}f}",
            f"{ratio(runs, name, next(iter(runs))):.2f}",
            *(column.get(name, "") for column in columns.values()),
        ]
        for name, own in runs.items()
    ]
    print_table([title, unit, "ratio", *(name.replace("_", " ") for name in columns)], rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
