"""Calls a stock processor on pictures, with no text but their placeholders.

It is the processor that is called, not its image processor, because many add arguments on the way.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gpucache._numbers import Size
from gpucache.errors import RowError
from gpucache.store.expansions import ImageTokens, Runs

if TYPE_CHECKING:
    import torch

TEXT_KEYS = ("input_ids", "attention_mask")

Pictures = Sequence[Sequence["torch.Tensor"]]  # for each sequence; upright uint8, channels first


@dataclass(frozen=True, kw_only=True)
class Placeholders:
    """A separator stands around each, so that what it becomes merges with nothing."""

    placeholder: str
    separator: str
    # What it becomes may begin and end with ordinary text, which belongs to the row and not to the slot.
    margin_tokens: Sequence[int] = (0, 0)

    def call(self, processor: Any, pictures: Pictures, fillers: Sequence[int] = (0,)) -> Mapping[str, Any]:
        """Separators fill the rows to one length. Padding would change the tokenizer, which threads share."""
        texts = [
            self.separator + (self.placeholder + self.separator) * len(of_row) + self.separator * filler
            for of_row, filler in zip(pictures, fillers, strict=True)
        ]
        images = [list(of_row) for of_row in pictures]
        batch: Mapping[str, Any] = processor(
            text=texts, images=images, padding=False, add_special_tokens=False, return_tensors="pt"
        )
        return batch

    def call_on_size(self, processor: Any, size: Size) -> Mapping[str, Any]:
        """On a tensor with no content, which takes milliseconds at any size, or else on a black picture."""
        import torch

        try:
            return self.call(processor, [[torch.empty((3, *size), dtype=torch.uint8, device="meta")]])
        except Exception:  # a processor is anyone's code
            return self.call(processor, [[torch.zeros((3, *size), dtype=torch.uint8, device="cpu")]])

    def works_on_any_device(self, processor: Any) -> bool:
        import torch

        try:
            self.call(processor, [[torch.empty((3, 64, 64), dtype=torch.uint8, device="meta")]])
        except Exception:
            return False
        return True

    def learn(self, processor: Any, size: Size) -> ImageTokens:
        try:
            batch = self.call_on_size(processor, size)
        except Exception as error:
            height, width = size
            raise RowError("refused by the processor", f"{width} x {height}: {error}") from None
        before, after = self.margin_tokens
        inside = slice(1 + before, -1 - after)
        return ImageTokens(
            ids=_runs(batch["input_ids"][0, inside].tolist()),
            keys=tuple((key, _runs(batch[key][0, inside].tolist())) for key in token_keys(batch)),
        )


def token_keys(batch: Mapping[str, Any]) -> list[str]:
    """Those with a value for each token, but for the IDs and the mask."""
    shape = batch["input_ids"].shape
    return [key for key in batch if key not in TEXT_KEYS and getattr(batch[key], "shape", None) == shape]


def _runs(values: list[int]) -> Runs:
    return tuple((value, len(list(alike))) for value, alike in itertools.groupby(values))
