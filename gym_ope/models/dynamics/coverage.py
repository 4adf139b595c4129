"""How far rollouts stray from the logged states and actions, and what that leaves unknown."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.data import Dataset
from gym_ope.inference.returns import ReturnRange, return_range
from gym_ope.models.dynamics.neighbours import TREE_DIMENSIONS, Neighbours
from gym_ope.models.dynamics.transitions import Inputs, Transitions
from gym_ope.models.features import some_rows
from gym_ope.models.log import Log

_PROBES = 2000
_MOST_STEPS = 40_000
_ALWAYS_AT_STAKE = 0.1  # of the range, even for a rollout at or beyond one of its ends
_FAR = 2.5  # standard deviations beyond the log's reach, at which a model knows nothing
_OUTSIDE = 0.3  # the share of that distance at which a rollout has left the data


class Coverage(NamedTuple):
    """`distance` is the rollouts' mean distance from the log, as a multiple of a held-out row's."""

    distance: float
    mass_outside: float
    ignorance: tuple[float, float]


class Surveyor:
    """Distances to the nearest logged row with the same action.

    A continuous action is measured against how much the log varies it in like states.
    """

    def __init__(self, log: Log) -> None:
        transitions = self._transitions = log.shared(Transitions, None)
        rows = transitions.rows
        examples = transitions.examples(rows, transitions.before(rows), rows)
        probes = examples.take(some_rows(len(rows), _PROBES, log.rng("probes")))
        metric = None
        if transitions.n_cells == 1:
            by_state = Neighbours(examples._replace(n_cells=2))
            alike = by_state(probes.inputs, probes.held_out_members)[1][:, 0]
            explored = np.abs(probes.inputs.actions - examples.inputs.actions[alike]).mean(axis=0)
            stretch = 1 / np.clip(2 * explored, 0.1, 1.0)
            metric = np.diag(np.r_[np.ones(transitions.coordinates.width), stretch])
        self._neighbours = Neighbours(examples, metric)
        usual = self._neighbours(probes.inputs, probes.held_out_members)[0]
        self.typical, self.reach = float(usual.mean()), float(np.quantile(usual, 0.99))

    def distances(self, trajectories: Dataset) -> Array:
        transitions, parts = self._transitions, []
        for rows in transitions.in_chunks(np.arange(trajectories.n_steps)):
            states = transitions.coordinates.encode(take(trajectories.observations, rows))
            inputs: Inputs = transitions.inputs(states, trajectories.actions[rows])
            parts.append(self._neighbours(inputs, np.zeros(len(rows), np.int64))[0][:, 0])
        return np.concatenate(parts)


def coverage(log: Log, trajectories: Dataset, *, trust_endings: bool = False) -> Coverage:
    """Doubt about a rollout grows with the furthest that it has been from the data.

    It first opens the rest of its return to what the logged rewards allow, and at twice the
    distance to all that is possible. With `trust_endings`, an episode may still end sooner than
    its rollout, or pay otherwise, but does not outlast it.
    """
    surveyor = log.shared(Surveyor)
    is_wide = log.shared(Transitions, None).coordinates.width > TREE_DIMENSIONS
    affordable = int(_MOST_STEPS / (4 if is_wide else 1) / trajectories.lengths.mean()) + 1
    some = trajectories[some_rows(len(trajectories), affordable, log.rng("coverage"))]
    distances = surveyor.distances(some)
    beyond = np.maximum(distances - surveyor.reach, 0) / max(_FAR, surveyor.typical)
    furthest, rewards = np.zeros((2, len(some), some.lengths.max()))
    furthest[some.episodes, some.steps] = beyond
    rewards[some.episodes, some.steps] = some.rewards
    furthest = np.maximum.accumulate(furthest, axis=1)
    discounts = log.discounts[: furthest.shape[1]]
    to_come = np.cumsum((discounts * rewards)[:, ::-1], axis=1)[:, ::-1]

    def at_stake(doubt: Array, bounds: ReturnRange) -> Array:
        fresh = np.diff(doubt, axis=1, prepend=0.0)
        low, high = (discounts * end[: len(discounts)] for end in (bounds.low, bounds.high))
        if trust_endings:
            left = np.r_[log.discounts, 0][some.lengths]
            low = np.minimum(
                low - (left * np.minimum(bounds.low[some.lengths], 0))[:, None], to_come
            )
            high = np.maximum(
                high - (left * np.maximum(bounds.high[some.lengths], 0))[:, None], to_come
            )
        least = _ALWAYS_AT_STAKE * (high - low)
        losses = (fresh * np.maximum(gap, least) for gap in (to_come - low, high - to_come))
        return np.array([loss.sum(axis=1).mean() for loss in losses])

    near = at_stake(np.minimum(furthest, 1) ** 2, log.shared(_logged_range))
    below, above = np.maximum(near, at_stake(np.clip(furthest - 1, 0, 1), log.returns))
    # A rollout that leaves late counts for as much as discounting leaves to it.
    leaves = np.diff(1.0 * (furthest > _OUTSIDE), axis=1, prepend=0.0)
    mass = float((leaves @ discounts).mean())
    distance = float(distances.mean() / max(surveyor.typical, 1e-9))
    return Coverage(distance, mass, (float(below), float(above)))


def _logged_range(log: Log) -> ReturnRange:
    """The returns that the logged rewards allow, whatever range was declared."""
    last_rows = log.last_rows[log.data.finished]
    always_ends = len(log.open_ends) == 0
    rewards, returns = log.data.rewards, log.episode_returns
    return return_range(rewards, last_rows, returns, log.discounts, None, always_ends)
