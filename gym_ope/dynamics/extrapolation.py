"""How far rollouts stray from the logged states and actions, and what that leaves unknown."""

from dataclasses import replace

import numpy as np

from gym_ope.batches import Array, Batch, chunks, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.neighbours import TREE_DIMENSIONS, Neighbours
from gym_ope.dynamics.transitions import Transitions
from gym_ope.inference import Bound
from gym_ope.inference.constants import FAR, NOTICEABLE_MASS
from gym_ope.inference.returns import ReturnRange
from gym_ope.learners.cross_fitting import Examples
from gym_ope.nuisance.log import FittedLog

_PROBES = 2000
_MOST_IN_A_TREE = 200_000
_MOST_STEPS, _FEWEST_ROLLOUTS = 40_000, 200


class SupportDistance:
    """Distances to the nearest of some logged rows with the same action, in standard deviations.

    `typical` is that of a held-out row. By default it takes as many rows as are quick to search.
    """

    def __init__(self, log: FittedLog, most: int | None = None) -> None:
        logged = Transitions(log)
        self._encoder = encoder = logged.encoder

        def examples_at(rows: Array) -> Examples:
            inputs = encoder.pairs(logged.before(rows), log.data.actions[rows])
            return logged.examples(rows, inputs, rows)

        few = examples_at(np.arange(1))
        self.is_wide = few.variables(few.inputs).shape[1] > TREE_DIMENSIONS
        most = most or (MOST_ROWS if self.is_wide else _MOST_IN_A_TREE)
        examples = examples_at(logged.some(np.ones(log.data.n_steps, bool), most))
        probes = examples.take(some_rows(len(examples.groups), _PROBES, log.rng("probes")))
        self._neighbours = Neighbours(examples)
        usual = self._neighbours(probes.inputs, probes.held_out_members)[0]
        self.typical, self._reach = float(usual.mean()), float(np.quantile(usual, 0.99))
        states = examples.inputs.states
        self._range = states.min(axis=0), states.max(axis=0)

    def overshoots(self, observations: Batch) -> Array:
        """How far the furthest coordinate of each is past its logged range."""
        states = self._encoder.coordinates.encode(observations)
        return np.asarray(np.abs(states - states.clip(*self._range)).max(axis=1))

    def __call__(self, observations: Batch, actions: Array) -> tuple[Array, Array]:
        """Each row's distance, and how far it is beyond the log, where 1 is `FAR`.

        Among many coordinates a distance hides the one that has run past its logged range.
        """
        coordinates, parts = self._encoder.coordinates, []
        for rows in chunks(len(actions), max(coordinates.size, 256)):
            inputs = self._encoder.pairs(
                coordinates.encode(take(observations, rows)), actions[rows]
            )
            parts.append(self._neighbours(inputs, np.zeros(len(inputs.states), np.int64))[0][:, 0])
        distances = np.concatenate(parts)
        beyond = (distances - self._reach) / max(FAR, self.typical)
        return distances, np.maximum(beyond, self.overshoots(observations) / FAR)


class Extrapolation:
    """How far some of the `trajectories` have been from the data, at each step.

    `distance` is their mean distance from the log, as a multiple of a held-out row's.
    """

    def __init__(self, log: FittedLog, support: SupportDistance, trajectories: Dataset) -> None:
        count = max(int(_MOST_STEPS / trajectories.lengths.mean()) + 1, _FEWEST_ROLLOUTS)
        self.chosen = some_rows(len(trajectories), count, log.rng("extrapolation"))
        self._rows = np.isin(trajectories.episodes, self.chosen)
        some = trajectories[self.chosen]
        stride = max(round(some.n_steps / _MOST_STEPS * (8 if support.is_wide else 1)), 1)
        rows = np.flatnonzero((some.lengths[some.episodes] - 1 - some.steps) % stride == 0)
        distances, beyond = support(*take((some.observations, some.actions), rows))
        furthest = np.zeros((len(some), some.lengths.max()))
        furthest[some.episodes[rows], some.steps[rows]] = beyond
        self._furthest = np.maximum.accumulate(furthest, axis=1)
        self._cells, self._lengths = (some.episodes, some.steps), some.lengths
        self.distance = float(distances.mean() / max(support.typical, 1e-9))
        self._doubt = np.minimum(self._furthest, 1) ** 2
        # A rollout that leaves late counts for as much as discounting leaves to it.
        self.masses = np.diff(self._doubt, axis=1, prepend=0.0) @ log.discounts[: furthest.shape[1]]

    def bound(self, log: FittedLog, simulated_rewards: Array, error: float) -> Bound:
        """Doubt about a rollout grows with the square of the furthest that it has been.

        It first opens the rest of its return to about the logged ones, with one more reward of any
        declared size, and at twice the distance to all that is possible. As the model's held-out
        `error` vanishes, an episode may still end before its rollout, but no longer outlasts it.
        """
        rewards, lengths = np.zeros_like(self._furthest), self._lengths
        rewards[self._cells] = simulated_rewards[self._rows]
        discounts = log.discounts[: rewards.shape[1]]
        to_come = np.cumsum((discounts * rewards)[:, ::-1], axis=1)[:, ::-1]

        def at_stake(doubt: Array, bounds: ReturnRange, unseen: tuple[float, float]) -> Array:
            fresh = np.diff(doubt, axis=1, prepend=0.0)
            low = discounts * (bounds.low[: len(discounts)] - unseen[0])
            high = discounts * (bounds.high[: len(discounts)] + unseen[1])
            if (trust := 1 - error / NOTICEABLE_MASS) > 0 and np.isfinite(bounds.possible).all():
                left = trust * np.r_[log.discounts, 0][lengths, None]
                low = low - left * np.minimum(bounds.low[lengths, None], 0)
                high = high - left * np.maximum(bounds.high[lengths, None], 0)
            gaps = (np.maximum(gap, 0) for gap in (to_come - low, high - to_come))
            return np.array([(fresh * np.where(fresh > 0, x, 0)).sum(axis=1).mean() for x in gaps])

        near = at_stake(self._doubt, log.shared(_seen_returns), log.returns.unseen)
        far = at_stake(np.clip(self._furthest - 1, 0, 1), log.returns, (0, 0))
        below, above = np.maximum(near, far).tolist()
        return Bound(below, above, float(self.masses.mean()))


def _seen_returns(log: FittedLog) -> ReturnRange:
    """The range of the logged returns from each step or a later one, made twice as wide."""
    data, allowed = log.data, log.logged_returns
    if len(log.unfinished) and log.span is None:
        return allowed
    low, high = np.zeros((2, data.horizon + 1))
    np.minimum.at(low, data.steps, to_come := returns_to_go(data, log.gamma))
    np.maximum.at(high, data.steps, to_come)
    low, high = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high[::-1])[::-1]
    pad = (high - low) / 2
    return replace(
        allowed, low=np.maximum(low - pad, allowed.low), high=np.minimum(high + pad, allowed.high)
    )


def returns_to_go(episodes: Dataset, gamma: float) -> Array:
    from scipy.signal import lfilter

    onward = np.r_[lfilter([1.0], [1.0, -gamma], episodes.rewards[::-1])[::-1], 0.0]
    ends = episodes.offsets[1:][episodes.episodes]
    return np.asarray(onward[:-1] - gamma ** (ends - np.arange(len(ends))) * onward[ends])
