"""The share of a build's CPU time that the coordinator takes, which bounds what more workers can gain."""

import argparse
import json
import random
import resource
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data import photo_set
from benchmarks.harness import print_table, run_parts
from gpucache import build_cache
from gpucache.recipes.processors import load_processor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = 20_000
TEXT_ROWS = 100_000
_EMBEDDED_GROUP_ROWS = 100  # as on the Hugging Face hub


class CpuSeconds(NamedTuple):
    coordinator: float
    total: float


def cpu_seconds(data: Path, out: Path, **options: Any) -> CpuSeconds:
    def used(whose: int) -> float:
        usage = resource.getrusage(whose)
        return usage.ru_utime + usage.ru_stime

    own_before, workers_before = used(resource.RUSAGE_SELF), used(resource.RUSAGE_CHILDREN)
    build_cache(data, out=out, quiet=True, workers=2, **options)
    own = used(resource.RUSAGE_SELF) - own_before
    return CpuSeconds(own, total=own + used(resource.RUSAGE_CHILDREN) - workers_before)


def serial_share(options: argparse.Namespace) -> None:
    inputs = _inputs(options)
    # Before SmolVLM is loaded, or these builds would pay for forking a torch that they never import.
    of_bytes = [_median_share(data, "bytes", options) for data in inputs.values()]
    processor = load_processor(MODEL)
    of_smolvlm = [_median_share(data, processor, options) for data in inputs.values()]
    print_table(["Input", "bytes", "SmolVLM"], zip(inputs, of_bytes, of_smolvlm, strict=True))


def _median_share(data: Path, model: Any, options: argparse.Namespace) -> str:
    shares = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.scratch) as out:
            used = cpu_seconds(data, Path(out), model=model)
        shares.append(used.coordinator / used.total)
    return f"{statistics.median(shares):.1%}"


def _inputs(options: argparse.Namespace) -> dict[str, Path]:
    photos = photo_set(options, PHOTOS)
    folder = photos.folder
    inputs = {
        "JSON Lines, with image paths": photos.manifest,
        "Parquet, with image paths": folder / "paths.parquet",
        "Parquet, with images": folder / "embedded.parquet",
        "JSON Lines, text": folder / "text.jsonl",
        "Parquet, text": folder / "text.parquet",
    }
    if not (folder / "text.parquet").exists():
        pq.write_table(pa.Table.from_pylist(photos.rows()), folder / "paths.parquet")
        _write_embedded(photos.rows(), folder, folder / "embedded.parquet")
        conversations = _conversations()
        (folder / "text.jsonl").write_text("\n".join(map(json.dumps, conversations)), encoding="utf-8")
        pq.write_table(pa.Table.from_pylist(conversations), folder / "text.parquet")
    return inputs


def _write_embedded(rows: list[dict[str, str]], folder: Path, path: Path) -> None:
    def group(start: int) -> Any:
        some = rows[start : start + _EMBEDDED_GROUP_ROWS]
        return pa.Table.from_pylist([{**row, "img": (folder / row["img"]).read_bytes()} for row in some])

    with pq.ParquetWriter(path, group(0).schema) as writer:
        for start in range(0, len(rows), _EMBEDDED_GROUP_ROWS):
            writer.write_table(group(start))


def _conversations() -> list[dict[str, Any]]:
    """A question of about 15 words, and an answer of about 45."""
    rng = random.Random(0)
    words = ["the", "a", "cat", "sits", "on", "red", "mat", "what", "is", "this", "picture", "shows"]

    def message(role: str, most_words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(1, most_words)))}

    return [{"messages": [message("user", 30), message("assistant", 90)]} for _ in range(TEXT_ROWS)]


if __name__ == "__main__":
    run_parts(__doc__, serial_share)
