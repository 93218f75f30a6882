"""gpucache beside its peers at 224 x 224, on web-sized and on 12-megapixel photographs."""

import argparse
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import contenders
from benchmarks.chart import draw
from benchmarks.contenders import Contender, images_per_second, pixel_error
from benchmarks.data import photo_set, twelve_megapixels
from benchmarks.harness import interleave, isolated, print_rates, ratio, run_parts
from gpucache.bench.machine import hardware

CHART = Path(__file__).parents[1] / "docs" / "peers.svg"
PEERS: Mapping[str, tuple[str, Contender]] = {
    "WebDataset": ("webdataset", contenders.webdataset),
    "SPDL": ("spdl", contenders.spdl),
    "FFCV": ("ffcv", contenders.ffcv),
    "bare DALI, CPU operators": ("nvidia.dali", contenders.bare_dali),
}
LAZY, RAW, FIT, LIMIT = "lazy DataLoader", "gpucache", "gpucache, --store fit", "decoding alone"
OURS: Mapping[str, Contender] = {RAW: contenders.ours, FIT: partial(contenders.ours, store="fit")}


def web(options: argparse.Namespace) -> None:
    if missing := [module for module, _ in PEERS.values() if find_spec(module) is None]:
        raise SystemExit(f"{', '.join(missing)} must be installed: run `make bench-peers`.")
    files = photo_set(options)
    field = {LAZY: contenders.lazy, **{name: peer for name, (_, peer) in PEERS.items()}, **OURS}
    errors = {name: isolated(partial(pixel_error, each, files.first(128))) for name, each in field.items()}
    trials = {name: partial(images_per_second, each, files) for name, each in field.items()}
    runs = interleave({**trials, LIMIT: partial(contenders.decoding_alone, files)}, options.rounds)
    print_rates("Web-sized photographs", runs, pixel_error=errors)
    print(f"\n{RAW} runs at {ratio(runs, RAW, LIMIT):.0%} of {LIMIT}.")
    draw(CHART, {name: ratio(runs, name, LAZY) for name in field}, errors, hardware())


def large(options: argparse.Namespace) -> None:
    files = photo_set(options, change=twelve_megapixels)
    field = {LAZY: contenders.lazy, **OURS}
    errors = {name: isolated(partial(pixel_error, each, files.first(128))) for name, each in OURS.items()}
    timed = {LAZY: 512, RAW: 1024, FIT: None}  # the DataLoader's whole epoch would take minutes
    trials = {name: partial(images_per_second, each, files, timed[name]) for name, each in field.items()}
    print_rates("12 megapixels", interleave(trials, options.rounds), pixel_error=errors)


if __name__ == "__main__":
    run_parts(__doc__, web, large)
