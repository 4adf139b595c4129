"""What a page may show without describing any one episode."""

import numpy as np

from gym_ope.batches import Array

FEWEST_EPISODES = 11  # behind any row, label or cell


def count_episodes(groups: Array, episodes: Array, n_groups: int = 0) -> Array:
    """How many different episodes each group has rows of. Both are numbered from 0."""
    stride = int(episodes.max(initial=0)) + 1
    return np.bincount(np.unique(groups * stride + episodes) // stride, minlength=n_groups)


def shareable_rows(sizes: Array) -> Array:
    """Which rows of a table to show, given the episodes in each.

    The withheld rows could be had by subtraction, so together they must be large enough too.
    """
    is_shown = sizes >= FEWEST_EPISODES
    if 0 < sizes[~is_shown].sum() < FEWEST_EPISODES:
        is_shown[np.where(is_shown, sizes, np.inf).argmin()] = False
    return is_shown
