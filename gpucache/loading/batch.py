"""What the loader yields."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


class Batch(dict[str, Any]):
    """Exactly the model's keyword arguments. Trainers rebuild dicts, so read the attributes first."""

    sample_ids: list[int]
    """The IDs of its real samples, in their order. Sequences that only fill up a last step have none."""
    num_tokens: int
    """The supervised tokens in this step, over all ranks."""
    loss_weight: float
    """`loss * loss_weight`, averaged over the ranks, is the exact mean over the step's tokens."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.sample_ids = []
        self.num_tokens = 0
        self.loss_weight = 1.0

    def to(
        self,
        device: str | int | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> "Batch":
        """A batch with every tensor moved. `dtype` applies to the floating-point ones only."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        moved = self.copy()
        for key, value in self.items():
            if isinstance(value, torch.Tensor):
                moved[key] = value.to(device, dtype if value.is_floating_point() else None, non_blocking)
            elif isinstance(value, dict):  # a mask for each kind of layer
                moved[key] = dict(Batch(value).to(device, dtype, non_blocking))
        return moved

    def copy(self) -> "Batch":
        twin = Batch(self)
        vars(twin).update(vars(self))
        return twin


def tensors_in(values: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    for value in values.values():
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict):
            yield from tensors_in(value)
