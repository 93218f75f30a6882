"""Reads a cache's samples by position: records one to one, or pretraining blocks cut across them."""

from typing import Any

import numpy as np

from gpucache._numbers import Ints
from gpucache.decode.jobs import EncodedImage
from gpucache.recipes.recipe import Recipe, Segment, Sizes, Tokens
from gpucache.recipes.tasks.pretraining import Text
from gpucache.recipes.visions.stock import Stock
from gpucache.store.cache import Cache
from gpucache.store.index import IndexView
from gpucache.store.records import record_ids, record_text

Item = dict[str, Any]


class Samples:
    def __init__(self, cache: Cache, recipe: Recipe) -> None:
        self.cache = cache
        self.recipe = recipe

    def __len__(self) -> int:
        return len(self.cache.index)

    def measure(self, positions: Ints) -> Sizes:
        return self.recipe.measure(self.cache.index.view(positions))

    def groups(self, positions: Ints) -> Ints:
        return np.asarray(self.cache.index.samples.take(positions)["group"])

    def locate(self, positions: Ints) -> IndexView:
        """Where the samples' bytes are. The kernel starts reading them, for a later `read`."""
        outline = self.cache.index.view(positions)
        self.cache.records.read_ahead(outline.samples)
        self.cache.images.read_ahead(outline.images)
        return outline

    def read(self, positions: Ints, outline: IndexView) -> list[Item]:
        recipe = self.recipe
        records, contents = self.cache.records.read(outline.samples), self.cache.images.read(outline.images)
        slots, spans = outline.slots["position"].tolist(), outline.spans.tolist()
        images = outline.images.tolist()
        counts = zip(outline.samples["slots"].tolist(), outline.samples["spans"].tolist(), strict=True)
        items, slot, span = [], 0, 0
        for position, record, (slot_count, span_count) in zip(
            positions.tolist(), records, counts, strict=True
        ):
            own = range(slot, slot + slot_count)
            tokens = Tokens(record_ids(record), spans[span : span + span_count], slots[own.start : own.stop])
            segment = recipe.segment(tokens, [recipe.geometry(*images[number][4:6]) for number in own])
            item = _item(position, segment)
            item["images"] = [
                EncodedImage(contents[number], *images[number][6:], geometry, position)  # type: ignore[call-arg]
                for number, geometry in zip(
                    own, segment.geometries, strict=False
                )  # truncation drops the last
            ]
            if isinstance(recipe, Stock):
                item["prompt"] = record_text(record).prompt
            items.append(item)
            slot, span = own.stop, span + span_count
        return items


class Blocks(Samples):
    """All tokens end to end, cut every `max_length`. Only the last partial block is left over."""

    recipe: Text

    def __len__(self) -> int:
        return self.cache.manifest.tokens // self.recipe.max_length

    def measure(self, positions: Ints) -> Sizes:
        length, nothing = np.full_like(positions, self.recipe.max_length), np.zeros_like(positions)
        return Sizes(length, nothing, length - 1, nothing, kept=nothing == 0, cut=nothing != 0)

    def groups(self, positions: Ints) -> Ints:
        return positions

    def locate(self, positions: Ints) -> IndexView:
        starts = positions * self.recipe.max_length
        edges = self.cache.index.samples_holding(
            np.concatenate([starts, starts + self.recipe.max_length - 1])
        )
        ranges = [np.arange(first, last + 1) for first, last in edges.reshape(2, -1).T.tolist()]
        return super().locate(np.unique(np.concatenate(ranges)))

    def read(self, positions: Ints, outline: IndexView) -> list[Item]:
        pieces = [record_ids(record) for record in self.cache.records.read(outline.samples)]
        firsts, length = outline.samples["first_token"], self.recipe.max_length
        items = []
        for position in positions.tolist():
            start = position * length
            first, end = np.searchsorted(firsts, [start, start + length - 1], side="right")
            skipped = start - firsts[first - 1]
            ids = np.concatenate(pieces[first - 1 : end])[skipped : skipped + length].astype(np.int64)
            items.append(_item(position, self.recipe.block(ids)))
        return items


def samples_of(cache: Cache, recipe: Recipe) -> Samples:
    return Blocks(cache, recipe) if isinstance(recipe, Text) else Samples(cache, recipe)


def _item(position: int, segment: Segment) -> Item:
    return {"sample_id": position, "input_ids": segment.ids, "labels": segment.labels, "images": []}
