"""Runs every contender on one cache, interleaved, and takes medians."""

import dataclasses
import json
import pickle
import statistics
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpucache._numbers import clamp
from gpucache.bench.baselines import export
from gpucache.bench.machine import hardware, run_watched
from gpucache.bench.trial import EAGER, LAZY, Trial
from gpucache.decode.backends.table import REFERENCE, installed_backends
from gpucache.decode.devices import resolve_device
from gpucache.errors import DecodeError, OptionError
from gpucache.loading.dataset import CachedDataset, for_measuring
from gpucache.loading.pixel_error import sample_errors

_EAGER_BYTES = 2 << 30  # the eager dataset is cut short where it would run out of memory
_BATCH_BYTES = 256 << 20
_SAMPLES_COMPARED = 128
_FLOAT_PIXEL_BYTES = 12


def compare(
    cache: Path, scratch: Path, *, samples: int, batch_size: int | None, threads: int, rounds: int
) -> dict[str, Any]:
    dataset = for_measuring(cache, limit=samples)
    recipe = dataset.source.about.recipe
    pixels = recipe.vision.pixels
    exported = export(dataset, scratch / "exported") if pixels else []
    if pixels is None or not any(exported):
        raise OptionError(f"{cache} has no images that a backend resizes, and this benchmark measures that.")
    views = [view for sample in exported for image in sample for view in image.geometry.views]
    sample_bytes = _FLOAT_PIXEL_BYTES * sum(view.height * view.width for view in views) // len(exported)
    batch_size = batch_size or clamp(_BATCH_BYTES // sample_bytes, 1, 32)
    lazy = Trial(
        cache=cache, samples=exported, pixels=pixels, batch_size=batch_size, threads=threads, backend=LAZY
    )
    trials = {
        EAGER: dataclasses.replace(lazy, backend=EAGER, samples=exported[: _EAGER_BYTES // sample_bytes]),
        LAZY: lazy,
    }
    on_gpu = resolve_device("auto").type == "cuda"
    for backend in installed_backends():
        where = "" if on_gpu or backend == REFERENCE else " (CPU operators)"
        trials[f"gpucache {backend}{where}"] = dataclasses.replace(lazy, backend=backend)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in trials}
    for name in tqdm([*trials] * rounds, desc="Measuring", unit=" runs"):
        runs[name].append(_run(name, trials[name], scratch))
    results = {name: _medians(runs[name]) for name in trials}
    return {
        "hardware": hardware(),
        "recipe": recipe.name,
        "images": sum(map(len, exported)),
        "batch_size": batch_size,
        "threads": threads,
        "rounds": rounds,
        "results": [
            {
                "name": name,
                **result,
                "ratio": result["images_per_second"] / results[LAZY]["images_per_second"],
                **_pixel_error(dataset, trials[name]),
            }
            for name, result in results.items()
        ],
    }


def _medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {measure: statistics.median(run[measure] for run in runs) for measure in runs[0]}


def _run(name: str, trial: Trial, scratch: Path) -> dict[str, float]:
    (scratch / "trial").write_bytes(pickle.dumps(trial))
    done, peak = run_watched([sys.executable, "-m", "gpucache.bench.trial", str(scratch / "trial")])
    if done.returncode:
        raise DecodeError(f"The run of {name} ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return {**json.loads(done.stdout.splitlines()[-1]), "peak_anonymous_mb": peak / 1e6}


def _pixel_error(dataset: CachedDataset, trial: Trial) -> dict[str, float]:
    errors = [0.0]  # the baselines are the reference
    if trial.backend not in (EAGER, LAZY):
        numbers = [number for number, sample in enumerate(trial.samples) if sample]
        errors = sample_errors(dataset, trial.backend, numbers[:_SAMPLES_COMPARED])
    return {"pixel_error_mean": statistics.mean(errors), "pixel_error_worst": max(errors)}


def table(report: dict[str, Any]) -> str:
    lines = [
        f"{report['hardware']}",
        f"{report['images']:,} images, recipe {report['recipe']}, batches of {report['batch_size']}, "
        f"{report['threads']} threads or workers, median of {report['rounds']}",
        "",
        f"{'':30}{'images/s':>9}{'ratio':>7}{'first batch':>13}{'peak memory':>13}"
        "  pixel error (mean, worst)",
    ]
    lines += [
        f"{row['name']:30}{row['images_per_second']:9,.0f}{row['ratio']:7.2f}"
        f"{row['first_batch_seconds']:11.2f} s"
        f"{row['peak_anonymous_mb']:10,.0f} MB  {row['pixel_error_mean']:.2f}, {row['pixel_error_worst']:.2f}"
        for row in report["results"]
    ]
    return "\n".join(lines)
