"""Blocks for pretraining: a cache's tokens end to end, cut at equal distances."""

import dataclasses
import functools
import warnings
from dataclasses import dataclass, field

import numpy as np

from gpucache._numbers import Bytes, Ints
from gpucache.loading.samples.cached import CachedSamples, row_of
from gpucache.loading.samples.protocol import Change, Fetched, Read, Row, Sample, SampleSource
from gpucache.loading.samples.token_streams import BySide, InInputOrder, Pieces, TokenStream
from gpucache.plan.split import bar_for, scores
from gpucache.recipes.tasks.cut import Cut, Sizes
from gpucache.store.index import IMAGE, SAMPLE, SLOT, SPAN, IndexView, entries_of, scan
from gpucache.store.records import record_ids


@dataclass(frozen=True)
class Blocks(CachedSamples):
    """Only the last partial block is left over."""

    stream: TokenStream = field(default_factory=InInputOrder)

    @property
    def length(self) -> int:
        assert self.recipe.task.block_length is not None
        return self.recipe.task.block_length

    def __len__(self) -> int:
        return self.cache.manifest.tokens // self.length

    def for_split(self, fraction: float, seed: int) -> SampleSource:
        """A block has no content of its own, as an edit before it moves its edges. So documents are split."""
        if self.cache.manifest.split != "content":
            return self
        index = self.cache.index
        all_groups = (index.samples.take(numbers)["group"] for numbers in scan(len(index)))
        bar = bar_for(fraction, (scores(groups, seed) for groups in all_groups))
        sides = BySide.of(index, lambda groups: scores(groups, seed) < bar)
        if sides.held_out.count == 0:  # it is all one document
            return self
        training_share = sides.training_tokens / self.cache.manifest.tokens
        if training_share < (1 - fraction) / 2:
            warnings.warn(
                f"The split leaves only {training_share:.0%} of the tokens of {self.cache.folder} for "
                "training, because it holds out whole documents. Divide long ones into rows, or try another "
                "split_seed.",
                stacklevel=2,
            )
        return _BlocksBySide(self.cache, self.recipe, sides)

    def split_groups(self, sample_ids: Ints) -> Ints:
        return sample_ids

    def sizes(self, sample_ids: Ints) -> Sizes:
        starts, ends = self._ranges(sample_ids)
        return self._cut(ends - starts).sizes

    def locate(self, sample_ids: Ints) -> Read:
        pieces = self.stream.pieces(self.cache.index, *self._ranges(sample_ids))
        self.cache.records.read_ahead(self.cache.index.samples.take(pieces.numbers))
        return functools.partial(self._read_blocks, sample_ids, pieces)

    def rows(self, sample_ids: Ints) -> list[list[Row]]:
        starts, ends = self._ranges(sample_ids)
        pieces = self.stream.pieces(self.cache.index, starts, ends)
        rows = list(map(row_of, super()._records(pieces.numbers)))
        firsts, lasts = pieces.holding(starts).tolist(), pieces.holding(ends - 1).tolist()
        return [rows[first : last + 1] for first, last in zip(firsts, lasts, strict=True)]

    def _splits_by_content(self) -> bool:
        return False

    def _ranges(self, sample_ids: Ints) -> tuple[Ints, Ints]:
        """Where these blocks start and end in the stream."""
        starts = sample_ids * self.length
        return starts, starts + self.length

    def _records(self, sample_ids: Ints) -> list[Bytes]:
        """That of each block's first token."""
        starts, _ = self._ranges(sample_ids)
        pieces = self.stream.pieces(self.cache.index, starts, starts + 1)
        return super()._records(pieces.numbers[pieces.holding(starts)])

    def _read_blocks(self, sample_ids: Ints, pieces: Pieces) -> Fetched:
        ids_of_piece = [record_ids(record) for record in super()._records(pieces.numbers)]
        starts, ends = self._ranges(sample_ids)
        firsts, lasts = pieces.holding(starts), pieces.holding(ends - 1)
        skips, lengths = starts - pieces.starts[firsts], ends - starts
        blocks = []
        for first, last, skipped, length in np.stack([firsts, lasts, skips, lengths], axis=1).tolist():
            blocks.append(np.concatenate(ids_of_piece[first : last + 1])[skipped : skipped + length])
        segments = self._cut(lengths).apply(blocks)
        samples = [
            Sample(sample_id, segment, [])
            for sample_id, segment in zip(sample_ids.tolist(), segments, strict=True)
        ]
        return Fetched(samples, check=lambda start, stop: None)  # they have no images

    def _cut(self, lengths: Ints) -> Cut:
        """To the task, a block is a sample with no image, all of it supervised."""
        count = len(lengths)
        view = IndexView(
            samples=entries_of(SAMPLE, count, length=lengths),
            slots=entries_of(SLOT, 0),
            images=entries_of(IMAGE, 0),
            spans=entries_of(SPAN, count, start=0, end=lengths),
            slot_owner=np.zeros(0, np.int64),
            span_owner=np.arange(count),
        )
        return self.recipe.cut(view)


@dataclass(frozen=True)
class _BlocksBySide(Blocks):
    """Training's blocks, and then the held-out ones. A side with too few tokens has one short block."""

    stream: BySide

    def __len__(self) -> int:
        held_out_tokens = self.cache.manifest.tokens - self.stream.training_tokens
        return self._training_blocks + max(1, held_out_tokens // self.length)

    def for_split(self, fraction: float, seed: int) -> SampleSource:
        return self

    def split_groups(self, sample_ids: Ints) -> Ints:
        """Each side's first document stands for all of that side."""
        first = np.zeros(1, np.int64)
        of_training, of_held_out = self.stream.training.find(first), self.stream.held_out.find(first)
        numbers = np.where(sample_ids < self._training_blocks, of_training, of_held_out)
        return np.asarray(self.cache.index.samples.take(numbers)["group"])

    def changed(self, change: Change) -> SampleSource:
        return dataclasses.replace(self, recipe=change(self).recipe)

    @property
    def _training_blocks(self) -> int:
        return max(1, self.stream.training_tokens // self.length)

    def _splits_by_content(self) -> bool:
        return True

    def _ranges(self, sample_ids: Ints) -> tuple[Ints, Ints]:
        is_training, border = sample_ids < self._training_blocks, self.stream.training_tokens
        held_out_starts = border + (sample_ids - self._training_blocks) * self.length
        starts = np.where(is_training, sample_ids * self.length, held_out_starts)
        side_ends = np.where(is_training, border, self.cache.manifest.tokens)
        return starts, np.minimum(starts + self.length, side_ends)
