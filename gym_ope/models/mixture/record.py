"""How well each expert replays stretches of episodes that it has not seen."""

from collections.abc import Sequence

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.models.dynamics import Dynamics, Query
from gym_ope.models.dynamics.selection import Windows
from gym_ope.models.mixture.atlas import Atlas

_NEGLIGIBLE = 1e-8  # a share of the usual squared distance


def relative_records(atlas: Atlas, experts: Sequence[Dynamics]) -> Array:
    """Each expert's squared multi-step error, as a multiple of the best one's.

    It is the geometric mean of the errors in the state and in the sum of rewards.
    """
    windows, rewards = Windows(atlas.transitions), atlas.transitions.log.data.rewards
    floors = _NEGLIGIBLE * np.array([atlas.metric.spread**2, np.mean(rewards**2) or 1.0])
    errors = np.array([_replay(atlas, windows, expert) for expert in experts]) + floors
    records = np.sqrt(errors).prod(axis=1)
    return np.asarray(records / records.min())


def _replay(atlas: Atlas, windows: Windows, expert: Dynamics) -> Array:
    data, squares = atlas.transitions.log.data, np.zeros(2)
    states, surplus = take(data.observations, windows.firsts), np.zeros(len(windows.firsts))
    for rows in windows.rows:
        running = slice(len(rows))
        logged = data.actions[rows], data.steps[rows], windows.members[running]
        states, rewards, _ = expert.predict(Query(take(states, running), *logged))
        surplus = surplus[running] + rewards - data.rewards[rows]
        distances = atlas.metric.between(states, take(data.next_observations, rows))
        squares += distances @ distances, surplus @ surplus
    return squares / max(sum(map(len, windows.rows)), 1)
