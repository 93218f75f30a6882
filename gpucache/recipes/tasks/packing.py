"""Several samples in one sequence, which cannot attend to each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucache._versions import require_transformers
from gpucache.errors import OptionError
from gpucache.recipes.tasks.padding import pad_ids, pad_labels, padded_length
from gpucache.recipes.tokens import IGNORE, Segment, Sequences, unsupervised
from gpucache.recipes.visions.protocol import Vision

# Tested to confine attention by position IDs. Recurrent, linear-attention and ALiBi models do not.
PACKABLE = frozenset({
    "gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3",
    "smollm3", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "smolvlm",
})  # fmt: skip


def require_packable(model_type: str | None) -> None:
    if model_type is not None and model_type not in PACKABLE:
        raise OptionError(
            f"pack=True is refused for {model_type} models, which are not known to keep packed samples "
            "apart. Use group_by_length=True."
        )
    require_transformers("pack=True", OptionError)


def packed_batch(
    packs: Sequences, length: int, *, vision: Vision, pad_id: int, max_length: int | None
) -> dict[str, Any]:
    """With no mask and no cache, transformers reads each restart of the positions as a boundary."""
    width = padded_length(max(length, max_length or 0), max_length)
    sequences = [_filled(pack, width, pad_id) for pack in packs]
    if vision.packs_into_one_sequence:
        sequences = [[segment for sequence in sequences for segment in sequence]]
        width *= len(packs)

    lengths = [len(segment.ids) for sequence in sequences for segment in sequence]
    boundaries = np.cumsum([0, *lengths], dtype=np.int32)
    labels = pad_labels(sequences, width)
    labels.reshape(-1)[boundaries[:-1]] = IGNORE  # or a sample's first token would be predicted from another
    positions = [
        np.concatenate([vision.positions(segment) for segment in sequence], axis=-1) for sequence in sequences
    ]
    batch = {
        "input_ids": pad_ids(sequences, width, pad_id),
        "labels": labels,
        "position_ids": np.stack(positions, axis=-2),
        "use_cache": False,
    }
    if len(sequences) > 1:  # FlashAttention finds the boundaries by itself only in a batch of one
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = boundaries.copy()
            batch[f"max_length_{side}"] = max(lengths)
    return vision.complete_batch(batch, sequences)


def _filled(pack: Sequence[Segment], width: int, pad_id: int) -> list[Segment]:
    """The padding is a segment of its own, so that no real token sees it."""
    missing = width - sum(len(segment.ids) for segment in pack)
    if not missing:
        return list(pack)
    return [*pack, unsupervised(np.full(missing, pad_id))]
