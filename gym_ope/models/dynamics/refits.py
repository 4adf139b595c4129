"""How far the value moves when the model is fitted on other episodes, or from another family."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, concatenate
from gym_ope.models.dynamics.base import Outcome
from gym_ope.models.dynamics.neighbours import by_value
from gym_ope.models.dynamics.selection import Ranked
from gym_ope.models.dynamics.simulation import Move, Rollouts, simulated_returns, step_budget
from gym_ope.models.dynamics.transitions import HALVES
from gym_ope.models.problem import Problem

_FEWEST_ROLLOUTS, _MOST_ROLLOUTS = 24, 2000
_RIVALS = 2
_HOPELESS = 8.0  # a family with this many times the best one's error is no rival


class Refits(NamedTuple):
    """Standard errors from refitting and from the choice of family, and episodes' part in both.

    `extremes` is the range of the returns that the refits gave.
    """

    fitting: float
    family: float
    influence: Array
    extremes: tuple[float, float]


def refit_errors(problem: Problem, ranked: Sequence[Ranked], rollouts: Rollouts) -> Refits:
    """A fit on half of the episodes differs from the full one by about the full one's own error.

    A rival's gap counts in proportion to how nearly as well it replays the log.
    """
    best = ranked[0]
    rivals = [r for r in ranked[1 : 1 + _RIVALS] if r.score < _HOPELESS * best.score]
    returns, baseline = _returns(problem, [best, *rivals], rollouts)
    gaps = returns - baseline
    means, noise = gaps.mean(axis=1), gaps.var(axis=1, ddof=1) / gaps.shape[1]
    # Rollout noise is taken out only in part, since what is left is itself uncertain.
    halves = slice(len(HALVES))
    squares = float(np.mean(means[halves] ** 2))
    fitting = np.sqrt(max(squares - _is_random(rollouts) * noise[halves].mean(), 0.5 * squares))
    trust = [min(best.score / max(rival.score, 1e-12), 1.0) ** 2 for rival in rivals]
    spread = np.sqrt(np.maximum(means**2 - noise, 0))[halves.stop :] * trust
    family = 0.7 * spread.max(initial=0.0)
    transitions = best.model.transitions
    signs = 2.0 * transitions.training[HALVES][:, transitions.groups[problem.data.offsets[:-1]]] - 1
    influence = means[halves] @ signs
    size = np.hypot(fitting, family) * np.sqrt(len(influence)) / (influence.std() or np.inf)
    extremes = float(returns[halves].min()), float(returns[halves].max())
    return Refits(float(fitting), float(family), size * (influence - influence.mean()), extremes)


def _is_random(rollouts: Rollouts) -> bool:
    starts, means = rollouts.by_start()
    return (
        len(rollouts.starts) > len(starts)
        and rollouts.noise() > 1e-3 * means.var() + 1e-18 * means[0] ** 2
    )


def _returns(problem: Problem, ranked: Sequence[Ranked], rollouts: Rollouts) -> tuple[Array, Array]:
    """(halves and rivals, rollouts) returns, and the best model's mean from the same starts."""
    models, rng = [entry.model for entry in ranked], problem.log.rng("refits")
    owners = np.r_[np.zeros(len(HALVES), np.int64), 1 : len(models)]
    members = np.r_[HALVES, np.zeros(len(models) - 1, np.int64)]
    starts, means = rollouts.by_start()
    is_random = _is_random(rollouts)
    budget = step_budget(models[0]) * (2 if is_random else 0.5)
    count = int(budget / rollouts.trajectories.lengths.mean() / len(owners))
    most = min(len(rollouts.starts) if is_random else len(starts), _MOST_ROLLOUTS)
    count = max(min(max(count, _FEWEST_ROLLOUTS), most), 2)
    picked = np.resize(rng.permutation(len(starts)), count)

    def step(move: Move) -> Outcome:
        variants = move.rollouts // count
        query = move.query._replace(members=members[variants])
        parts = [
            tuple(models[owner].sample(query.take(rows), rng))
            for owner, rows in by_value(owners[variants])
        ]
        return Outcome(*concatenate(parts))  # rollouts are in the order of their owners

    returns = simulated_returns(problem, step, np.tile(starts[picked], len(owners)), rng)
    return returns.reshape(len(owners), count), means[picked]
