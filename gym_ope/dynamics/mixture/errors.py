"""Each expert's one-step errors at a state and action: estimated from the log, or true.

An error is half the energy distance between the expert's draws X and the real outcomes Y,

    E|X - Y| - E|X - X'| / 2 - E|Y - Y'| / 2,

which is 0 only for equal distributions, and is the plain distance where neither is random.
"""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.dynamics import Dynamics, Outcome, Query
from gym_ope.dynamics.mixture.atlas import Atlas, Snapped
from gym_ope.dynamics.mixture.metric import Metric
from gym_ope.dynamics.mixture.neighbourhoods import Neighbourhoods
from gym_ope.dynamics.stitching import Stitching
from gym_ope.learners.cross_fitting import FOLDS

_PROBES = 500
_TRUE_DRAWS = 6
_FAR_REACHES, _UNLEARNED = 3, 0.1  # and the share of the process's slope that is error beyond those


def is_random(atlas: Atlas, model: Dynamics) -> bool:
    """Whether two draws differ, at any of a sample of logged rows."""
    rng, stride = atlas.transitions.log.rng("two draws"), len(atlas.rows) // _PROBES + 1
    probe = atlas.logged.take(slice(None, None, stride))._replace(members=None)
    gaps = atlas.metric.between_outcomes(model.sample(probe, rng), model.sample(probe, rng))
    return bool((gaps > 1e-9 * np.array([atlas.metric.spread, 1.0])).any())


class EstimatedErrors:
    """`base + slope * max(distance - reach, 0)`, with the numbers of the nearest logged site.

    For a model, `base` is its held-out error there, `reach` how far the held-out rows were from
    the rest, and `slope` the local Lipschitz constant of its residuals. An expert that answers
    with a logged transition has no `reach`, and the `slope` of the process itself. An ensemble's
    error follows the spread of its members instead.
    """

    def __init__(self, atlas: Atlas, experts: Sequence[Dynamics]) -> None:
        self._atlas, near = atlas, Neighbourhoods(atlas)
        trials = [_held_out(atlas, near, expert) for expert in experts]
        scores, spreads, slopes = (np.stack(part, axis=1) for part in zip(*trials, strict=True))
        # The best expert's own spread stands for that of the process.
        best = scores.mean(axis=0).argmin(axis=0)
        noise = np.minimum(spreads[:, best, [0, 1]], 2 * scores.min(axis=1))
        # What is left of the noise after this is the scores' own sampling error.
        excess = scores - (noise / 2 * (1 - near.sizes[:, None] ** -0.5))[:, None]
        changes = near.outcome_changes()
        self.constants, own_slopes = near.constants(changes), near.slopes(changes)[:, None]
        reach = near.mean(atlas.nearest(atlas.logged)[0])[:, None, None]
        copies = np.array([[isinstance(expert, Stitching | Snapped)] for expert in experts])
        explained = np.minimum(own_slopes * reach, excess - noise[:, None] / 2).clip(min=0)
        self._base = excess - copies * np.where(noise[:, None] > 0, explained, excess)
        self._slopes, self._reach = np.where(copies, own_slopes, slopes), reach * ~copies
        # An ensemble's errors are as many times its members' spread as they were on held-out rows.
        self._ensembles, self._own_slopes = {}, own_slopes[:, 0]
        probes = atlas.logged.take(slice(None, None, len(atlas.rows) // (4 * _PROBES) + 1))
        for place, expert in enumerate(experts):
            if expert.is_ensemble:
                usual = _disagreement(atlas.metric, expert, probes).mean(axis=0)
                errors = self._base[atlas.sites, place].mean(axis=0)
                self._ensembles[place] = expert, errors / np.where(usual > 0, usual, np.inf)

    def __call__(self, query: Query) -> Array:
        """(N, experts, 2) errors of the transition and of the reward."""
        distances, places = self._atlas.nearest(query)
        sites = self._atlas.sites[places]
        beyond = np.maximum(distances[:, None, None] - self._reach[sites], 0)
        errors: Array = self._base[sites] + self._slopes[sites] * beyond
        for place, (expert, factors) in self._ensembles.items():
            found = factors * _disagreement(self._atlas.metric, expert, query)
            # Far from the log the members may agree, and all be wrong.
            far = np.maximum(distances[:, None] - _FAR_REACHES * self._reach[sites, place], 0)
            found += _UNLEARNED * self._own_slopes[sites] * far
            errors[:, place] = np.where(factors > 0, found, errors[:, place])
        return errors


def _disagreement(metric: Metric, ensemble: Dynamics, query: Query) -> Array:
    """(N, 2) mean distances between the predictions of one member and the next."""
    rows = np.tile(np.arange(len(query.steps)), FOLDS)
    members = np.arange(1, FOLDS + 1).repeat(len(query.steps))
    guesses = ensemble.predict(query.take(rows)._replace(members=members))
    others = Outcome(*take(tuple(guesses), np.roll(np.arange(len(rows)), len(query.steps))))
    return np.asarray(metric.between_outcomes(guesses, others).reshape(FOLDS, -1, 2).mean(axis=0))


def _held_out(atlas: Atlas, near: Neighbourhoods, expert: Dynamics) -> tuple[Array, Array, Array]:
    """Around each site: the energy score, the spread of draws, and the slope of residuals."""
    rng, metric, real = atlas.transitions.log.rng("expert errors"), atlas.metric, near.outcomes
    parts = list(atlas.transitions.in_chunks(np.arange(len(atlas.rows))))
    draws = [
        Outcome(*concatenate([tuple(expert.sample(atlas.logged.take(p), rng)) for p in parts]))
        for _ in range(1 + is_random(atlas, expert))
    ]
    first, second = draws[0], draws[-1]
    spread = metric.between_outcomes(first, second)
    misses = metric.between_outcomes(first, real) + metric.between_outcomes(second, real)
    going_on = ~(real.terminated | first.terminated)[:, None]
    states = going_on * metric.differences(real.observations, first.observations)
    changes = near.changes(states), near.changes((real.rewards - first.rewards)[:, None])
    scores = np.maximum(misses - spread, 0) / 2
    return near.mean(scores), near.mean(spread), near.slopes(np.stack(changes, axis=2))


class TrueErrors:
    """Distances to a true model: between predictions, or between draws if it is random."""

    def __init__(self, atlas: Atlas, experts: Sequence[Dynamics], truth: Dynamics) -> None:
        self._metric, self._experts, self._truth = atlas.metric, experts, truth
        self._rng = atlas.transitions.log.rng("true errors")
        self._is_random = is_random(atlas, truth)

    def __call__(self, query: Query) -> Array:
        real, errors = self._draws(self._truth, query), []
        for expert in self._experts:
            own = self._draws(expert, query)
            across = np.mean([self._metric.between_outcomes(*p) for p in product(own, real)], 0)
            errors.append(across - (_spread(self._metric, own) + _spread(self._metric, real)) / 2)
        return np.stack(errors, axis=1).clip(min=0)

    def _draws(self, model: Dynamics, query: Query) -> list[Outcome]:
        if not self._is_random:
            return [model.predict(query)]
        return [model.sample(query, self._rng) for _ in range(_TRUE_DRAWS)]


def _spread(metric: Metric, draws: list[Outcome]) -> Array | float:
    distances = [metric.between_outcomes(*pair) for pair in combinations(draws, 2)]
    return np.mean(distances, axis=0) if distances else 0.0
