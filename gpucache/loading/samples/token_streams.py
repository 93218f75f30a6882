"""The records of a cache of documents, end to end in some order. Blocks are cut from such a stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from gpucache._numbers import Flags, Ints, places_in, starts_of
from gpucache.plan.selection import Selection
from gpucache.store.index import Index, scan

_STRETCH = 64  # records


class Pieces(NamedTuple):
    """Some records, in the stream's order."""

    numbers: Ints  # in the cache
    starts: Ints  # of their tokens in the stream

    def holding(self, tokens: Ints) -> Ints:
        """A token is in the last piece that starts no later than it does."""
        return np.searchsorted(self.starts, tokens, side="right") - 1


class TokenStream(Protocol):
    def pieces(self, index: Index, starts: Ints, ends: Ints) -> Pieces:
        """The records that hold these ranges of the stream's tokens, each once."""


class InInputOrder(TokenStream):
    def pieces(self, index: Index, starts: Ints, ends: Ints) -> Pieces:
        numbers = _covering(*np.split(index.samples_holding(np.concatenate([starts, ends - 1])), 2))
        return Pieces(numbers, np.asarray(index.samples.take(numbers)["first_token"]))


@dataclass(frozen=True)
class BySide(TokenStream):
    """Training's documents, and then those that are held out.

    It keeps a bit for each record and side, and where every stretch of 64 records starts.
    """

    training: Selection
    held_out: Selection
    training_tokens: int
    stretch_starts: Ints

    @classmethod
    def of(cls, index: Index, is_held_out: Callable[[Ints], Flags]) -> "BySide":
        """`is_held_out` is asked about split groups."""
        stretch_starts = []
        records = tokens = 0

        def masks(held_out: bool) -> Iterator[Flags]:
            nonlocal records, tokens
            for numbers in scan(len(index)):
                entries = index.samples.take(numbers)
                is_on_side = is_held_out(entries["group"]) == held_out
                lengths = entries["length"][is_on_side]
                first_to_open_a_stretch = -records % _STRETCH
                stretch_starts.append(tokens + starts_of(lengths)[first_to_open_a_stretch::_STRETCH])
                records += len(lengths)
                tokens += int(lengths.sum(dtype=np.int64))
                yield is_on_side

        training = Selection.from_scan(masks(held_out=False))
        training_tokens = tokens
        held_out = Selection.from_scan(masks(held_out=True))
        return cls(training, held_out, training_tokens, np.concatenate(stretch_starts))

    def pieces(self, index: Index, starts: Ints, ends: Ints) -> Pieces:
        first_stretches = np.searchsorted(self.stretch_starts, starts, side="right") - 1
        last_stretches = np.searchsorted(self.stretch_starts, ends - 1, side="right") - 1
        stretches = _covering(first_stretches, last_stretches)
        # The stream's last stretch is filled up with its last record, at places that no range reaches.
        places = np.minimum(stretches[:, np.newaxis] * _STRETCH + np.arange(_STRETCH), len(index) - 1)
        numbers = self._numbers_at(places.ravel())
        lengths = index.samples.take(numbers)["length"].reshape(places.shape).astype(np.int64)
        starts_in_stretch = lengths.cumsum(axis=1) - lengths
        nearby = Pieces(numbers, (self.stretch_starts[stretches, np.newaxis] + starts_in_stretch).ravel())
        needed = _covering(nearby.holding(starts), nearby.holding(ends - 1))
        return Pieces(nearby.numbers[needed], nearby.starts[needed])

    def _numbers_at(self, places: Ints) -> Ints:
        """The places are sorted."""
        in_training, beyond = np.split(places, [np.searchsorted(places, self.training.count)])
        return np.concatenate(
            [self.training.find(in_training), self.held_out.find(beyond - self.training.count)]
        )


def _covering(firsts: Ints, lasts: Ints) -> Ints:
    """The numbers from each first to its last, sorted and each once."""
    return np.unique(places_in(firsts, lasts - firsts + 1))
