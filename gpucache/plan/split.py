"""The train and validation split."""

from collections.abc import Iterable

import numpy as np

from gpucache._numbers import Flags, Ints, ceil_div
from gpucache.plan.permutation import derive_key, scramble

_WHOLE = 1 << 24  # fractions are counted in parts of this, so that every machine rounds alike
_TOP = 1 << 62


def scores(content_keys: Ints, seed: int) -> Ints:
    """Evenly spread from 0 to `_TOP`. The groups that score below a bar are held out."""
    return np.asarray(scramble(content_keys, derive_key("split", seed)) >> np.uint64(2), np.int64)


def bar_for(fraction: float, all_scores: Iterable[Ints]) -> int:
    """The fraction of the whole range, moved only as far as it takes to leave a group on each side."""
    bar = max(1, round(fraction * _WHOLE)) * (_TOP // _WHOLE)
    lowest, highest = _TOP, 0
    for some in all_scores:
        lowest, highest = min(lowest, int(some.min(initial=_TOP))), max(highest, int(some.max(initial=0)))
        if lowest < bar <= highest:
            return bar
    # One group alone is for training.
    return min(max(bar, lowest + 1), highest)


def in_validation(split_groups: Ints, fraction: float, seed: int) -> Flags:
    """Groups that are numbered in order are cut into strata of 1 / `fraction`, and one is drawn from each.

    That makes the share exact even in a small set, and no sample changes sides when rows are added.

    Group g lies in the stratum that holds its middle: s = floor((g + 1/2) * fraction). Turned round, the
    first group of stratum s is ceil(s / fraction - 1/2).
    """
    parts = max(1, round(fraction * _WHOLE))
    half = parts // 2
    stratum = (split_groups * parts + half) // _WHOLE
    first = ceil_div(stratum * _WHOLE - half, parts)
    first_of_next = ceil_div((stratum + 1) * _WHOLE - half, parts)
    drawn = scramble(stratum, derive_key("split", seed)) % (first_of_next - first).astype(np.uint64)
    return np.asarray(split_groups == first + drawn.astype(np.int64))
