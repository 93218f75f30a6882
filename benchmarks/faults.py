"""Kills a build at 100 random moments, and damages a cache in 1,000 ways. Any wrong result is an error."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import print_table, run_parts
from tests.support.data import build, chat_rows, write_jsonl
from tests.support.faults import damage_and_read, damage_and_rebuild, kill_and_resume, kill_rebuilds


def kills(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        data = write_jsonl(Path(name, "train.jsonl"), chat_rows(Path(name), 400))
        in_mid_build = kill_and_resume(data, Path(name), kills=100, seed=0)
    print(f"\nAll 100 resumed caches equal the clean one. {in_mid_build} of the kills fell in mid-build.")


def rebuilds(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        data = write_jsonl(Path(name, "train.jsonl"), chat_rows(Path(name), 400))
        in_mid_build = kill_rebuilds(data, Path(name), kills=100, seed=0)
    print(f"\nAll 100 killed overwrites left a whole cache, and resumed. {in_mid_build} fell in mid-build.")


def damage(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        outcomes = damage_and_read(build(Path(name), chat_rows(Path(name), 300)), trials=1000, seed=0)
    print_table(["Bit flips and truncations gave", "trials"], outcomes.items())


def damaged_rebuilds(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        outcomes = damage_and_rebuild(Path(name), chat_rows(Path(name), 90), trials=1000, seed=0)
    print("\nAll 1,000 overwrites cured the cache.")
    print_table(["Another that shares its images gave", "trials"], outcomes.items())


if __name__ == "__main__":
    run_parts(__doc__, kills, rebuilds, damage, damaged_rebuilds)
