"""Cuts an epoch's sequences into steps, and gives each rank its share of a step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucache._numbers import Flags, Ints, ceil_div
from gpucache.plan.assignment import GAP, balanced, consecutive
from gpucache.plan.order import Order
from gpucache.plan.sequences import PlannedSequences


class Position(NamedTuple):
    """A place in an epoch's sequences. It holds for any world size and any batch size."""

    epoch: int
    window: int
    offset: int  # sequences of the window that have been consumed
    group_size: int  # the global batch when the epoch began


class Step(NamedTuple):
    """One rank's share of a step."""

    sequences: list[Ints]  # the sample IDs of each; as many on every rank
    real_sequences: int  # the rest are fillers, which repeat a real one to keep shapes equal
    length: int  # the longest on any rank, with room for a dummy image
    target_length: int
    needs_dummy: bool
    num_tokens: int
    loss_weight: float
    after: Position


@dataclass(frozen=True, kw_only=True)
class Plan:
    order: Order
    batch_size: int
    world_size: int = 1
    drop_last: bool = False
    dummy_length: int | None = None  # set when every rank must run the vision tower
    counts_sequences: bool = False  # the loss is a mean over them, and not over their tokens

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def start(self, epoch: int) -> Position:
        return Position(epoch, window=0, offset=0, group_size=self.global_batch)

    def count_steps(self, epoch: int) -> int:
        sequences = self.order.count_sequences(epoch)
        if self.drop_last:
            return sequences // self.global_batch
        return ceil_div(sequences, self.global_batch)

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """The rest of the epoch, for one rank. A step may take sequences from several windows."""
        if position.window == position.offset == 0:
            position = self.start(position.epoch)
        epoch, group_size, offset = position.epoch, position.group_size, position.offset
        pieces = []
        missing = self.global_batch
        for window in range(position.window, self.order.count_windows(group_size)):
            sequences = self.order.sequences(epoch, window, group_size)
            while offset < len(sequences):
                taken = min(missing, len(sequences) - offset)
                pieces.append(sequences.between(offset, offset + taken))
                offset += taken
                missing -= taken
                position = Position(epoch, window, offset, group_size)
                if missing == 0:
                    yield self._step(PlannedSequences.join(pieces), rank, after=position)
                    pieces = []
                    missing = self.global_batch
            offset = 0
        if pieces and not self.drop_last:
            yield self._step(PlannedSequences.join(pieces), rank, after=position)

    def _step(self, sequences: PlannedSequences, rank: int, after: Position) -> Step:
        costs = sequences.costs
        if self.order.rearranges and self.world_size > 1:
            assignment = balanced(costs, self.world_size)
        else:
            assignment = consecutive(len(sequences), self.world_size)
        is_gap = assignment == GAP
        real = assignment[rank][~is_gap[rank]]
        if is_gap.any():
            cheapest = np.lexsort((costs.length, costs.cells))[0]
            assignment[is_gap] = cheapest
            if self.counts_sequences:  # a rank repeats its own first, and so can do without the filler
                assignment = np.where(is_gap, assignment[:, :1], assignment)

        length, needs_dummy = int(costs.length.max()), False
        if self.dummy_length is not None:
            lacks_images = costs.cells[assignment].sum(axis=1) == 0
            length = length_with_dummies(costs.length[assignment], lacks_images, self.dummy_length)
            needs_dummy = bool(lacks_images[rank])
        counted = np.ones_like(costs.supervised) if self.counts_sequences else costs.supervised
        return Step(
            sequences=sequences.members(assignment[rank]),
            real_sequences=len(real),
            length=length,
            target_length=int(costs.target_length.max()),
            needs_dummy=needs_dummy,
            num_tokens=int(costs.supervised.sum()),
            loss_weight=self.world_size * int(counted[real].sum()) / int(counted.sum()),
            after=after,
        )


def length_with_dummies(lengths: Ints, lacks_images: Flags, dummy_length: int) -> int:
    """The longest of (ranks, sequences), once each rank with no image has put a dummy after its shortest."""
    longest = int(lengths.max())
    if lacks_images.any():
        shortest_of_each = lengths[lacks_images].min(axis=1)
        return max(longest, int(shortest_of_each.max()) + dummy_length)
    return longest
