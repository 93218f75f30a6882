"""The train and validation split."""

import numpy as np

from gpucache._numbers import Flags, Ints, ceil_div
from gpucache.plan.permutation import derive_key, scramble

_WHOLE = 1 << 24  # fractions are counted in parts of this, so that every machine rounds alike


def in_validation(split_groups: Ints, fraction: float, seed: int) -> Flags:
    """The groups are cut into strata of 1 / `fraction` groups, and one is drawn from each.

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
