"""Items to a batch whose images are still encoded. CPU only, so it can run in a DataLoader's workers."""

import functools
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpucache.decode.jobs import EncodedImage
from gpucache.errors import ModelError
from gpucache.loading.dataset import CachedDataset, as_dataset
from gpucache.loading.ranks import resolve_ranks
from gpucache.loading.samples.cached import Item
from gpucache.plan.steps import Step
from gpucache.recipes.recipe import IGNORE, Segment
from gpucache.recipes.visions.stock import Stock

ENCODED = "encoded"


@dataclass
class Encoded:
    """What a `Decoder` needs. It is opaque, so that trainers that move every tensor leave it alone."""

    sample_ids: list[int]
    num_tokens: int
    loss_weight: float = 1.0
    images: list[list[EncodedImage]] = field(default_factory=list)  # by row
    prompts: list[str] = field(default_factory=list)  # these two only for the stock processor
    segments: list[Segment] = field(default_factory=list)


class Collator:
    """Pads a list of a `CachedDataset`'s items. Pass the result to a `Decoder` in the training process."""

    def __init__(self, dataset: str | os.PathLike[str] | CachedDataset) -> None:
        dataset = as_dataset(dataset)
        self._recipe = dataset._recipe
        self._has_images = dataset._cache.manifest.images > 0
        self._several_ranks = resolve_ranks()[1] > 1
        if isinstance(self._recipe, Stock) and self._recipe.processor is None:
            raise ModelError(
                f"{dataset._cache.folder} is for {self._recipe.processor_class}, which has no recipe and "
                "runs at load time. Pass the model's processor as processor=."
            )

    def __call__(self, items: Sequence[Item]) -> dict[str, Any]:
        rows = [[item] for item in items]
        supervised = sum(self._recipe.count_supervised(item["labels"]) for item in items)
        encoded = Encoded([item["sample_id"] for item in items], supervised)
        needs_dummy = self._several_ranks and self._has_images and not any(item["images"] for item in items)
        lengths = [len(item["input_ids"]) for item in items]
        length = max(*lengths, min(lengths) + (self._dummy_length if needs_dummy else 0))
        target_length = max(len(item["labels"]) for item in items)
        return self._assemble(rows, encoded, length, target_length, needs_dummy=needs_dummy, packed=False)

    def _collate_step(self, items: Sequence[Item], step: Step, *, packed: bool) -> dict[str, Any]:
        remaining = iter(items)
        rows = [[next(remaining) for _ in row] for row in step.rows]
        # A rank with no real row keeps the repeat's labels, because a loss over no tokens is NaN.
        for row in rows[step.real_rows or 1 :]:
            for item in row:
                item["labels"][:] = IGNORE
        sample_ids = [item["sample_id"] for row in rows[: step.real_rows] for item in row]
        encoded = Encoded(sample_ids, step.num_tokens, step.loss_weight)
        return self._assemble(
            rows, encoded, step.length, step.target_length, needs_dummy=step.needs_dummy, packed=packed
        )

    @property
    def _dummy_length(self) -> int:
        return len(self._recipe.dummy().ids)

    def _assemble(
        self,
        rows: list[list[Item]],
        encoded: Encoded,
        length: int,
        target_length: int,
        *,
        needs_dummy: bool,
        packed: bool,
    ) -> dict[str, Any]:
        recipe = self._recipe
        segments = [[_segment(item) for item in row] for row in rows]
        encoded.images = [[image for item in row for image in item["images"]] for row in rows]
        if isinstance(recipe, Stock):
            encoded.prompts = [row[0]["prompt"] for row in rows]
            encoded.segments = [row[0] for row in segments]
        if needs_dummy:
            shortest = min(range(len(rows)), key=lambda row: sum(len(each.ids) for each in segments[row]))
            size = recipe.smallest_picture
            segments[shortest].append(recipe.dummy())
            encoded.images[shortest].append(
                EncodedImage(_blank_png(*size), *size, 1, recipe.geometry(*size), -1)
            )
            if isinstance(recipe, Stock):
                encoded.prompts[shortest] += recipe.dummy_prompt
        if isinstance(recipe, Stock):
            return {ENCODED: encoded}
        arrays = (
            recipe.packed_batch(segments, length) if packed else recipe.batch(segments, length, target_length)
        )
        tensors = {
            key: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for key, value in arrays.items()
        }
        return {**tensors, ENCODED: encoded}


def _segment(item: Item) -> Segment:
    return Segment(item["input_ids"], item["labels"], [image.geometry for image in item["images"]])


@functools.cache
def _blank_png(height: int, width: int) -> Any:
    content = io.BytesIO()
    Image.new("RGB", (width, height), "white").save(content, "PNG")
    return np.frombuffer(content.getvalue(), np.uint8)
