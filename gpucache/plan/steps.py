"""Cuts an epoch's rows into steps, and deals each step among the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucache._numbers import Ints
from gpucache.plan.order import Order
from gpucache.plan.sequences import CELLS, LENGTH, SUPERVISED, TARGET_LENGTH, Rows


class Position(NamedTuple):
    """A place in an epoch's rows. It holds for any world size and any batch size."""

    epoch: int
    window: int
    offset: int  # rows of the window that have been consumed
    group_size: int  # the global batch when the epoch began


class Step(NamedTuple):
    """One rank's part of a step."""

    rows: list[Ints]  # as many on every rank
    real_rows: int  # the rest repeat a real row, to keep shapes equal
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

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def start(self, epoch: int) -> Position:
        return Position(epoch, 0, 0, self.global_batch)

    def count_steps(self, epoch: int) -> int:
        whole, rest = divmod(self.order.count_rows(epoch), self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def steps(self, position: Position, rank: int) -> Iterator[Step]:
        """The rest of the epoch, for one rank."""
        epoch, first_window, offset, group_size = position
        if first_window == offset == 0:
            group_size = self.global_batch
        pieces, missing = [], self.global_batch
        for window in range(first_window, self.order.windows(group_size)):
            rows = self.order.rows(epoch, window, group_size)
            while offset < len(rows):
                pieces.append(rows.between(offset, min(offset + missing, len(rows))))
                offset, missing = offset + len(pieces[-1]), missing - len(pieces[-1])
                position = Position(epoch, window, offset, group_size)
                if not missing:
                    yield self._step(Rows.join(pieces), rank, position)
                    pieces, missing = [], self.global_batch
            offset = 0
        if pieces and not self.drop_last:
            yield self._step(Rows.join(pieces), rank, position)

    def _step(self, rows: Rows, rank: int, after: Position) -> Step:
        hands, real = self._deal(rows)
        sizes = rows.sizes[hands]
        lengths = sizes[..., LENGTH]
        without_images = sizes[..., CELLS].sum(axis=1) == 0
        longest = int(lengths.max())
        if self.dummy_length is not None and without_images.any():
            # The dummy goes after the rank's shortest row.
            longest = max(longest, int(lengths[without_images].min(axis=1).max()) + self.dummy_length)
        total, own = int(rows.sizes[:, SUPERVISED].sum()), int(sizes[rank, : real[rank], SUPERVISED].sum())
        return Step(
            rows=[rows.members(row) for row in hands[rank].tolist()],
            real_rows=int(real[rank]),
            length=longest,
            target_length=int(sizes[..., TARGET_LENGTH].max()),
            needs_dummy=self.dummy_length is not None and bool(without_images[rank]),
            num_tokens=total,
            loss_weight=self.world_size * own / total,
            after=after,
        )

    def _deal(self, rows: Rows) -> tuple[Ints, Ints]:
        """A (ranks, rows) table of row numbers, and how many in each hand are real."""
        ranks, count = self.world_size, len(rows)
        each = -(-count // ranks)
        if self.order.rearranges and ranks > 1:
            hands = _balance(rows.sizes, ranks)
        else:  # consecutive rows, so that gathering restores the order
            hands = np.full((ranks, each), -1)
            hands[np.arange(each) < (count - np.arange(ranks)[:, None] + ranks - 1) // ranks] = np.arange(
                count
            )
        real = (hands >= 0).sum(axis=1)
        cheapest = np.lexsort((rows.sizes[:, LENGTH], rows.sizes[:, CELLS]))[0]
        return np.where(hands >= 0, hands, cheapest), real


def _balance(sizes: Ints, ranks: int) -> Ints:
    """Round by round, the heaviest rows go to the least loaded ranks. Gaps are -1."""
    tokens, cells = sizes[:, LENGTH] + sizes[:, TARGET_LENGTH], sizes[:, CELLS]
    # Each as a share of its total, in whole numbers, so that all ranks agree.
    cost = (tokens << 30) // tokens.sum() + (cells << 30) // max(1, cells.sum())
    heaviest = np.argsort(-cost, kind="stable")
    hands, load = np.full((ranks, -(-len(cost) // ranks)), -1), np.zeros(ranks, np.int64)
    for turn in range(hands.shape[1]):
        dealt = heaviest[turn * ranks : (turn + 1) * ranks]
        takers = np.argsort(load, kind="stable")[: len(dealt)]
        hands[takers, turn] = dealt
        load[takers] += cost[dealt]
    return hands
