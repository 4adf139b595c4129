"""A finite-sample lower bound on the mean of non-negative samples."""

import numpy as np
from scipy.special import logsumexp

from gym_ope.batches import Array

_STAKES = 0.9 * 0.5 ** np.arange(10)


def betting_lower_bound(samples: Array, level: float) -> float:
    """The greatest m at which betting on `mean > m` multiplies wealth by 1 / (1 - level).

    Wealth is the average over stakes c of prod_i (1 + c * (x_i / m - 1)). Its expectation is at
    most 1 if the mean is at most m, so Markov's inequality gives the guarantee. The samples
    need no upper bound.
    """
    goal = np.log(len(_STAKES) / (1 - level))
    low, high = 0.0, float(samples.mean())
    for _ in range(30 if high > 0 else 0):
        middle = (low + high) / 2
        gains = samples / middle - 1
        wealth = logsumexp([np.log1p(stake * gains).sum() for stake in _STAKES])
        low, high = (middle, high) if wealth >= goal else (low, middle)
    return low
