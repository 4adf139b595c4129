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
from gym_ope.dynamics.mixture.bound import Lipschitz
from gym_ope.dynamics.mixture.index import NearestTransition, NeighbourIndex
from gym_ope.dynamics.mixture.metric import Distance
from gym_ope.dynamics.residuals import is_random
from gym_ope.dynamics.stitching import Stitching
from gym_ope.learners.cross_fitting import FOLDS

_PROBES = 500
_TRUE_DRAWS = 6
_FAR_REACHES, _UNLEARNED = 3, 0.1  # and the share of the process's slope that is error beyond those
_RING = 8
_THINNINGS = 1, 12, 10**9  # each ring is drawn from one site in so many
_ENOUGH_ROWS = 16
_NOISY = 0.25
_INNER, _MIDDLE, _OUTER = (slice(ring * _RING, (ring + 1) * _RING) for ring in range(3))


class Neighbourhoods:
    """Three rings of sites around each site: the nearest, some further out, and far ones.

    Noise changes an outcome as much over a short distance as over a long one. So a slope is
    measured from the inner ring to the middle one, and to the outer as far as noise hides that.
    """

    def __init__(self, index: NeighbourIndex) -> None:
        data, self._index = index.transitions.log.data, index
        self.outcomes = Outcome(
            *take((data.next_observations, data.rewards, data.terminated), index.rows)
        )
        centres = index.logged.take(index.firsts)._replace(members=None)
        rings = [index.around(centres, _RING, thinning) for thinning in _THINNINGS]
        self._gaps, self._places = map(np.hstack, zip(*rings, strict=True))
        self._apart = self._gaps > 1e-9 * index.metric.spread
        self._counts, self._near = np.bincount(index.sites), index.sites[self._places[:, _INNER]]
        counts = self._counts[self._near]
        counts[:, 1:] *= np.diff(self._near, axis=1) != 0
        counts *= np.cumsum(counts, axis=1) - counts < _ENOUGH_ROWS
        self.sizes = counts.sum(axis=1)
        self._shares = counts / self.sizes[:, None]

    def mean(self, values: Array) -> Array:
        """For each site, the mean value of the `sizes` rows that lie there and nearby."""
        sums = np.zeros((len(self._counts), *values.shape[1:]))
        np.add.at(sums, self._index.sites, values)
        means = (sums.T / self._counts).T[self._near]
        return np.asarray(np.einsum("ij,ij...->i...", self._shares, means))

    def outcome_changes(self) -> Array:
        """(sites, neighbours, 2) distances between a site's outcome and its neighbours'."""
        own, between = self._pick(self._index.firsts), self._index.metric.between_outcomes
        return np.stack([between(own, self._pick(other)) for other in self._places.T], axis=1)

    def changes(self, vectors: Array) -> Array:
        """(sites, neighbours) distances of the same kind, between any (rows, width) vectors."""
        own = vectors[self._index.firsts]
        return np.stack([np.linalg.norm(own - vectors[o], axis=1) for o in self._places.T], axis=1)

    def slopes(self, changes: Array) -> Array:
        """(sites, 2) local Lipschitz constants: the root mean square change for each unit moved."""
        rises, runs = self._beyond_inner(changes), self._beyond_inner(self._gaps[:, :, None])
        outer = self._noise_share(changes) ** 2
        rise, run = (
            self._ring_mean(part, _MIDDLE) + outer * self._ring_mean(part, _OUTER)
            for part in (rises, runs)
        )
        return np.asarray(np.sqrt(np.maximum(rise, 0) / np.where(run > 0, run, np.inf)))

    def constants(self, changes: Array) -> Lipschitz:
        """Of each site's steepest change: the median for states, and the 90% point for rewards."""
        rises, runs = self._beyond_inner(changes), self._beyond_inner(self._gaps[:, :, None])
        clear = (runs > self._gaps[:, :, None] ** 2 / 2) & self._apart[:, :, None]
        steepest = np.sqrt((rises / np.where(clear, runs, np.inf)).max(axis=1).clip(min=0))
        # Under noise the steepest pair is merely the unluckiest.
        steepest = np.where(self._noise_share(changes) > _NOISY, self.slopes(changes), steepest)
        rewards = self.outcomes.rewards  # Where they are flat, a wrong state still mistimes an end.
        least = float(rewards.std() or abs(rewards[0]) or 1.0) / self._index.metric.spread
        return Lipschitz(
            float(np.median(steepest[:, 0])) or 1.0,
            max(float(np.quantile(steepest[:, 1], 0.9)), least),
        )

    def _noise_share(self, changes: Array) -> Array:
        """How much of the middle ring's usual change is there at no distance: 0 to 1."""

        def inner_over_middle(lengths: Array) -> Array:
            inner, middle = (self._ring_mean(lengths, ring).sum(0) for ring in (_INNER, _MIDDLE))
            return np.asarray((inner / np.where(middle > 0, middle, np.inf)) ** 2)

        expected = np.minimum(inner_over_middle(self._gaps[:, :, None]), 0.9)
        return np.asarray(np.clip((inner_over_middle(changes) - expected) / (1 - expected), 0, 1))

    def _beyond_inner(self, lengths: Array) -> Array:
        """Squares, less the inner ring's mean square where the middle ring is well outside it."""
        gaps = self._gaps[:, :, None] ** 2
        separate = self._ring_mean(gaps, _MIDDLE) > 2 * self._ring_mean(gaps, _INNER)
        return np.asarray(lengths**2 - (separate * self._ring_mean(lengths**2, _INNER))[:, None])

    def _ring_mean(self, values: Array, ring: slice) -> Array:
        apart = self._apart[:, ring, None]
        return np.asarray((values[:, ring] * apart).sum(axis=1) / apart.sum(axis=1).clip(min=1))

    def _pick(self, places: Array) -> Outcome:
        return Outcome(*take(self.outcomes, places))


class EstimatedErrors:
    """`base + slope * max(distance - reach, 0)`, with the numbers of the nearest logged site.

    For a model, `base` is its held-out error there, `reach` how far the held-out rows were from
    the rest, and `slope` the local Lipschitz constant of its residuals. An expert that answers
    with a logged transition has no `reach`, and the `slope` of the process itself. An ensemble's
    error follows the spread of its members instead.
    """

    def __init__(self, index: NeighbourIndex, experts: Sequence[Dynamics]) -> None:
        self._index, near = index, Neighbourhoods(index)
        trials = [_held_out(index, near, expert) for expert in experts]
        scores, spreads, slopes = (np.stack(part, axis=1) for part in zip(*trials, strict=True))
        # The best expert's own spread stands for that of the process.
        best = scores.mean(axis=0).argmin(axis=0)
        noise = np.minimum(spreads[:, best, [0, 1]], 2 * scores.min(axis=1))
        # What is left of the noise after this is the scores' own sampling error.
        excess = scores - (noise / 2 * (1 - near.sizes[:, None] ** -0.5))[:, None]
        changes = near.outcome_changes()
        self.constants, own_slopes = near.constants(changes), near.slopes(changes)[:, None]
        reach = near.mean(index.nearest(index.logged)[0])[:, None, None]
        copies = np.array(
            [[isinstance(expert, Stitching | NearestTransition)] for expert in experts]
        )
        explained = np.minimum(own_slopes * reach, excess - noise[:, None] / 2).clip(min=0)
        self._base = excess - copies * np.where(noise[:, None] > 0, explained, excess)
        self._slopes, self._reach = np.where(copies, own_slopes, slopes), reach * ~copies
        # An ensemble's errors are as many times its members' spread as they were on held-out rows.
        self._ensembles, self._own_slopes = {}, own_slopes[:, 0]
        probes = index.logged.take(slice(None, None, len(index.rows) // (4 * _PROBES) + 1))
        for place, expert in enumerate(experts):
            if expert.is_ensemble:
                usual = _disagreement(index.metric, expert, probes).mean(axis=0)
                errors = self._base[index.sites, place].mean(axis=0)
                self._ensembles[place] = expert, errors / np.where(usual > 0, usual, np.inf)

    def __call__(self, query: Query) -> Array:
        """(N, experts, 2) errors of the transition and of the reward."""
        distances, places = self._index.nearest(query)
        sites = self._index.sites[places]
        beyond = np.maximum(distances[:, None, None] - self._reach[sites], 0)
        errors: Array = self._base[sites] + self._slopes[sites] * beyond
        for place, (expert, factors) in self._ensembles.items():
            found = factors * _disagreement(self._index.metric, expert, query)
            # Far from the log the members may agree, and all be wrong.
            far = np.maximum(distances[:, None] - _FAR_REACHES * self._reach[sites, place], 0)
            found += _UNLEARNED * self._own_slopes[sites] * far
            errors[:, place] = np.where(factors > 0, found, errors[:, place])
        return errors


def _disagreement(metric: Distance, ensemble: Dynamics, query: Query) -> Array:
    """(N, 2) mean distances between the predictions of one member and the next."""
    rows = np.tile(np.arange(len(query.steps)), FOLDS)
    members = np.arange(1, FOLDS + 1).repeat(len(query.steps))
    guesses = ensemble.predict(query.take(rows)._replace(members=members))
    others = Outcome(*take(guesses, np.roll(np.arange(len(rows)), len(query.steps))))
    return np.asarray(metric.between_outcomes(guesses, others).reshape(FOLDS, -1, 2).mean(axis=0))


def _held_out(
    index: NeighbourIndex, near: Neighbourhoods, expert: Dynamics
) -> tuple[Array, Array, Array]:
    """Around each site: the energy score, the spread of draws, and the slope of residuals."""
    rng, metric, real = index.transitions.log.rng("expert errors"), index.metric, near.outcomes
    parts = list(index.transitions.in_chunks(np.arange(len(index.rows))))
    draws = [
        Outcome(*concatenate([expert.sample(index.logged.take(p), rng) for p in parts]))
        for _ in range(1 + is_random(expert))
    ]
    first = draws[0]
    scores, spread = metric.energy_score(first, draws[-1], real)
    going_on = ~(real.terminated | first.terminated)[:, None]
    states = going_on * metric.differences(real.observations, first.observations)
    changes = near.changes(states), near.changes((real.rewards - first.rewards)[:, None])
    return near.mean(scores), near.mean(spread), near.slopes(np.stack(changes, axis=2))


class TrueErrors:
    """Distances to a true model: between predictions, or between draws if it is random."""

    def __init__(self, index: NeighbourIndex, experts: Sequence[Dynamics], truth: Dynamics) -> None:
        self._metric, self._experts, self._truth = index.metric, experts, truth
        self._rng = index.transitions.log.rng("true errors")
        self._is_random = is_random(truth)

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


def _spread(metric: Distance, draws: list[Outcome]) -> Array | float:
    distances = [metric.between_outcomes(*pair) for pair in combinations(draws, 2)]
    return np.mean(distances, axis=0) if distances else 0.0
