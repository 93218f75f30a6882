"""A keyed permutation that is evaluated at any place without an array of the whole, on any NumPy."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from gpucache._numbers import Ints

Words = NDArray[np.uint64]

_ROUNDS = 6
# With fewer bits than this a half, a Feistel network favours some orders.
_FEWEST_BITS = 4


def derive_key(*parts: int | str) -> int:
    """Parts are hashed together, so that seed 1 in epoch 0 has nothing in common with seed 0 in epoch 1."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def scramble(values: Ints | Words, key: int) -> Words:
    """SplitMix64's output function."""
    words = values.astype(np.uint64) + np.uint64(key)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))


def permute(places: Ints, count: int, key: int) -> Ints:
    """What a shuffle of `range(count)` has at `places`: a Feistel network, walked until it lands in range.

    The network permutes all numbers of so many bits. Following a number's cycle to its next member below
    `count` permutes those alone, and takes under two steps on average.
    """
    bits = max(2 * _FEWEST_BITS, (count - 1).bit_length())
    keys = [derive_key(key, number) for number in range(_ROUNDS)]
    if count < 1 << 2 * _FEWEST_BITS:  # one lap of the whole domain is quicker than many short walks
        order = _encrypt(np.arange(1 << bits, dtype=np.uint64), bits, keys)
        return order[order < count].astype(np.int64)[places]
    values = _encrypt(places.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= count)
    while len(outside):
        values[outside] = _encrypt(values[outside], bits, keys)
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def _encrypt(values: Words, bits: int, keys: list[int]) -> Words:
    low_bits = bits // 2
    for key in keys:  # the halves change places, and with an odd number of bits, sizes too
        high_bits = bits - low_bits
        low = values & np.uint64((1 << low_bits) - 1)
        high = values >> np.uint64(low_bits)
        high ^= scramble(low, key) & np.uint64((1 << high_bits) - 1)
        values = low << np.uint64(high_bits) | high
        low_bits = high_bits
    return values
