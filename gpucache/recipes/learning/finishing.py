"""In training, the stock processor makes a batch's image keys from decoded pictures."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpucache.errors import ModelError
from gpucache.recipes.geometry import Geometry
from gpucache.recipes.learning.placeholders import TEXT_KEYS, Pictures, Placeholders
from gpucache.recipes.visions.family import filter_of


class StockFinisher:
    """Threads share it without a lock. `token_keys` are left to the vision, which has learned them."""

    def __init__(self, processor: Any, placeholders: Placeholders, token_keys: Sequence[str]) -> None:
        # A tokenizer of its own, because one cannot be used while training's thread changes its padding.
        self._processor = copy.copy(processor)
        self._processor.tokenizer = copy.deepcopy(processor.tokenizer)
        self._processor.tokenizer(placeholders.separator)  # turns any padding off, once
        self._placeholders = placeholders
        self._not_of_images = {*TEXT_KEYS, *token_keys}
        self._separator_id = processor.tokenizer.convert_tokens_to_ids(placeholders.separator)

    def works_on_any_device(self) -> bool:
        """On a GPU torchvision has no Lanczos filter, and transformers would put bicubic in its place."""
        is_lanczos = filter_of(self._processor.image_processor) == "lanczos"
        return not is_lanczos and self._placeholders.works_on_any_device(self._processor)

    def __call__(self, pictures: Pictures, geometries: Sequence[Sequence[Geometry]]) -> dict[str, Any]:
        """Raises ModelError unless the pictures become the tokens that the cache has for them."""
        beside_each = sum(self._placeholders.margin_tokens) + 1
        lengths = [sum(geometry.length + beside_each for geometry in of_row) for of_row in geometries]
        fillers = [max(lengths) - length for length in lengths]
        try:
            batch = self._placeholders.call(self._processor, pictures, fillers)
        except ValueError as error:  # as when the rows differ in length after all
            raise self._mismatch(geometries, f" ({error})") from error
        for ids, of_row in zip(batch["input_ids"].numpy(), geometries, strict=True):
            if not self._holds_just(ids, of_row):
                raise self._mismatch([of_row])
        return {key: value for key, value in batch.items() if key not in self._not_of_images}

    def _holds_just(self, ids: Any, geometries: Sequence[Geometry]) -> bool:
        before, after = self._placeholders.margin_tokens
        start = 1
        for geometry in geometries:
            start += before
            if not np.array_equal(ids[start : start + geometry.length], geometry.ids):
                return False
            start += geometry.length + after
            if ids[start : start + 1].tolist() != [self._separator_id]:
                return False
            start += 1
        return bool((ids[start:] == self._separator_id).all())

    def _mismatch(self, geometries: Sequence[Sequence[Geometry]], cause: str = "") -> ModelError:
        views = [geometry.views[0] for of_row in geometries for geometry in of_row]
        sizes = ", ".join(f"{view.width} x {view.height}" for view in views)
        return ModelError(
            f"{type(self._processor).__name__} does not give the tokens that the cache has for pictures of "
            f"{sizes}{cause}. Its settings or transformers have changed: rebuild the cache with --overwrite."
        )
