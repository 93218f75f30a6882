"""Which rank gets which of a step's sequences: a table of their numbers, with a line for each rank."""

import numpy as np

from gpucache._numbers import Ints, ceil_div
from gpucache.plan.sequences import Costs

GAP = -1  # at the end of a line, in a last step that does not divide evenly
_SHARE_BITS = 30


def consecutive(count: int, ranks: int) -> Ints:
    """In order, so that gathering restores it. The first `count % ranks` ranks get one more each."""
    fewest, ranks_with_more = divmod(count, ranks)
    if ranks_with_more == 0:
        return np.arange(count).reshape(ranks, fewest)
    is_real = np.ones((ranks, fewest + 1), bool)
    is_real[ranks_with_more:, -1] = False
    assignment = np.full(is_real.shape, GAP)
    assignment[is_real] = np.arange(count)
    return assignment


def balanced(costs: Costs, ranks: int) -> Ints:
    """Round by round, the heaviest sequences go to the least loaded ranks."""
    weights = _shares(costs.tokens) + _shares(costs.cells)
    heaviest_first = np.argsort(-weights, kind="stable")
    rounds = ceil_div(len(weights), ranks)
    assignment = np.full((ranks, rounds), GAP)
    loads = np.zeros(ranks, np.int64)
    for number in range(rounds):
        given = heaviest_first[number * ranks : (number + 1) * ranks]
        least_loaded = np.argsort(loads, kind="stable")[: len(given)]
        assignment[least_loaded, number] = given
        loads[least_loaded] += weights[given]
    return assignment


def _shares(values: Ints) -> Ints:
    """Of their total, in fixed point, so that all ranks agree."""
    return np.asarray((values << _SHARE_BITS) // max(1, values.sum()))
