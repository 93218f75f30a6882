"""The general path: lengths are learned from the stock processor, which also finishes the pictures."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpucache._numbers import Ints, Size
from gpucache.errors import ModelError
from gpucache.recipes.geometry import REMEMBERED_SIZES, Geometry, Resize, spell
from gpucache.recipes.learning.finishing import StockFinisher
from gpucache.recipes.learning.placeholders import Placeholders
from gpucache.recipes.tasks.padding import pad
from gpucache.recipes.tokens import Segment, Sequences, unsupervised
from gpucache.recipes.visions.protocol import Vision
from gpucache.store.expansions import ExpansionTable, ImageTokens


@dataclass(frozen=True, kw_only=True)
class LearnedVision(Vision):
    needs_processor = True
    knows_positions = False
    packs_into_one_sequence = True  # some models hand the boundaries of several packs to their vision towers
    may_serve_recurrent_models = True

    processor_class: str
    placeholder: str
    separator: str
    margin_tokens: Sequence[int]
    # What the template writes for an image, before its placeholder and after it.
    opening_ids: Sequence[int]
    closing_ids: Sequence[int]
    token_keys: Sequence[str]
    image_token_counts: Sequence[int]  # at a few sizes, by which a change of the processor's settings shows
    processor: Any = field(default=None, compare=False, repr=False)  # None until training hands it in
    table: ExpansionTable | None = field(default=None, compare=False, repr=False)  # None while building

    @property
    def tokens_before_slot(self) -> int:
        return len(self.opening_ids)

    def geometry(self, height: int, width: int) -> Geometry:
        return Geometry(resizes=(Resize(height, width),), tokens=self._tokens_of((height, width)).ids)

    def expansions_of(self, sizes: Iterable[Size]) -> ExpansionTable:
        return ExpansionTable.of({size: self._tokens_of(size) for size in sizes})

    def with_expansions(self, table: ExpansionTable) -> "LearnedVision":
        return dataclasses.replace(self, table=table)

    def serving_too(self, other: "LearnedVision") -> "LearnedVision":
        assert self.table is not None
        assert other.table is not None
        return self.with_expansions(self.table.joined(other.table.pack()))

    def with_processor(self, processor: Any) -> "LearnedVision":
        return dataclasses.replace(self, processor=processor)

    def finisher(self, where: str) -> StockFinisher:
        if self.processor is None:
            raise ModelError(
                f"{where} is for {self.processor_class}, which finishes the pictures at load time. "
                "Pass the model's processor as processor=."
            )
        return StockFinisher(self.processor, self._placeholders, self.token_keys)

    def dummy(self, geometry: Geometry) -> Segment:
        ids = np.array([*self.opening_ids, *geometry.ids, *self.closing_ids], np.int64)
        return unsupervised(ids, [geometry], attended=False)

    def complete_batch(self, batch: dict[str, Any], sequences: Sequences) -> dict[str, Any]:
        width = batch["input_ids"].shape[1]
        for key in self.token_keys:
            values = [[self._values(key, segment) for segment in sequence] for sequence in sequences]
            batch[key] = pad(values, width, fill=0)
        return batch

    def __getstate__(self) -> dict[str, Any]:
        """Without what it remembers, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_tokens_of"}

    def _values(self, key: str, segment: Segment) -> Ints:
        """Zero for text."""
        values = np.zeros(len(segment.ids), np.int64)
        end = 0
        for geometry in segment.geometries:
            start = _find(geometry.ids, segment.ids, end)
            end = start + geometry.length
            values[start:end] = spell(dict(self._tokens_of(geometry.views[0].size).keys)[key])
        return values

    @functools.cached_property
    def _tokens_of(self) -> Callable[[Size], ImageTokens]:
        if self.table is not None:
            return self.table.__getitem__
        return functools.lru_cache(REMEMBERED_SIZES)(
            functools.partial(self._placeholders.learn, self.processor)
        )

    @property
    def _placeholders(self) -> Placeholders:
        return Placeholders(
            placeholder=self.placeholder, separator=self.separator, margin_tokens=self.margin_tokens
        )


def _find(wanted: Ints, ids: Ints, start: int) -> int:
    places = (start + np.flatnonzero(ids[start:] == wanted[0])).tolist()
    return int(next(place for place in places if np.array_equal(ids[place : place + len(wanted)], wanted)))
