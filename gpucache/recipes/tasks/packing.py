"""Several samples in one sequence, which cannot attend to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpucache._numbers import Ints
from gpucache.recipes.tasks.packable import WITH_IMAGE_BLOCKS, WITH_M_ROPE
from gpucache.recipes.tasks.padding import pad_ids, pad_labels, padded_length
from gpucache.recipes.tokens import IGNORE, Segment, Sequences, unsupervised
from gpucache.recipes.visions.protocol import Vision


class MaskSpec(NamedTuple):
    """Stands for attention masks until the batch is on its device. The arrays are shaped as the IDs."""

    segments: Ints
    images: Ints  # counted from 1, with 0 for text
    window: int
    images_in_full_layers: bool


@dataclass(frozen=True, kw_only=True)
class Packer:
    """With no mask and no cache, transformers reads each restart of the positions as a boundary."""

    vision: Vision
    pad_id: int
    max_length: int | None
    model_type: str | None = None
    image_window: int | None = None

    def __call__(self, packs: Sequences, length: int) -> dict[str, Any]:
        vision = self.vision
        width = padded_length(max(length, self.max_length or 0), self.max_length)
        sequences = [_filled(pack, width, self.pad_id) for pack in packs]
        if vision.packs_into_one_sequence:
            sequences = [[segment for sequence in sequences for segment in sequence]]
            width *= len(packs)

        lengths = [len(segment.ids) for sequence in sequences for segment in sequence]
        boundaries = np.cumsum([0, *lengths], dtype=np.int32)
        labels = pad_labels(sequences, width)
        # Otherwise a first token would be predicted from another sample.
        labels.reshape(-1)[boundaries[:-1]] = IGNORE
        batch = {
            "input_ids": pad_ids(sequences, width, self.pad_id),
            "labels": labels,
            "position_ids": self._positions(sequences),
            "use_cache": False,
        }
        may_be_recurrent = self.model_type is None and vision.may_serve_recurrent_models
        # FlashAttention finds the boundaries by itself only in a batch of one.
        if len(sequences) > 1 or may_be_recurrent:
            for side in "qk":
                batch[f"cu_seq_lens_{side}"] = boundaries.copy()
                batch[f"max_length_{side}"] = max(lengths)
        if may_be_recurrent:
            batch["seq_idx"] = _segment_numbers(lengths, width).astype(np.int32)
        return self._with_masks(vision.complete_batch(batch, sequences), lengths, width)

    def _positions(self, sequences: Sequences) -> Ints:
        by_sequence = [
            np.concatenate([self.vision.positions(segment) for segment in sequence], axis=-1)
            for sequence in sequences
        ]
        positions = np.stack(by_sequence, axis=-2)
        if self.model_type in WITH_M_ROPE and positions.ndim == 2:
            # A cache of text alone. These models look for boundaries only in the first of four lines.
            return np.stack([positions] * 4)
        return positions

    def _with_masks(self, batch: dict[str, Any], lengths: list[int], width: int) -> dict[str, Any]:
        """transformers looks image blocks up by position, which goes wrong once positions restart."""
        blocks = WITH_IMAGE_BLOCKS.get(self.model_type or "")
        if blocks is None or self.image_window is None or blocks.key not in batch:
            return batch
        is_image = batch[blocks.key] == 1
        begins_image = np.diff(is_image, prepend=False) & is_image
        batch["attention_mask"] = MaskSpec(
            segments=_segment_numbers(lengths, width),
            images=begins_image.cumsum(axis=1) * is_image,
            window=self.image_window,
            images_in_full_layers=blocks.in_full_layers,
        )
        return batch


def _segment_numbers(lengths: list[int], width: int) -> Ints:
    return np.arange(len(lengths)).repeat(lengths).reshape(-1, width)


def _filled(pack: Sequence[Segment], width: int, pad_id: int) -> list[Segment]:
    """The padding is a segment of its own, so that no real token sees it."""
    missing = width - sum(len(segment.ids) for segment in pack)
    if not missing:
        return list(pack)
    return [*pack, unsupervised(np.full(missing, pad_id))]
