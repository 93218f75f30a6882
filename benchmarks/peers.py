"""gpucache beside its peers at 224 x 224, on web-sized and on 12-megapixel photographs."""

import argparse
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import contenders
from benchmarks.chart import draw
from benchmarks.contenders import Contender, images_per_second, pixel_error
from benchmarks.data import PhotoSet, photo_set, twelve_megapixels
from benchmarks.harness import interleave, isolated, print_rates, ratio, run_parts, warm
from gpucache.bench.machine import hardware

MODULES = "webdataset", "spdl", "ffcv", "nvidia.dali"
LAZY, RAW, LIMIT = "lazy DataLoader", "gpucache", "decoding alone"
FIT, PIXELS = "gpucache, --store fit", "gpucache, --store pixels"
STORES = {RAW: "raw", FIT: "fit", PIXELS: "pixels"}
OURS: Mapping[str, Contender] = {
    name: partial(contenders.ours, store=store) for name, store in STORES.items()
}
# Whether the pictures are resized beforehand, and the JPEG quality.
FFCV = {
    "FFCV, whole JPEGs": (False, 90),
    "FFCV, small JPEGs of quality 95": (True, 95),
    "FFCV, small JPEGs of quality 100": (True, 100),
    "FFCV, raw pixels": (True, None),
}
PEERS: Mapping[str, Contender] = {
    "WebDataset": contenders.webdataset,
    "SPDL": contenders.spdl,
    "bare DALI, CPU operators": contenders.bare_dali,
    **{
        name: partial(contenders.ffcv, resized=small, quality=quality)
        for name, (small, quality) in FFCV.items()
    },
}


def web(options: argparse.Namespace) -> None:
    if missing := [module for module in MODULES if find_spec(module) is None]:
        raise SystemExit(f"{', '.join(missing)} must be installed: run `make bench-peers`.")
    files = photo_set(options)
    field = {LAZY: contenders.lazy, **PEERS, **OURS}
    errors = {name: isolated(partial(pixel_error, each, files.first(128))) for name, each in field.items()}
    trials = {name: partial(_warm_rate, name, each, files) for name, each in field.items()}
    runs = interleave({**trials, LIMIT: partial(contenders.decoding_alone, files)}, options.rounds)
    print_rates("Web-sized photographs", runs, pixel_error=errors, size_on_disk=_sizes(files))
    print(f"\n{RAW} runs at {ratio(runs, RAW, LIMIT):.0%} of {LIMIT}.")
    draw(options.scratch / "peers.svg", {name: ratio(runs, name, LAZY) for name in field}, errors, hardware())


def _warm_rate(name: str, contender: Contender, files: PhotoSet) -> float:
    contender(files, True)  # which writes what it reads, the first time
    warm(_files_of(name, files))
    return images_per_second(contender, files)


def _files_of(name: str, files: PhotoSet) -> list[Path]:
    if name in STORES:
        return list(files.cache(STORES[name]).iterdir())
    if name in FFCV:
        return [contenders.beton(files, *FFCV[name])]
    if name == "WebDataset":
        return list(contenders.tars(files).iterdir())
    return list(map(Path, files.paths()))


def _sizes(files: PhotoSet) -> dict[str, str]:
    """Against the photographs' own."""
    sizes = {
        name: sum(path.stat().st_size for path in _files_of(name, files)) for name in (LAZY, *PEERS, *OURS)
    }
    return {name: f"{size / sizes[LAZY]:.2f}" for name, size in sizes.items()}


def large(options: argparse.Namespace) -> None:
    files = photo_set(options, change=twelve_megapixels)
    field = {LAZY: contenders.lazy, **OURS}
    errors = {name: isolated(partial(pixel_error, each, files.first(128))) for name, each in OURS.items()}
    timed = {LAZY: 512, RAW: 1024, FIT: None, PIXELS: None}  # the DataLoader's whole epoch would take minutes
    trials = {name: partial(images_per_second, each, files, timed[name]) for name, each in field.items()}
    print_rates("12 megapixels", interleave(trials, options.rounds), pixel_error=errors)


if __name__ == "__main__":
    run_parts(__doc__, web, large)
