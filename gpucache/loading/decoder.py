"""A collated batch to the model's inputs, on the training device."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpucache._host import cpus_per_rank
from gpucache.decode.devices import Lane, resolve_device
from gpucache.decode.engine import Done, Engine
from gpucache.decode.pictures import upright_picture
from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.loading.batch import Batch
from gpucache.loading.collator import ENCODED, Encoded
from gpucache.loading.dataset import CachedDataset, as_dataset
from gpucache.recipes.stock import Stock
from gpucache.store.index import Index

# More threads than this only contend for the GIL.
_MOST_DEFAULT_THREADS = 16
_SIZES_SAMPLED = 512
_MOST_GPU_PIXELS = 16_000_000


@dataclass
class Pending:
    """A batch whose pixels are being written."""

    batch: Batch
    lane: Lane
    mark: Any
    futures: list[Future[Done]]

    def result(self) -> Batch:
        done = [future.result() for future in self.futures]
        for each in done:
            self.batch.update(each.value or {})
        tensors = [value for value in self.batch.values() if isinstance(value, torch.Tensor)]
        self.lane.hand_over(tensors, [self.mark, *(each.mark for each in done)])
        return self.batch


class Decoder:
    """Call it in the training process on what a `Collator` returned, to get a `Batch`.

    Args:
        device: where the batch goes. "auto" is this rank's GPU if there is one.
        dtype: of the pixels: float32, float16 or bfloat16.
        backend: "dali", "cpu" or "auto". With `device="cpu"`, DALI runs its graph on CPU operators.
        num_threads: by default this rank's share of the cores.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str] | CachedDataset,
        *,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        num_threads: int | None = None,
    ) -> None:
        require_choice("dtype", dtype, (torch.float32, torch.float16, torch.bfloat16))
        require_choice("backend", backend, ("auto", "dali", "cpu"))
        require_integers(1, num_threads=num_threads)
        dataset = as_dataset(dataset)
        self._recipe = dataset._recipe
        if isinstance(self._recipe, Stock) and backend == "dali":
            raise OptionError(
                "backend='dali' needs a recipe, and this model's stock processor runs at load time."
            )
        self._dtype = dtype
        self._engine = Engine(
            self._recipe,
            resolve_device(device),
            backend="cpu" if isinstance(self._recipe, Stock) else backend,
            threads=num_threads or min(cpus_per_rank(), _MOST_DEFAULT_THREADS),
            largest=_largest_usual_picture(dataset._cache.index),
        )
        self._lane = self._engine.lane
        self._processor_lock = threading.Lock()  # a fast tokenizer cannot be shared between threads

    @property
    def device(self) -> torch.device:
        return self._lane.device

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "cpu"."""
        return self._engine.backend

    def __call__(self, collated: Mapping[str, Any]) -> Batch:
        # Threads cannot write to tensors that were made in another thread's inference mode.
        with torch.inference_mode(False):
            return self._start(collated).result()

    def close(self) -> None:
        """End the threads and free DALI's memory."""
        self._engine.close()

    def _start(self, collated: Mapping[str, Any]) -> Pending:
        encoded = collated.get(ENCODED)
        if not isinstance(encoded, Encoded):
            raise OptionError(f"A Decoder takes what a Collator returned, with its key {ENCODED!r} left in.")
        with self._lane.active():
            batch = Batch(self._on_device({key: value for key, value in collated.items() if key != ENCODED}))
            batch.sample_ids, batch.num_tokens = encoded.sample_ids, encoded.num_tokens
            batch.loss_weight = encoded.loss_weight
            if isinstance(self._recipe, Stock):
                futures = [self._engine.submit(self._run_stock_processor, self._recipe, encoded)]
            else:
                tensors, futures = (
                    self._engine.start(encoded.images, self._dtype) if any(encoded.images) else ({}, [])
                )
                batch.update(tensors)
            return Pending(batch, self._lane, self._lane.mark(), futures)

    def _on_device(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: self._lane.upload(value) if isinstance(value, torch.Tensor) else value
            for key, value in values.items()
        }

    def _run_stock_processor(self, recipe: Stock, encoded: Encoded) -> dict[str, Any]:
        pictures = [[upright_picture(image) for image in row] for row in encoded.images]
        with self._processor_lock:
            processed = recipe.process(encoded.prompts, pictures, encoded.segments)
        return self._on_device(Batch(processed).to(self._dtype))


def _largest_usual_picture(index: Index) -> tuple[int, int]:
    """A size that all but the outliers fit, from a sample of the index."""
    count = len(index.images)
    images = index.images.take(np.linspace(0, count - 1, min(count, _SIZES_SAMPLED)).astype(np.int64))
    areas = np.sort(images["stored_height"].astype(np.int64) * images["stored_width"])
    usual = int(areas[(len(areas) - 1) * 95 // 100]) if count else 0
    edge = int(min(max(2 * usual, 1_000_000), _MOST_GPU_PIXELS) ** 0.5) + 1
    return edge, edge
