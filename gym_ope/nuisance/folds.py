"""Which episodes a model is fitted on, and which it scores."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array

FOLDS = 5


class Split(NamedTuple):
    """Model f is trained on the episodes `training[:, f]`; model `scorer[i]` scores episode i."""

    training: Array
    scorer: Array


def random_folds(n_episodes: int, count: int, rng: np.random.Generator) -> Split:
    if count < 2:
        raise ValueError(f"n_folds={count} leaves nothing to fit on. Give at least 2.")
    count = min(count, n_episodes)
    scorer = rng.permutation(n_episodes) % count
    return Split(scorer[:, None] != np.arange(count), scorer)
