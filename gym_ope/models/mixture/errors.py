"""Each expert's one-step errors at a state and action: estimated from the log, or true.

An error is half the energy distance between the expert's draws X and the real outcomes Y,

    E|X - Y| - E|X - X'| / 2 - E|Y - Y'| / 2,

which is 0 only for equal distributions, and is the plain distance where neither is random.
"""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.models.dynamics import Dynamics, Outcome, Query
from gym_ope.models.dynamics.stitching import Stitching
from gym_ope.models.mixture.atlas import Atlas, Snapped
from gym_ope.models.mixture.bound import Lipschitz
from gym_ope.models.mixture.metric import Metric

_SITES = 9  # a site and its neighbours
_ENOUGH_ROWS = 16
_TRUE_DRAWS = 6


class Neighbourhoods:
    """The sites around each site, and how fast outcomes change between them."""

    def __init__(self, atlas: Atlas) -> None:
        data, self._atlas = atlas.transitions.log.data, atlas
        self.outcomes = Outcome(
            *take((data.next_observations, data.rewards, data.terminated), atlas.rows)
        )
        centres = atlas.logged.take(atlas.firsts)._replace(members=None)
        self._gaps, self._places = atlas.around(centres, _SITES)
        self._counts = np.bincount(atlas.sites)
        counts = self._counts[atlas.sites[self._places]]
        counts[:, 1:] *= np.diff(self._places, axis=1) != 0
        counts *= np.cumsum(counts, axis=1) - counts < _ENOUGH_ROWS
        self.sizes = counts.sum(axis=1)
        self._shares = counts / self.sizes[:, None]

    def mean(self, values: Array) -> Array:
        """For each site, the mean of the values of the rows there and nearby."""
        sums = np.zeros((len(self._counts), *values.shape[1:]))
        np.add.at(sums, self._atlas.sites, values)
        means = (sums.T / self._counts).T[self._atlas.sites[self._places]]
        return np.asarray(np.einsum("ij,ij...->i...", self._shares, means))

    def outcome_changes(self) -> Array:
        """(sites, neighbours, 2) distances between a site's outcome and its neighbours'."""
        own, between = self._pick(self._atlas.firsts), self._atlas.metric.between_outcomes
        return np.stack([between(own, self._pick(other)) for other in self._places.T], axis=1)

    def changes(self, vectors: Array) -> Array:
        """The same, for the lengths of the differences of any (rows, width) vectors."""
        own = vectors[self._atlas.firsts]
        return np.stack([np.linalg.norm(own - vectors[o], axis=1) for o in self._places.T], axis=1)

    def slopes(self, changes: Array, noise: Array) -> Array:
        """(sites, 2) local Lipschitz constants, net of what `noise` alone would change."""
        apart = self._gaps > 0
        count = np.maximum(apart.sum(axis=1, keepdims=True), 1)
        rise = (changes * apart[:, :, None]).sum(axis=1) / count
        run = np.maximum(self._gaps.sum(axis=1, keepdims=True) / count, 1e-9 * self._spread)
        return np.asarray(np.sqrt(np.maximum(rise**2 - noise**2, 0)) / run)

    def constants(self, changes: Array, noise: Array) -> Lipschitz:
        """Of each site's steepest change: the median for states, and the 90% point for rewards."""
        rises = np.sqrt(np.maximum(changes**2 - (2 * noise[:, None]) ** 2, 0))
        runs = np.where(self._gaps > 1e-9 * self._spread, self._gaps, np.inf)
        steepest = (rises / runs[:, :, None]).max(axis=1)
        overall = float(np.std(self.outcomes.rewards) or np.abs(self.outcomes.rewards[0]) or 1.0)
        return Lipschitz(
            float(np.median(steepest[:, 0])) or 1.0,
            max(float(np.quantile(steepest[:, 1], 0.9)), overall / self._spread),
        )

    @property
    def _spread(self) -> float:
        return self._atlas.metric.spread

    def _pick(self, places: Array) -> Outcome:
        return Outcome(*take(tuple(self.outcomes), places))


class EstimatedErrors:
    """`base + slope * max(distance - reach, 0)`, with the numbers of the nearest logged site.

    For a model, `base` is its held-out error there, `reach` how far the held-out rows were from
    the rest, and `slope` the local Lipschitz constant of its residuals. An expert that answers
    with a logged transition has no `reach`, and the `slope` of the process itself.
    """

    def __init__(self, atlas: Atlas, experts: Sequence[Dynamics]) -> None:
        self._atlas, near = atlas, Neighbourhoods(atlas)
        trials = [_held_out(atlas, near, expert) for expert in experts]
        scores, spreads, changes = (np.stack(part, axis=1) for part in zip(*trials, strict=True))
        # The best expert's own spread stands for that of the process.
        best = scores.mean(axis=0).argmin(axis=0)
        noise = np.minimum(spreads[:, best, [0, 1]], 2 * scores.min(axis=1))
        # What is left of the noise after this is the scores' own sampling error.
        excess = scores - (noise / 2 * (1 - near.sizes[:, None] ** -0.5))[:, None]
        outcome_changes = near.outcome_changes()
        self.constants = near.constants(outcome_changes, noise)
        own_slopes = near.slopes(outcome_changes, noise)[:, None]
        slopes = np.stack([near.slopes(part, noise) for part in changes.swapaxes(0, 1)], axis=1)
        reach = near.mean(atlas.nearest(atlas.logged)[0])[:, None, None]
        copies = np.array([[isinstance(expert, Stitching | Snapped)] for expert in experts])
        explained = np.minimum(own_slopes * reach, excess - noise[:, None] / 2).clip(min=0)
        self._base = excess - copies * np.where(noise[:, None] > 0, explained, excess)
        self._slopes, self._reach = np.where(copies, own_slopes, slopes), reach * ~copies

    def __call__(self, query: Query) -> Array:
        """(N, experts, 2) errors of the transition and of the reward."""
        distances, places = self._atlas.nearest(query)
        sites = self._atlas.sites[places]
        beyond = np.maximum(distances[:, None, None] - self._reach[sites], 0)
        return np.asarray(self._base[sites] + self._slopes[sites] * beyond)


def _held_out(atlas: Atlas, near: Neighbourhoods, expert: Dynamics) -> tuple[Array, Array, Array]:
    """Around each site: the energy score, the spread of draws, and the changes in residuals."""
    rng, metric, real = atlas.transitions.log.rng("expert errors"), atlas.metric, near.outcomes
    parts = list(atlas.transitions.in_chunks(np.arange(len(atlas.rows))))
    first, second = (
        Outcome(*concatenate([tuple(expert.sample(atlas.logged.take(p), rng)) for p in parts]))
        for _ in range(2)
    )
    spread = metric.between_outcomes(first, second)
    misses = metric.between_outcomes(first, real) + metric.between_outcomes(second, real)
    going_on = ~(real.terminated | first.terminated)[:, None]
    states = going_on * (metric.embed(real.observations) - metric.embed(first.observations))
    changes = near.changes(states), near.changes((real.rewards - first.rewards)[:, None])
    scores = np.maximum(misses - spread, 0) / 2
    return near.mean(scores), near.mean(spread), np.stack(changes, axis=2)


class TrueErrors:
    """Distances to a true model: between predictions, or between draws if it is random."""

    def __init__(self, atlas: Atlas, experts: Sequence[Dynamics], truth: Dynamics) -> None:
        self._metric, self._experts, self._truth = atlas.metric, experts, truth
        self._rng = atlas.transitions.log.rng("true errors")
        probe = atlas.logged.take(slice(None, None, len(atlas.rows) // 200 + 1))
        draws = [truth.sample(probe._replace(members=None), self._rng) for _ in range(2)]
        self._is_random = bool(self._metric.between_outcomes(*draws).any())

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
