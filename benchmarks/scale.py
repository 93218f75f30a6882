"""Time and memory as the data grows: up to 3 million distinct images, and one JSON array of 2 GB."""

import argparse
import json
import random
import shutil
import sys
import time
from pathlib import Path

from benchmarks.data import photo_set, thumbnail
from benchmarks.harness import print_table, run_parts
from gpucache.bench.machine import run_watched

EPOCH = """
import sys, time, torch
from gpucache import GpuCachedLoader
began, first, samples = time.perf_counter(), 0, 0
for batch in GpuCachedLoader(sys.argv[1], batch_size=32, device="cpu"):
    first, samples = first or time.perf_counter() - began, samples + len(batch.sample_ids)
    if samples >= 300_000:
        break
print(first, samples / (time.perf_counter() - began))
"""


def samples(options: argparse.Namespace) -> None:
    """Each cache is read for a whole epoch, or for 300,000 samples of one."""
    rows = []
    for count in (30_000, 300_000, 3_000_000):
        files = photo_set(options, count, thumbnail)
        elapsed, building = _build(files.manifest, files.folder / "cache")
        output, reading = _python("-W", "ignore", "-c", EPOCH, str(files.folder / "cache"))
        first, rate = map(float, output.split())
        rows.append([f"{count:,}", f"{elapsed:.1f} s", building, f"{first:.2f} s", f"{rate:,.0f}", reading])
        print(rows[-1], file=sys.stderr)
    print_table(["Samples", "build", "its memory", "first batch", "images/s", "its memory"], rows)


def array(options: argparse.Namespace) -> None:
    rows = []
    for size in (200_000_000, 2_000_000_000):
        path, out = options.scratch / "array.json", options.scratch / "cache-array"
        _write_array(path, size)
        elapsed, memory = _build(path, out)
        rows.append([f"{size / 1e9:g} GB", f"{elapsed:.0f} s", memory])
        path.unlink()
        shutil.rmtree(out)
    print_table(["One JSON array on one line", "build", "its memory"], rows)


def _write_array(path: Path, size: int) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij数据缓存", k=rng.randint(2, 9))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(50, 800))) for _ in range(1000)]
    with path.open("wb") as stream:
        while (written := stream.tell()) < size:
            row = json.dumps({"text": f"{written} {rng.choice(texts)}"}, ensure_ascii=False)
            stream.write((b"," if written else b"[") + row.encode())
        stream.write(b"]")


def _build(data: Path, out: Path) -> tuple[float, str]:
    shutil.rmtree(out, ignore_errors=True)
    began = time.perf_counter()
    _, memory = _python(
        "-m", "gpucache", "build", str(data), "--out", str(out), "--model", "bytes", "--quiet"
    )
    return time.perf_counter() - began, memory


def _python(*arguments: str) -> tuple[str, str]:
    """The output, and the peak of anonymous memory summed over processes."""
    done, peak = run_watched([sys.executable, *arguments])
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout, f"{peak / 1e6:,.0f} MB"


if __name__ == "__main__":
    run_parts(__doc__, samples, array)
