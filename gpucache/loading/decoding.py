"""A collated batch to the model's inputs on the training device, in the background."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gpucache._host import cpus_per_rank
from gpucache.decode.backends.table import AUTO, BACKENDS
from gpucache.decode.devices import resolve_device
from gpucache.decode.stream import Event, SideStream
from gpucache.decode.threads import Queued, Threads
from gpucache.errors import OptionError, require_choice, require_integers
from gpucache.loading.batch import Batch, tensors_in
from gpucache.loading.collation import ENCODED, Encoded
from gpucache.loading.masks import attention_masks
from gpucache.loading.samples.protocol import SampleSource
from gpucache.loading.stages import Start, open_stage
from gpucache.recipes.tasks.packing import MaskSpec

# More threads than this only contend for the GIL.
_MOST_DEFAULT_THREADS = 16


@dataclass
class Pending:
    """A batch whose pixels are being written."""

    batch: Batch
    stream: SideStream
    uploaded: Event
    futures: list[Future[Queued]]

    def result(self) -> Batch:
        """Call it on the training thread."""
        events = [self.uploaded]
        for future in self.futures:
            queued = future.result()
            events.append(queued.event)
            self.batch.update(queued.value or {})
        self.stream.hand_over(tensors_in(self.batch), events)
        return self.batch


class Decoding:
    """The options are those of `Decoder`, and whether a batch is started before the last one is awaited."""

    def __init__(
        self,
        source: SampleSource,
        *,
        device: str | torch.device,
        dtype: torch.dtype,
        backend: str,
        num_threads: int | None,
        batches_overlap: bool = False,
    ) -> None:
        require_choice("dtype", dtype, (torch.float32, torch.float16, torch.bfloat16))
        require_choice("backend", backend, (AUTO, *BACKENDS))
        require_integers(1, num_threads=num_threads)
        self.stream = SideStream(resolve_device(device))
        count = num_threads or min(cpus_per_rank(), _MOST_DEFAULT_THREADS)
        self.threads = Threads(self.stream, count, batches_overlap=batches_overlap)
        self._dtype = dtype
        self._stage = open_stage(source, self.threads, backend)
        # A call for more batches than are prefetched would keep training waiting, and the default is two.
        self.batches_together = 2 if batches_overlap and self._stage.shares_calls else 1

    @property
    def backend(self) -> str:
        return self._stage.backend

    def prepare(self, collated: Mapping[str, Any]) -> Callable[[], Pending]:
        """What starts the batch. It pays to prepare `batches_together` before starting the first."""
        encoded = collated.get(ENCODED)
        if not isinstance(encoded, Encoded):
            raise OptionError(f"A Decoder takes what a Collator returned, with its key {ENCODED!r} left in.")
        return partial(self._start, collated, encoded, self._stage.prepare(encoded, self._dtype))

    def close(self) -> None:
        self.threads.shutdown()
        self._stage.close()

    def _start(self, collated: Mapping[str, Any], encoded: Encoded, start_stage: Start) -> Pending:
        with self.stream.active():
            arguments = {key: value for key, value in collated.items() if key != ENCODED}
            batch = Batch(self.stream.upload_tensors(arguments))
            if isinstance(spec := batch.get("attention_mask"), MaskSpec):
                batch["attention_mask"] = attention_masks(spec, self.stream, self._dtype)
            batch.sample_ids = encoded.sample_ids
            batch.num_tokens = encoded.num_tokens
            batch.loss_weight = encoded.loss_weight
            tensors, futures = start_stage()
            batch.update(tensors)
            return Pending(batch, self.stream, self.stream.record_event(), futures)
