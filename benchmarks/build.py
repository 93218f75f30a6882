"""A build against the work that no build can avoid, and on storage that is slow to answer."""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import simplejpeg
import xxhash

from benchmarks.data import PhotoSet, photo_set
from benchmarks.harness import CORES, interleave, print_rates, run_parts, seconds
from gpucache import build_cache

LATENCY = 0.05


def local(options: argparse.Namespace) -> None:
    files = photo_set(options)
    trials = {"read, hash and check alone": partial(_bare_rate, files), "build": partial(_build_rate, files)}
    print_rates("Warm local disk", interleave(trials, options.rounds))


def slow(options: argparse.Namespace) -> None:
    files = photo_set(options)
    trials = {"serial reader": partial(_serial_rate, files.first(64)), "build": partial(_build_rate, files)}
    delayed = {name: partial(_with_latency, trial) for name, trial in trials.items()}
    print_rates(f"{LATENCY * 1000:.0f} ms for each stat and open", interleave(delayed, options.rounds))


def _check(path: str) -> None:
    content = Path(path).read_bytes()
    xxhash.xxh3_64_intdigest(content)
    simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=False)


def _bare_rate(files: PhotoSet) -> float:
    with ProcessPoolExecutor(CORES) as pool:
        return files.count / seconds(lambda: list(pool.map(_check, files.paths(), chunksize=64)))


def _serial_rate(files: PhotoSet) -> float:
    return files.count / seconds(lambda: list(map(_check, files.paths())))


def _build_rate(files: PhotoSet) -> float:
    out = files.folder / "cache-timed"
    shutil.rmtree(out, ignore_errors=True)
    return files.count / seconds(lambda: build_cache(files.manifest, out=out, model="bytes", quiet=True))


def _with_latency(trial: Callable[[], float]) -> float:
    """Delays each call that would go to a file server: two a file for a build, one for the serial reader."""

    def wait(path: object) -> None:
        if str(path).endswith(".jpg"):
            time.sleep(LATENCY)

    def lstat(path: str, real: Callable[..., Any] = os.lstat, **options: Any) -> Any:
        wait(path)
        return real(path, **options)

    sys.addaudithook(lambda event, arguments: wait(arguments[0]) if event == "open" else None)
    os.lstat = lstat  # type: ignore[assignment]
    return trial()


if __name__ == "__main__":
    run_parts(__doc__, local, slow)
