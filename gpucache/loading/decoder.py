"""`Decoder`: decoding, for a DataLoader of the user's own."""

from collections.abc import Mapping
from typing import Any

import torch

from gpucache.loading.accepted import DatasetLike, as_dataset
from gpucache.loading.batch import Batch
from gpucache.loading.decoding import Decoding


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
        dataset: DatasetLike,
        *,
        device: str | torch.device = "auto",
        dtype: torch.dtype = torch.float32,
        backend: str = "auto",
        num_threads: int | None = None,
    ) -> None:
        source = as_dataset(dataset).source
        self._decoding = Decoding(
            source, device=device, dtype=dtype, backend=backend, num_threads=num_threads
        )

    @property
    def device(self) -> torch.device:
        return self._decoding.stream.device

    @property
    def backend(self) -> str:
        """The backend in use: "dali" or "cpu"."""
        return self._decoding.backend

    def __call__(self, collated: Mapping[str, Any]) -> Batch:
        # Threads cannot write to tensors that were made in another thread's inference mode.
        with torch.inference_mode(False):
            start = self._decoding.prepare(collated)
            return start().result()

    def close(self) -> None:
        """End the threads and free DALI's memory."""
        self._decoding.close()
