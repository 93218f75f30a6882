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
from gpucache._numbers import clamp
from gpucache.decode.backends.table import AUTO, BACKENDS, automatic_backend
from gpucache.decode.devices import resolve_device
from gpucache.decode.engine import Engine
from gpucache.decode.pictures import upright_picture
from gpucache.decode.stream import Event, SideStream
from gpucache.decode.threads import Queued, Threads
from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.loading.batch import Batch
from gpucache.loading.collator import ENCODED, Encoded
from gpucache.loading.dataset import CachedDataset, as_dataset
from gpucache.recipes.visions.stock import Stock
from gpucache.store.index import Index

# More threads than this only contend for the GIL.
_MOST_DEFAULT_THREADS = 16
_SIZES_SAMPLED = 512
_FEWEST_GPU_PIXELS, _MOST_GPU_PIXELS = 1_000_000, 16_000_000


@dataclass
class Pending:
    """A batch whose pixels are being written."""

    batch: Batch
    stream: SideStream
    event: Event
    futures: list[Future[Queued]]

    def result(self) -> Batch:
        done = [future.result() for future in self.futures]
        for each in done:
            self.batch.update(each.value or {})
        tensors = [value for value in self.batch.values() if isinstance(value, torch.Tensor)]
        self.stream.hand_over(tensors, [self.event, *(each.event for each in done)])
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
        require_choice("backend", backend, (AUTO, *BACKENDS))
        require_integers(1, num_threads=num_threads)
        dataset = as_dataset(dataset)
        self._recipe = dataset._recipe
        if isinstance(self._recipe, Stock) and backend == "dali":
            raise OptionError(
                "backend='dali' needs a recipe, and this model's stock processor runs at load time."
            )
        self._dtype = dtype
        self._stream = SideStream(resolve_device(device))
        self._threads = Threads(self._stream, num_threads or min(cpus_per_rank(), _MOST_DEFAULT_THREADS))
        self._engine = None
        if pixels := self._recipe.pixels:
            largest = _largest_usual_pixels(dataset._cache.index)
            self._engine = Engine(
                self._recipe, pixels, self._threads, backend=backend, largest_pixels=largest
            )
        self._idle_backend = automatic_backend(self.device)[0] if backend == AUTO else backend
        if isinstance(self._recipe, Stock):
            self._idle_backend = "cpu"
        self._processor_lock = threading.Lock()  # a fast tokenizer cannot be shared between threads

    @property
    def device(self) -> torch.device:
        return self._stream.device

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "cpu"."""
        return self._engine.backend if self._engine else self._idle_backend

    def __call__(self, collated: Mapping[str, Any]) -> Batch:
        # Threads cannot write to tensors that were made in another thread's inference mode.
        with torch.inference_mode(False):
            return self._start(collated).result()

    def close(self) -> None:
        """End the threads and free DALI's memory."""
        self._threads.shutdown()
        if self._engine:
            self._engine.close()

    def _start(self, collated: Mapping[str, Any]) -> Pending:
        encoded = collated.get(ENCODED)
        if not isinstance(encoded, Encoded):
            raise OptionError(f"A Decoder takes what a Collator returned, with its key {ENCODED!r} left in.")
        with self._stream.active():
            batch = Batch(self._on_device({key: value for key, value in collated.items() if key != ENCODED}))
            batch.sample_ids, batch.num_tokens = encoded.sample_ids, encoded.num_tokens
            batch.loss_weight = encoded.loss_weight
            if isinstance(self._recipe, Stock):
                futures = [self._threads.submit(self._run_stock_processor, self._recipe, encoded)]
            elif self._engine and any(encoded.images):
                tensors, futures = self._engine.start(encoded.images, self._dtype)
                batch.update(tensors)
            else:
                futures = []
            return Pending(batch, self._stream, self._stream.record_event(), futures)

    def _on_device(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: self._stream.upload(value) if isinstance(value, torch.Tensor) else value
            for key, value in values.items()
        }

    def _run_stock_processor(self, recipe: Stock, encoded: Encoded) -> dict[str, Any]:
        pictures = [[upright_picture(image) for image in row] for row in encoded.images]
        with self._processor_lock:
            processed = recipe.process(encoded.prompts, pictures, encoded.segments)
        return self._on_device(Batch(processed).to(self._dtype))


def _largest_usual_pixels(index: Index) -> int:
    """An area that all but the outliers fit, from a sample of the index."""
    count = len(index.images)
    images = index.images.take(np.linspace(0, count - 1, min(count, _SIZES_SAMPLED)).astype(np.int64))
    areas = np.sort(images["stored_height"].astype(np.int64) * images["stored_width"])
    usual = int(areas[(len(areas) - 1) * 95 // 100]) if count else 0
    return clamp(2 * usual, _FEWEST_GPU_PIXELS, _MOST_GPU_PIXELS)
