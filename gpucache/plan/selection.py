"""A subset of the samples, kept as one bit each."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpucache._numbers import Bytes, Flags, Ints

_WORD = 64


@dataclass(frozen=True)
class Selection:
    """The first `count` of the samples whose bits are set, or of all samples if there are no bits."""

    count: int
    words: Bytes | None = None  # each line holds 64 bits
    chosen_before: Ints | None = None  # for each word, the set bits in the words before it

    @classmethod
    def from_scan(cls, masks: Iterable[Flags]) -> "Selection":
        """Every mask but the last must have a multiple of 64 flags."""
        words = [np.zeros((0, _WORD // 8), np.uint8)]
        counts = [np.zeros(1, np.uint8)]
        for mask in masks:
            bits = np.pad(mask, (0, -len(mask) % _WORD)).reshape(-1, _WORD)
            words.append(np.packbits(bits, axis=1))
            counts.append(bits.sum(axis=1, dtype=np.uint8))
        chosen_before = np.concatenate(counts).cumsum(dtype=np.int64)
        return cls(int(chosen_before[-1]), np.concatenate(words), chosen_before)

    def first(self, most: int) -> "Selection":
        return dataclasses.replace(self, count=min(self.count, most))

    def find(self, numbers: Ints) -> Ints:
        """Where the chosen samples with these numbers are among all samples.

        The n-th is in the last word that has at most n chosen before it. If it is that word's k-th, its place
        in the word is the number of places up to which no more than k bits are set.
        """
        if self.words is None or self.chosen_before is None:
            return numbers
        word = np.searchsorted(self.chosen_before, numbers, side="right") - 1
        number_in_word = (numbers - self.chosen_before[word]).astype(np.uint8)
        set_so_far = np.unpackbits(self.words[word], axis=1).cumsum(axis=1, dtype=np.uint8)
        place_in_word = (set_so_far <= number_in_word[:, np.newaxis]).sum(axis=1)
        return np.asarray(word * _WORD + place_in_word)
