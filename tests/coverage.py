"""Whether an interval holds the truth. One that holds nearly everything does not pass for that."""

import numpy as np


def covers(found, truth, within=None):
    """It holds the truth, and is no wider than `within`: by default, half of all that is possible.

    A difference states no range of possible values, so its test must give `within`.
    """
    low, high = found.interval
    within = np.ptp(found.limits) / 2 if within is None else within
    return bool(low <= truth <= high and high - low <= within < np.inf)


def admits(found, truth):
    """For logs that cannot answer: the interval may be of no use, if the verdict owns up to it."""
    low, high = found.interval
    return covers(found, truth) or (low <= truth <= high and found.verdict != "reliable")
