"""accelerate. A `GpuCachedLoader` passes through `prepare` untouched, so only gathering needs help."""

from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import recursively_apply

from gpucache.errors import OptionError
from gpucache.loading.batch import Batch

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["gather_for_metrics"]


def gather_for_metrics(accelerator: "Accelerator", batch: Batch, data: Any) -> Any:
    """Gather `data`, tensors with an entry for each row of `batch`, without the rows that fill a last step.

    Use it in place of `accelerator.gather_for_metrics`, which knows only accelerate's own loaders.
    """
    if "position_ids" in batch and not isinstance(batch.get("attention_mask"), torch.Tensor):
        raise OptionError(
            "A packed row holds several samples. Gather metrics from a loader without pack=True."
        )
    counts = accelerator.gather(torch.tensor([len(batch.sample_ids)], device=accelerator.device)).tolist()

    def real_rows(tensor: torch.Tensor) -> torch.Tensor:
        by_rank = tensor.chunk(len(counts))
        return torch.cat([of_rank[:count] for of_rank, count in zip(by_rank, counts, strict=True)])

    return recursively_apply(real_rows, accelerator.gather(data))
