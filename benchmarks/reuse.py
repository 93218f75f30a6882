"""What an edit and another model cost, and how fast a cache is read under the usual `ulimit -n`."""

import argparse
import functools
import json
import resource
import statistics
import tempfile
from pathlib import Path

from benchmarks.cpu_time import MODEL, cpu_seconds
from benchmarks.data import photo_set
from benchmarks.harness import interleave, print_rates, print_table, run_parts, seconds
from gpucache import CachedDataset, build_cache
from gpucache.loading.reading import Reader
from gpucache.recipes.processors import load_processor
from gpucache.store.manifest import read_manifest

PHOTOS = 5000
SAMPLES = 300_000


def edits(options: argparse.Namespace) -> None:
    photos = photo_set(options, PHOTOS)
    rows = [json.dumps(row) for row in photos.rows()]
    table = []
    for name in ("bytes", MODEL):
        model = name if name == "bytes" else load_processor(name)
        ratios = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
                data, out = Path(folder, "train.jsonl"), Path(folder, "cache")
                data.write_text("\n".join(rows[1:]), encoding="utf-8")
                first = cpu_seconds(data, out, model=model, media_dir=photos.folder)
                data.write_text("\n".join(rows), encoding="utf-8")
                second = cpu_seconds(data, out, model=model, media_dir=photos.folder, overwrite=True)
            ratios.append(first.total / second.total)
        table.append([name, f"{statistics.median(ratios):.1f}"])
    print_table(["Model", "First build's CPU time over a rebuild's"], table)


def another_model(options: argparse.Namespace) -> None:
    source = photo_set(options, PHOTOS).cache("all")
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        other = build_cache(source, out=folder, model=MODEL, quiet=True)
        new_bytes = sum(path.stat().st_size for path in other.iterdir() if path.stat().st_nlink == 1)
    image_bytes = sum(shard.size for shard in read_manifest(source).image_shards)
    print(f"\nAnother model adds {new_bytes / image_bytes:.2%} of the images' bytes.")


def read_rate(cache: Path, most_files: int | None) -> float:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files or hard_limit, hard_limit))
    reader = Reader(CachedDataset(cache).source, batch_size=512)
    return SAMPLES / seconds(lambda: sum(1 for _ in reader.read_from(reader.plan.start(0))))


def open_files(options: argparse.Namespace) -> None:
    rows = ({"prompt": "p", "response": str(number)} for number in range(SAMPLES))
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        cache = build_cache(rows, out=folder, model="bytes", recipe="chat", quiet=True)
        trials = {
            name: functools.partial(read_rate, cache, most_files)
            for name, most_files in (("no limit", None), ("ulimit -n 1024", 1024))
        }
        print_rates("Reading", interleave(trials, options.rounds), unit="samples/s")


if __name__ == "__main__":
    run_parts(__doc__, edits, another_model, open_files)
