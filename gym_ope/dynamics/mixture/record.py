"""How well each expert's draws match stretches of episodes that it has not seen."""

from collections.abc import Sequence

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.dynamics import Dynamics, Outcome, Query
from gym_ope.dynamics.mixture.atlas import Atlas
from gym_ope.dynamics.replay import Windows
from gym_ope.inference.uncertainty import error_of_mean

_NEGLIGIBLE = 1e-4  # a share of the usual distance
_SIGNIFICANT = 3.0  # in standard errors


def best_record(atlas: Atlas, experts: Sequence[Dynamics]) -> int:
    """The expert with the least multi-step energy score, in the state times in the rewards.

    One that is listed later must be better by more than chance explains.
    """
    windows, rewards = Windows(atlas.transitions), atlas.transitions.log.data.rewards
    if len(windows.firsts) < 2:
        return 0
    floors = _NEGLIGIBLE * np.array([atlas.metric.spread, np.abs(rewards).mean() or 1.0])
    scores = np.array([_energy_scores(atlas, windows, expert) for expert in experts]) + floors
    means = scores.mean(axis=1, keepdims=True)
    # Each stretch's part in the logarithm of the product.
    parts, best = (np.log(means) + scores / means).sum(axis=2), 0
    for rival in range(1, len(experts)):
        gains = parts[best] - parts[rival]
        if gains.mean() > _SIGNIFICANT * error_of_mean(gains) + _NEGLIGIBLE:
            best = rival
    return best


def _energy_scores(atlas: Atlas, windows: Windows, expert: Dynamics) -> Array:
    """(stretches, 2). Replay the logged actions twice, feeding draws back in, summing rewards."""
    data, between = atlas.transitions.log.data, atlas.metric.between_outcomes
    rng, count = atlas.transitions.log.rng("records"), len(windows.firsts)
    start = Outcome(take(data.observations, windows.firsts), np.zeros(count), np.zeros(count, bool))
    first, second, real, totals = start, start, start, np.zeros((count, 2))

    def advanced(before: Outcome, rows: Array) -> Outcome:
        # Where a replay has ended and the episode has not, it goes on from the logged state.
        places = np.arange(len(rows)) + len(before.rewards) * before.terminated[: len(rows)]
        states, earned = take(concatenate([before[:2], real[:2]]), places)
        query = Query(states, data.actions[rows], data.steps[rows], windows.members[: len(rows)])
        after = expert.sample(query, rng)
        return after._replace(rewards=earned + after.rewards)

    for rows in windows.rows:
        first, second = advanced(first, rows), advanced(second, rows)
        earned = real.rewards[: len(rows)] + data.rewards[rows]
        real = Outcome(take(data.next_observations, rows), earned, data.terminated[rows])
        misses = between(first, real) + between(second, real)
        totals[: len(rows)] += np.maximum(misses - between(first, second), 0)
    return totals / (2 * len(windows.rows))
