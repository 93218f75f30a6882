"""Which part of a mixture each place of an epoch draws from, and how many that part has given before."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gpucache._numbers import Ints, owners_of, starts_of
from gpucache.plan.population import Shuffle

# Within this many places the parts come in a random order. Saved positions depend on it.
_STRETCH = 1024


def apportion(weights: Sequence[float], total: int) -> list[int]:
    """Each share is rounded down, and the largest remainders get one more. Exact, so that ranks agree."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight * total / sum(exact) for weight in exact]
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda part: counts[part] - shares[part])
    for part in by_remainder[: total - sum(counts)]:
        counts[part] += 1
    return counts


def in_turn(counts: Sequence[int], places: Ints) -> tuple[Ints, Ints]:
    """One part after another."""
    starts = starts_of(np.array(counts, np.int64))
    parts = np.searchsorted(starts, places, side="right") - 1
    return parts, places - starts[parts]


def interleaved(counts: Sequence[int], epoch: int, places: Ints, shuffle: Shuffle) -> tuple[Ints, Ints]:
    """Every stretch has each part's share. A part's draws come in their own order, and so never early."""
    parts, earlier_draws = np.empty_like(places), np.empty_like(places)
    stretches, offsets = np.divmod(places, _STRETCH)
    for stretch, members in groups_of(stretches):
        before = _drawn_before(counts, stretch * _STRETCH)
        within = _drawn_before(counts, min((stretch + 1) * _STRETCH, sum(counts))) - before
        size = int(within.sum())
        pattern = _evenly_spread(within)[shuffle(np.arange(size), size, "mixture", epoch, stretch)]
        draws_by_part = np.arange(size) + (before - starts_of(within)).repeat(within)
        draws = np.empty(size, np.int64)
        draws[np.argsort(pattern, kind="stable")] = draws_by_part
        parts[members], earlier_draws[members] = pattern[offsets[members]], draws[offsets[members]]
    return parts, earlier_draws


def groups_of(values: Ints) -> list[tuple[int, Ints]]:
    """Each distinct value, and where it is."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, starts)[1:], strict=True))


def _drawn_before(counts: Sequence[int], place: int) -> Ints:
    """The first part takes its share of the places, rounded down; the next its share of the rest; and so on.

    One more place adds one to exactly one part, and the epoch's last place completes every count.
    """
    drawn = []
    total = sum(counts)
    for count in counts:
        drawn.append(place * count // total if count else 0)
        place -= drawn[-1]
        total -= count
    return np.array(drawn, np.int64)


def _evenly_spread(counts: Ints) -> Ints:
    """Each part's number, as often as its count."""
    parts = owners_of(counts)
    share_done = (np.arange(len(parts)) - starts_of(counts)[parts]) / counts[parts]
    return parts[np.argsort(share_done, kind="stable")]
