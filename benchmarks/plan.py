"""The plan: how many computed tokens are real, what packing gains in training, and 100 million samples."""

import argparse
import dataclasses
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers.trainer_pt_utils import LengthGroupedSampler

from benchmarks.harness import interleave, isolated, print_rates, print_table, run_parts, seconds
from gpucache import CachedDataset, GpuCachedLoader, Mixture, build_cache
from gpucache._numbers import Ints
from gpucache.bench.machine import anonymous_bytes
from gpucache.recipes import Example, Recipe, Tokens
from gpucache.recipes.tasks.packing import Packer
from gpucache.recipes.tokens import Sequences
from gpucache.recipes.visions.none import NoVision
from gpucache.store.cache import Cache
from gpucache.store.folder import publish
from gpucache.store.index import SAMPLE, scan
from gpucache.store.table import TableWriter
from tests.support import models

BATCH = RANKS = 8
LONGEST = 4096
WAYS: dict[str, dict[str, Any]] = {
    "random": {},
    "grouped": {"group_by_length": True},
    "packed": {"pack": True},
}


@dataclass(frozen=True, kw_only=True)
class OfLength(Recipe):
    """A row's answer is its number of tokens, and its second half is supervised."""

    name = "of-length"

    def encode(self, example: Example) -> Tokens:
        length = int(example.turns[-1].text)
        return Tokens(np.arange(length) % 256, [(length // 2, length)])

    def require_packable(self) -> None:
        pass

    def packed_batch(self, rows: Sequences, length: int) -> dict[str, Any]:
        return Packer(vision=NoVision(), pad_id=self.pad_id, max_length=self.max_length)(rows, length)


def lognormal_lengths(count: int) -> Ints:
    return np.random.default_rng(0).lognormal(5.7, 1.0, count).clip(16, LONGEST).astype(np.int64)


def lognormal_cache(out: Path, count: int) -> Path:
    rows = ({"prompt": "", "response": str(length)} for length in lognormal_lengths(count))
    return build_cache(rows, out=out, model="bytes", recipe=OfLength(), fingerprint=str(count), quiet=True)


def open_loader(cache: Path, **options: Any) -> GpuCachedLoader:
    usual = {"batch_size": BATCH, "max_length": LONGEST, "device": "cpu"}
    return GpuCachedLoader(cache, recipe=OfLength(), **{**usual, **options})


def padding(options: argparse.Namespace) -> None:
    lengths = lognormal_lengths(1 << 17)
    cache, rows = lognormal_cache(options.scratch / "lengths", len(lengths)), []
    grouped = LengthGroupedSampler(
        BATCH, lengths=lengths.tolist(), generator=torch.Generator().manual_seed(0)
    )
    orders = {
        "random batches": np.random.default_rng(1).permutation(len(lengths)),
        "transformers' grouping": list(grouped),
    }
    for name, order in orders.items():
        widths = lengths[order].reshape(-1, RANKS, BATCH).max(axis=2)
        computed = BATCH * widths.sum(), BATCH * RANKS * widths.max(axis=1).sum()
        rows.append([name, *(f"{lengths.sum() / each:.1%}" for each in computed)])
    for name in ("grouped", "packed"):
        loaders = (open_loader(cache, rank=rank, world_size=RANKS, **WAYS[name]) for rank in range(RANKS))
        total = sum(batch["input_ids"].numel() for loader in loaders for batch in loader)
        rows.append([f"gpucache, {name}", *[f"{lengths.sum() / total:.1%}"] * 2])
    print_table(["Real tokens as a share of", "each rank's batch", "the step's longest batch"], rows)


def training(options: argparse.Namespace) -> None:
    cache = lognormal_cache(options.scratch / "lengths-trained", 128)
    runs = interleave({name: partial(_tokens_per_second, cache, name) for name in WAYS}, options.rounds)
    print_rates("An epoch of a two-layer Llama", runs, "real tokens/s")


def _tokens_per_second(cache: Path, way: str) -> float:
    model = models.text_model(
        hidden_size=256, intermediate_size=1024, max_position_embeddings=LONGEST
    ).train()
    optimizer = torch.optim.AdamW(model.parameters())
    # One pack holds about as many real tokens as a batch of samples does.
    loader = open_loader(cache, batch_size=1 if way == "packed" else BATCH, **WAYS[way])

    def epoch() -> None:
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return int(lognormal_lengths(len(loader.dataset)).sum()) / seconds(epoch)


def huge(options: argparse.Namespace) -> None:
    cache = _synthetic_cache(options.scratch / "lengths-huge", 100_000_000)
    rows = [[name, *isolated(partial(_start_and_resume, cache, name))] for name in WAYS]
    print_table(["100 million samples, 1,024 ranks", "first batch", "resume", "added memory"], rows)
    scans = {
        "a max_length that leaves samples out": lambda: open_loader(cache, max_length=1024),
        "len() while packing": lambda: len(open_loader(cache, pack=True)),
    }
    warnings.simplefilter("ignore")
    print_table(
        ["One scan, for", "takes"], [[name, f"{seconds(work):.0f} s"] for name, work in scans.items()]
    )


def mixture(options: argparse.Namespace) -> None:
    caches = [
        _synthetic_cache(options.scratch / f"lengths-part-{number}", 10_000_000) for number in range(10)
    ]
    rows = [[name, f"{isolated(partial(_first_batch_of_mixture, caches, name)):.2f} s"] for name in WAYS]
    print_table(["Ten parts of 10 million samples", "first batch"], rows)


def _first_batch_of_mixture(caches: list[Path], way: str) -> float:
    began = time.perf_counter()
    parts = [CachedDataset(cache, recipe=OfLength(), max_length=LONGEST) for cache in caches]
    mixed = Mixture(parts, weights=range(1, len(parts) + 1))
    with GpuCachedLoader(mixed, batch_size=BATCH, device="cpu", **WAYS[way]) as loader:
        next(iter(loader))
        return time.perf_counter() - began


def _synthetic_cache(out: Path, count: int) -> Path:
    """A real index on disk, whose rows point at the same few records over and over."""
    if not (out / "manifest.json").exists():
        lognormal_cache(out, 1 << 14)
    small = Cache(out)
    if len(small.index) < count:
        with TableWriter(out, "samples", SAMPLE) as writer:
            for positions in scan(count):
                writer.append(small.index.samples.take(positions % len(small.index)))
        tables = {**small.manifest.tables, "samples": writer.file}
        publish(out, dataclasses.replace(small.manifest, samples=count, tables=tables))
    return out


def _start_and_resume(cache: Path, way: str) -> list[str]:
    process = psutil.Process()
    before, times, peak, state = anonymous_bytes(process), [], 0, None
    for _ in range(2):
        began = time.perf_counter()
        with open_loader(cache, rank=1000, world_size=1024, **WAYS[way]) as loader:
            if state is not None:
                loader.load_state_dict({**state, "window": 5000})
            batches = iter(loader)
            next(batches)
            times.append(f"{time.perf_counter() - began:.2f} s")
            for _ in zip(range(8), batches, strict=False):
                peak = max(peak, anonymous_bytes(process))
            state = loader.state_dict()
    return [*times, f"{(peak - before) / 1e6:.0f} MB"]


if __name__ == "__main__":
    run_parts(__doc__, padding, training, huge, mixture)
