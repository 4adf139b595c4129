"""What it means that an env truncated an episode: it is over, as in SB3's `evaluate_policy`."""

from dataclasses import replace

import numpy as np

from gym_ope.data.dataset import Dataset


def end_truncated(data: Dataset, at_horizon_too: bool = False) -> Dataset:
    """Mark as terminated the episodes that were truncated short of the horizon."""
    last = data.offsets[1:] - 1
    rows = last[data.truncated[last] & (at_horizon_too | (data.lengths < data.horizon))]
    if not len(rows):
        return data
    terminated, truncated = data.terminated.copy(), data.truncated.copy()
    terminated[rows], truncated[rows] = True, False
    return replace(data, terminated=terminated, truncated=truncated)


def shows_time_limit(data: Dataset) -> bool:
    """Whether most truncations, and several, come at one step that no episode outlasts."""
    lengths = data.lengths[data.truncated[data.offsets[1:] - 1]]
    return bool(np.count_nonzero(lengths == data.lengths.max()) > max(len(lengths) / 2, 1))
