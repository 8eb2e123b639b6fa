"""The cheapest partition of a list into contiguous runs."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


def cheapest_cuts(count: int, costs: Callable[[int], ArrayLike]) -> list[tuple[int, int]]:
    """Finds each run's start and end, last run first, by dynamic programming.

    `costs(end)` has the cost of the run from each earlier index up to `end`. Among equals, the shortest wins.
    """
    best, starts = np.zeros(count + 1), [0] * (count + 1)
    for end in range(1, count + 1):
        totals = best[:end] + np.asarray(costs(end))
        starts[end] = end - 1 - int(totals[::-1].argmin())
        best[end] = totals[starts[end]]
    runs, end = [], count
    while end:
        runs.append((starts[end], end))
        end = starts[end]
    return runs
