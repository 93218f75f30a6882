"""One epoch of one contender, in a process of its own so that its memory is its own."""

import json
import pickle
import sys
import time
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gpucache.bench.baselines import LazyDataset, Sample, data_loader
from gpucache.decode.devices import resolve_device
from gpucache.loading.dataset import for_measuring
from gpucache.loading.loader import GpuCachedLoader
from gpucache.recipes.geometry import Pixels

EAGER, LAZY = "eager dataset", "lazy DataLoader"


@dataclass(frozen=True, kw_only=True)
class Trial:
    cache: Path
    samples: list[Sample]
    pixels: Pixels
    batch_size: int
    threads: int
    backend: str  # or EAGER, or LAZY

    def batches(self) -> Iterable[Mapping[str, Any]]:
        lazy = LazyDataset(self.samples, self.pixels)
        if self.backend == LAZY:
            return data_loader(lazy, self.batch_size, self.threads)
        if self.backend == EAGER:
            return data_loader([lazy[number] for number in range(len(lazy))], self.batch_size, 0)
        return GpuCachedLoader(
            for_measuring(self.cache, limit=len(self.samples)),
            batch_size=self.batch_size,
            backend=self.backend,
            num_threads=self.threads,
        )

    def run(self) -> dict[str, float]:
        """The clock starts before the data is opened, and stops when the last batch is on the device."""
        device = resolve_device("auto")
        torch.zeros(1, device=device)  # CUDA's own start is nobody's fault
        began, first = time.perf_counter(), 0.0
        for batch in self.batches():
            for value in batch.values():
                if isinstance(value, torch.Tensor):
                    value.to(device, non_blocking=True)
            first = first or time.perf_counter() - began
        if device.type == "cuda":
            torch.cuda.synchronize()
        return {
            "images_per_second": sum(map(len, self.samples)) / (time.perf_counter() - began),
            "first_batch_seconds": first,
        }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Training has waited")
    print(json.dumps(pickle.loads(Path(sys.argv[1]).read_bytes()).run()))
