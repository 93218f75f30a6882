"""Check the driver, torch and DALI, decode a batch on each backend, and recommend settings for a cache."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cache", metavar="DIR", type=Path, nargs="?", help="measure this cache too")


def run(options: argparse.Namespace) -> int:
    from gpucache.cli._checks import check_decoding, check_stack, recommend
    from gpucache.loading.dataset import for_measuring

    dataset = options.cache and for_measuring(options.cache)
    working = []
    for check in check_stack():
        print(check, flush=True)
    for backend, check in check_decoding():
        print(check, flush=True)
        if check.state == "ok":
            working.append(backend)
    if dataset and working:
        for line in recommend(dataset, working):
            print(line, flush=True)
    return 0 if working else 1
