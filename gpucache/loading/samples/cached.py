"""A cache's records, one to a sample."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpucache._iterators import in_lists
from gpucache._numbers import Bytes, Ints, clamp, places_in, starts_of
from gpucache.decode.jobs import EncodedImage
from gpucache.loading.samples.protocol import About, Change, Fetched, Read, Row, Sample, SampleSource
from gpucache.recipes.composed import Limits, TrainingRecipe
from gpucache.recipes.fingerprint import for_processor
from gpucache.recipes.tasks.cut import Sizes
from gpucache.store.cache import Cache
from gpucache.store.index import IndexView
from gpucache.store.records import RecordText, TokenIds, record_columns, record_ids, record_text

_SIZES_SAMPLED = 512
_USUAL_PERCENT = 95
_USUAL_PIXELS = 1_000_000, 16_000_000  # its least and its most
# Web photographs of up to this size are few, but have enough of the pixels to keep the host decoding.
_MODEST_PIXELS = 4_000_000


@dataclass(frozen=True)
class CachedSamples(SampleSource):
    cache: Cache
    recipe: TrainingRecipe

    @property
    def about(self) -> About:
        manifest = self.cache.manifest
        return About(
            name=str(self.cache.folder),
            identity=manifest.identity,
            recipe=self.recipe,
            tokenizer=manifest.tokenizer,
            has_images=manifest.images > 0,
            has_unanswered=manifest.unanswered > 0 and not self.recipe.task.generates,
            options={**self.recipe.limits, **({"prompts_only": True} if self.recipe.task.generates else {})},
            processor_options=manifest.policies["processor_options"],
            context_length=manifest.context_length,
            splits_by_content=self._splits_by_content(),
        )

    def __len__(self) -> int:
        return len(self.cache.index)

    @property
    def id_count(self) -> int:
        return len(self)

    def split_groups(self, sample_ids: Ints) -> Ints:
        return np.asarray(self.cache.index.samples.take(sample_ids)["group"])

    def sizes(self, sample_ids: Ints) -> Sizes:
        return self.recipe.cut(self.view(sample_ids)).sizes

    def with_processor(self, processor: Any) -> SampleSource:
        recipe = for_processor(self.cache.manifest, self.recipe, processor, self.cache.folder)
        return dataclasses.replace(self, recipe=recipe)

    def with_limits(self, limits: Limits) -> "CachedSamples":
        return dataclasses.replace(self, recipe=self.recipe.limited(limits))

    def changed(self, change: Change) -> SampleSource:
        return change(self)

    def largest_usual_pixels(self) -> int:
        """Of an even sample: twice the 95th percentile, or the largest of modest size, if that is more."""
        count = len(self.cache.index.images)
        if count == 0:
            return 0
        numbers = np.linspace(0, count - 1, min(count, _SIZES_SAMPLED)).astype(np.int64)
        images = self.cache.index.images.take(numbers)
        areas = np.sort(images["stored_height"].astype(np.int64) * images["stored_width"])
        usual = int(areas[(len(areas) - 1) * _USUAL_PERCENT // 100])
        largest_modest = int(areas[areas <= _MODEST_PIXELS].max(initial=0))
        return clamp(max(2 * usual, largest_modest), *_USUAL_PIXELS)

    def locate(self, sample_ids: Ints) -> Read:
        view = self.view(sample_ids)
        self.cache.records.read_ahead(view.samples)
        self.cache.images.read_ahead(view.images)
        return functools.partial(self._read, sample_ids, view)

    def view(self, sample_ids: Ints) -> IndexView:
        """Of what is read of these samples."""
        return self.cache.index.view(sample_ids)

    def origin(self, sample_id: int) -> RecordText:
        """Which row of which source it came from."""
        return record_text(self._records(np.array([sample_id]))[0])

    def rows(self, sample_ids: Ints) -> list[list[Row]]:
        return [[row_of(record)] for record in self._records(sample_ids)]

    def _splits_by_content(self) -> bool:
        return self.cache.manifest.split == "content"

    def _records(self, sample_ids: Ints) -> list[Bytes]:
        return self.cache.records.read(self.cache.index.samples.take(sample_ids))

    def _read(self, sample_ids: Ints, view: IndexView) -> Fetched:
        records = self.cache.records.read(view.samples)
        fetched = self._samples(sample_ids, view, list(map(record_ids, records)))
        if self.recipe.vision.knows_lengths:
            return fetched
        with_prompts = (
            sample._replace(prompt=record_text(record).prompt)
            for sample, record in zip(fetched.unchecked, records, strict=True)
        )
        return Fetched(with_prompts, fetched.check)

    def _samples(self, sample_ids: Ints, view: IndexView, stored: Sequence[TokenIds]) -> Fetched:
        segments = self.recipe.cut(view).apply(stored)
        # A segment has the geometries of the images that truncation has left, which are the first ones.
        geometries = [segment.geometries for segment in segments]
        counts = np.array(list(map(len, geometries)))
        entries = view.images[places_in(starts_of(view.samples["slots"]), counts)]
        contents = self.cache.images.unchecked(entries)
        images = map(
            EncodedImage,
            contents.values,
            entries["stored_height"].tolist(),
            entries["stored_width"].tolist(),
            entries["orientation"].tolist(),
            itertools.chain.from_iterable(geometries),
            sample_ids.repeat(counts).tolist(),
        )
        samples = map(Sample, sample_ids.tolist(), segments, in_lists(images, counts.tolist()))
        images_before = [0, *counts.cumsum().tolist()]
        return Fetched(samples, lambda start, stop: contents.check(images_before[start], images_before[stop]))


def row_of(record: Bytes) -> Row:
    origin = record_text(record)
    return {**record_columns(record), "__source__": origin.source, "__row__": origin.row}
