"""How far rollouts stray from the logged states and actions, and what that leaves unknown."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, take
from gym_ope.data import Dataset
from gym_ope.dynamics.neighbours import TREE_DIMENSIONS, Neighbours
from gym_ope.dynamics.transitions import Transitions
from gym_ope.inference import Bound
from gym_ope.inference.constants import FAR, NOTICEABLE_MASS
from gym_ope.inference.returns import ReturnRange
from gym_ope.nuisance.features import some_rows
from gym_ope.nuisance.log import Log

_PROBES = 2000
_MOST_ROWS = 200_000
_MOST_STEPS = 40_000


class Extrapolation(NamedTuple):
    """`distance` is the rollouts' mean distance from the log, as a multiple of a held-out row's."""

    distance: float
    bound: Bound


class SupportDistance:
    """Distances to the nearest logged row with the same action, in standard deviations."""

    def __init__(self, transitions: Transitions) -> None:
        self.transitions, rows = transitions, transitions.rows
        if transitions.coordinates.width <= TREE_DIMENSIONS:
            rows = transitions.some(np.ones(transitions.log.data.n_steps, bool), _MOST_ROWS)
        examples = transitions.examples(rows, transitions.before(rows), rows)
        probes = examples.take(some_rows(len(rows), _PROBES, transitions.log.rng("probes")))
        self._neighbours = Neighbours(examples)
        usual = self._neighbours(probes.inputs, probes.held_out_members)[0]
        self.typical, self._reach = float(usual.mean()), float(np.quantile(usual, 0.99))
        states = examples.inputs.states
        self._range = states.min(axis=0), states.max(axis=0)

    def overshoots(self, observations: Batch) -> Array:
        """How far the furthest coordinate of each is past its logged range."""
        states = self.transitions.coordinates.encode(observations)
        return np.asarray(np.abs(states - states.clip(*self._range)).max(axis=1))

    def __call__(self, trajectories: Dataset) -> tuple[Array, Array]:
        """Each row's distance, and how far it is beyond the log, where 1 is `FAR`.

        Among many coordinates a distance hides the one that has run past its logged range.
        """
        transitions, distances = self.transitions, []
        for rows in transitions.in_chunks(np.arange(trajectories.n_steps)):
            states = transitions.coordinates.encode(take(trajectories.observations, rows))
            inputs = transitions.inputs(states, trajectories.actions[rows])
            distances.append(self._neighbours(inputs, np.zeros(len(rows), np.int64))[0][:, 0])
        distance = np.concatenate(distances)
        beyond = (distance - self._reach) / max(FAR, self.typical)
        return distance, np.maximum(beyond, self.overshoots(trajectories.observations) / FAR)


def extrapolation(
    log: Log, support: SupportDistance, trajectories: Dataset, error: float
) -> Extrapolation:
    """Doubt about a rollout grows with the square of the furthest that it has been from the data.

    It first opens the rest of its return to what the logged rewards allow, with one more of any
    declared size, and at twice the distance to all that is possible. As the model's held-out
    `error` vanishes, an episode may still end before its rollout, but no longer outlasts it.
    """
    is_wide = support.transitions.coordinates.width > TREE_DIMENSIONS
    affordable = int(_MOST_STEPS / (4 if is_wide else 1) / trajectories.lengths.mean()) + 1
    some = trajectories[some_rows(len(trajectories), affordable, log.rng("extrapolation"))]
    distances, beyond = support(some)
    furthest, rewards = np.zeros((2, len(some), some.lengths.max()))
    furthest[some.episodes, some.steps] = beyond
    rewards[some.episodes, some.steps] = some.rewards
    furthest = np.maximum.accumulate(furthest, axis=1)
    discounts = log.discounts[: furthest.shape[1]]
    to_come = np.cumsum((discounts * rewards)[:, ::-1], axis=1)[:, ::-1]

    def at_stake(doubt: Array, bounds: ReturnRange, unseen: tuple[float, float]) -> Array:
        fresh = np.diff(doubt, axis=1, prepend=0.0)
        low = discounts * (bounds.low[: len(discounts)] - unseen[0])
        high = discounts * (bounds.high[: len(discounts)] + unseen[1])
        if (trust := 1 - error / NOTICEABLE_MASS) > 0 and np.isfinite(bounds.possible).all():
            left = trust * np.r_[log.discounts, 0][some.lengths, None]
            low = low - left * np.minimum(bounds.low[some.lengths, None], 0)
            high = high - left * np.maximum(bounds.high[some.lengths, None], 0)
        gaps = (np.maximum(gap, 0) for gap in (to_come - low, high - to_come))
        return np.array([(fresh * np.where(fresh > 0, gap, 0)).sum(axis=1).mean() for gap in gaps])

    doubt = np.minimum(furthest, 1) ** 2
    near = at_stake(doubt, log.logged_returns, log.returns.unseen)
    below, above = np.maximum(near, at_stake(np.clip(furthest - 1, 0, 1), log.returns, (0, 0)))
    # A rollout that leaves late counts for as much as discounting leaves to it.
    mass = float((np.diff(doubt, axis=1, prepend=0.0) @ discounts).mean())
    distance = float(distances.mean() / max(support.typical, 1e-9))
    return Extrapolation(distance, Bound(float(below), float(above), mass))
