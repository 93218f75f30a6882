"""Sequences of different lengths as one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucache._numbers import Ints, ceil_div
from gpucache.recipes.tokens import IGNORE, Sequences

_TENSOR_CORE_MULTIPLE = 8


def padded_length(longest: int, limit: int | None) -> int:
    """A multiple of 8, which tensor cores prefer, unless that would pass the limit."""
    rounded = ceil_div(longest, _TENSOR_CORE_MULTIPLE) * _TENSOR_CORE_MULTIPLE
    if limit is None or longest > limit:  # a dummy image can take a sequence past it
        return rounded
    return min(rounded, limit)


def pad(sequences: Sequence[Sequence[Ints]], width: int, fill: int) -> Ints:
    """Each sequence's pieces end to end, padded on the right."""
    padded = np.full((len(sequences), width), fill, np.int64)
    for target, pieces in zip(padded, sequences, strict=True):
        start = 0
        for piece in pieces:
            target[start : start + len(piece)] = piece
            start += len(piece)
    return padded


def pad_ids(sequences: Sequences, width: int, pad_id: int) -> Ints:
    return pad([[segment.ids for segment in sequence] for sequence in sequences], width, pad_id)


def pad_labels(sequences: Sequences, width: int) -> Ints:
    return pad([[segment.labels for segment in sequence] for sequence in sequences], width, IGNORE)


def attention_mask(sequences: Sequences, width: int) -> Ints:
    mask = np.zeros((len(sequences), width), np.int64)
    for target, sequence in zip(mask, sequences, strict=True):
        start = 0
        for segment in sequence:
            if segment.attended:
                target[start : start + len(segment.ids)] = 1
            start += len(segment.ids)
    return mask


def decoder_only_batch(sequences: Sequences, width: int, pad_id: int) -> dict[str, Any]:
    """The three arrays above in one pass, which takes half the time. Nearly every batch is made here."""
    shape = len(sequences), width
    ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, IGNORE, np.int64)
    mask = np.zeros(shape, np.int64)
    for row, sequence in enumerate(sequences):
        start = 0
        for segment in sequence:
            stop = start + len(segment.ids)
            ids[row, start:stop] = segment.ids
            mask[row, start:stop] = int(segment.attended)
            labels[row, start : start + len(segment.labels)] = segment.labels
            start = stop
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}
