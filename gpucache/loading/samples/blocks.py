"""Blocks for pretraining: all of a cache's tokens end to end, cut at equal distances."""

import functools
from dataclasses import dataclass

import numpy as np

from gpucache._numbers import Bytes, Ints
from gpucache.loading.samples.cached import CachedSamples
from gpucache.loading.samples.protocol import Read, Sample
from gpucache.recipes.tasks.cut import Cut, Sizes
from gpucache.recipes.tokens import Tokens
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN, IndexView, entries_of
from gpucache.store.records import record_ids
from gpucache.store.table import Entries


@dataclass(frozen=True)
class Blocks(CachedSamples):
    """Only the last partial block is left over."""

    @property
    def length(self) -> int:
        assert self.recipe.task.block_length is not None
        return self.recipe.task.block_length

    def __len__(self) -> int:
        return self.cache.manifest.tokens // self.length

    def split_groups(self, sample_ids: Ints) -> Ints:
        return sample_ids

    def sizes(self, sample_ids: Ints) -> Sizes:
        return self._cut(len(sample_ids)).sizes

    def locate(self, sample_ids: Ints) -> Read:
        starts = sample_ids * self.length
        ends = np.concatenate([starts, starts + self.length - 1])
        firsts, lasts = np.split(self.cache.index.samples_holding(ends), 2)
        touched = [
            np.arange(first, last + 1) for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)
        ]
        entries = self.cache.index.samples.take(np.unique(np.concatenate(touched)))
        self.cache.records.read_ahead(entries)
        return functools.partial(self._read_blocks, sample_ids, entries)

    def _splits_by_content(self) -> bool:
        """A block has no content of its own: an edit anywhere before it moves its edges."""
        return False

    def _records(self, sample_ids: Ints) -> list[Bytes]:
        """That of each block's first token."""
        return super()._records(self.cache.index.samples_holding(sample_ids * self.length))

    def _read_blocks(self, sample_ids: Ints, entries: Entries) -> list[Sample]:
        pieces = [record_ids(record) for record in self.cache.records.read(entries)]
        piece_starts, starts = entries["first_token"], sample_ids * self.length
        # A token is in the last piece that starts no later than it does.
        firsts = np.searchsorted(piece_starts, starts, side="right") - 1
        lasts = np.searchsorted(piece_starts, starts + self.length - 1, side="right") - 1
        skips = starts - piece_starts[firsts]
        blocks = []
        for first, last, skipped in zip(firsts.tolist(), lasts.tolist(), skips.tolist(), strict=True):
            ids = np.concatenate(pieces[first : last + 1])[skipped : skipped + self.length]
            blocks.append(Tokens(ids, spans=[(0, self.length)]))
        segments = self._cut(len(blocks)).apply(blocks)
        return [
            Sample(sample_id, segment, [])
            for sample_id, segment in zip(sample_ids.tolist(), segments, strict=True)
        ]

    def _cut(self, count: int) -> Cut:
        """To the task, a block is a sample with no image, all of it supervised."""
        view = IndexView(
            samples=entries_of(SAMPLE, count, length=self.length),
            slots=entries_of(SLOT, 0),
            images=entries_of(IMAGE, 0),
            spans=entries_of(SPAN, count, start=0, end=self.length),
            slot_owner=np.zeros(0, np.int64),
            span_owner=np.arange(count),
        )
        return self.recipe.cut(view)
