"""Noise for a regression, drawn from its own held-out residuals."""

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.neighbours import Neighbours
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.learners.trees import grow_tree

_PROBES = 2000
_TREE_ROWS = 5000
_NEGLIGIBLE = 1e-3  # of a target's deviation


def random_share(examples: Examples, residuals: Array) -> Array:
    """For each target, 1 if its residuals are noise, 0 if they are the model's fault, or between.

    A model errs alike at neighbouring examples of different episodes, and noise does not.
    """
    sizeable = residuals.std(axis=0) > _NEGLIGIBLE
    if not sizeable.any():
        return np.zeros(residuals.shape[1])
    rows = np.arange(0, len(residuals), len(residuals) // _PROBES + 1)
    nearest = Neighbours(examples)(examples.inputs.take(rows), examples.held_out_members[rows])
    own, other = residuals[rows], residuals[nearest[1][:, 0]]
    unshared = ((own - other) ** 2).sum(axis=0) / np.maximum((own**2 + other**2).sum(axis=0), 1e-30)
    return np.asarray(sizeable * np.clip((unshared - 0.3) / 0.4, 0, 1))


class Noise:
    """Draws a logged residual from a region of like noise, which a tree finds. Its mean is 0."""

    def __init__(self, inputs: Inputs, residuals: Array) -> None:
        self.size = float(np.abs(residuals).mean(axis=0).max())
        if not self.size:
            return
        joined = inputs.joined()
        sizes = np.sqrt(np.abs(residuals[:, :16]) / (np.abs(residuals[:, :16]).mean(0) + 1e-30))
        some = slice(None, None, len(joined) // _TREE_ROWS + 1)
        # Splits that chance explains would only keep two policies from meeting the same noise.
        chance = SURPRISING**2 * sizes.var(axis=0).mean() / len(joined[some])
        self._tree = grow_tree(
            joined[some], sizes[some], None, min_samples_leaf=40, max_depth=10, ccp_alpha=chance
        )
        regions = self._tree.apply(joined)
        self._counts = np.bincount(regions)
        self._firsts = np.cumsum(self._counts) - self._counts
        sums = np.column_stack([np.bincount(regions, column) for column in residuals.T])
        centred = residuals - sums[regions] / self._counts[regions, None]
        self._residuals = centred[np.lexsort((centred[:, centred.var(axis=0).argmax()], regions))]

    def __call__(self, inputs: Inputs, rng: np.random.Generator, draws: int = 1) -> Array | float:
        """(draws, N, targets), or 0."""
        if not self.size:
            return 0.0
        regions = self._tree.apply(inputs.joined())
        picks = (rng.random((draws, len(regions))) * self._counts[regions]).astype(np.int64)
        return np.asarray(self._residuals[self._firsts[regions] + picks])


def reward_limits(rewards: Array, declared: tuple[float, float] | None) -> Array:
    """(2, K) for (N, K) rewards. One that keeps returning to its extreme is bounded there."""
    ends = np.array([rewards.min(axis=0), rewards.max(axis=0)])
    recurs = (rewards[:, None] == ends).mean(axis=0) > max(0.05, 1 / len(rewards))
    padded = ends + np.ptp(ends, axis=0) * np.array([[-3], [3]]) * ~recurs
    return np.asarray(padded.clip(*(declared or (-np.inf, np.inf))))


class RewardNoise:
    """Moves a mean reward down or up by a drawn residual, within the `limits`.

    It rises by `up` with the chance `down / (down + up)`, which keeps the mean.
    """

    def __init__(self, rewards: Array, limits: Array, inputs: Inputs, residuals: Array) -> None:
        self._limits, self._noise = limits, Noise(inputs, residuals)
        self._is_binary = bool(np.isin(rewards, limits).all())

    def __call__(self, means: Array, inputs: Inputs, rng: np.random.Generator) -> Array:
        """(N, 1), as the `means` are."""
        if not self._noise.size:
            return means
        size = np.inf if self._is_binary else abs(np.reshape(self._noise(inputs, rng), (-1, 1)))
        low, high = self._limits
        down, up = np.minimum(size, means - low), np.minimum(size, high - means)
        rises = rng.random(means.shape) * (down + up) < down
        return np.asarray(means + np.where(rises, up, -down))
