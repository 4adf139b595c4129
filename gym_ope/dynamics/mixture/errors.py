"""Each expert's one-step errors at a state and action: estimated from the log, or true.

An error is half the energy distance between the expert's draws X and the real outcomes Y,

    E|X - Y| - E|X - X'| / 2 - E|Y - Y'| / 2,

which is 0 only for equal distributions, and is the plain distance where neither is random.
"""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from gym_ope.batches import Array, concatenate, take
from gym_ope.dynamics.mixture.bound import Lipschitz
from gym_ope.dynamics.mixture.index import NearestByMetric, NeighbourIndex, Query
from gym_ope.dynamics.mixture.metric import Distance
from gym_ope.dynamics.model import Model, Outcome, State
from gym_ope.dynamics.stitching import Stitching
from gym_ope.dynamics.transitions import Transitions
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
        self._index, self.outcomes = index, index.transitions.outcomes(index.rows)
        centres = index.logged.take(index.firsts)._replace(members=0)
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
        steepest = np.where(self.is_noisy(changes), self.slopes(changes), steepest)
        rewards = self.outcomes.rewards  # Where they are flat, a wrong state still mistimes an end.
        least = float(rewards.std() or abs(rewards[0]) or 1.0) / self._index.metric.spread
        return Lipschitz(
            float(np.median(steepest[:, 0])) or 1.0,
            max(float(np.quantile(steepest[:, 1], 0.9)), least),
        )

    def is_noisy(self, changes: Array) -> Array:
        """(2,) whether next states, and rewards, differ much even between the nearest sites."""
        return self._noise_share(changes) > _NOISY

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

    def __init__(self, index: NeighbourIndex, experts: Sequence[Transitions]) -> None:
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
            [[isinstance(expert.model, Stitching | NearestByMetric)] for expert in experts]
        )
        explained = np.minimum(own_slopes * reach, excess - noise[:, None] / 2).clip(min=0)
        # A copy errs even at no distance if the process is random, or has a state that is hidden.
        varies = (noise[:, None] > 0) | near.is_noisy(changes)
        self._base = excess - copies * np.where(varies, explained, excess)
        self._slopes, self._reach = np.where(copies, own_slopes, slopes), reach * ~copies
        # An ensemble's errors are as many times its members' spread as they were on held-out rows.
        self._ensembles, self._own_slopes = {}, own_slopes[:, 0]
        rows = index.rows[:: len(index.rows) // (4 * _PROBES) + 1]
        for place, expert in enumerate(experts):
            if expert.model.is_ensemble:
                probes = Query(expert.states, expert.log.data.actions).take(rows)
                usual = _disagreement(index.metric, expert.model, probes).mean(axis=0)
                errors = self._base[index.sites, place].mean(axis=0)
                self._ensembles[place] = expert.model, errors / np.where(usual > 0, usual, np.inf)

    def __call__(self, query: Query) -> Array:
        """(N, experts, 2) errors of the transition and of the reward."""
        distances, places = self._index.nearest(query)
        sites = self._index.sites[places]
        beyond = np.maximum(distances[:, None, None] - self._reach[sites], 0)
        errors: Array = self._base[sites] + self._slopes[sites] * beyond
        for place, (expert, factors) in self._ensembles.items():
            own = query._replace(state=state_of(query.state, place))
            found = factors * _disagreement(self._index.metric, expert, own)
            # Far from the log the members may agree, and all be wrong.
            far = np.maximum(distances[:, None] - _FAR_REACHES * self._reach[sites, place], 0)
            found += _UNLEARNED * self._own_slopes[sites] * far
            errors[:, place] = np.where(factors > 0, found, errors[:, place])
        return errors


def state_of(state: State, expert: int) -> State:
    """One expert's, from that of a mixture, whose memory is a tuple of theirs."""
    return state._replace(memory=state.memory[expert])


def _disagreement(metric: Distance, ensemble: Model, query: Query) -> Array:
    """(N, 2) mean distances between the predictions of one member and the next."""
    rows = np.tile(np.arange(len(query.actions)), FOLDS)
    members = np.arange(1, FOLDS + 1).repeat(len(query.actions))
    guesses = ensemble.step(query.state.take(rows), query.actions[rows], None, members)[1]
    others = Outcome(*take(guesses, np.roll(np.arange(len(rows)), len(query.actions))))
    return np.asarray(metric.between_outcomes(guesses, others).reshape(FOLDS, -1, 2).mean(axis=0))


def _held_out(
    index: NeighbourIndex, near: Neighbourhoods, expert: Transitions
) -> tuple[Array, Array, Array]:
    """Around each site: the energy score, the spread of draws, and the slope of residuals."""
    rng, metric, real = index.transitions.log.rng("expert errors"), index.metric, near.outcomes
    parts = list(index.transitions.in_chunks(index.rows))
    draws = [
        Outcome(*concatenate([expert.step(rows, rng)[1] for rows in parts]))
        for _ in range(1 + expert.is_random)
    ]
    first = draws[0]
    scores, spread = metric.energy_score(first, draws[-1], real)
    going_on = ~(real.terminated | first.terminated)[:, None]
    states = going_on * metric.differences(real.observations, first.observations)
    changes = near.changes(states), near.changes((real.rewards - first.rewards)[:, None])
    return near.mean(scores), near.mean(spread), near.slopes(np.stack(changes, axis=2))


class TrueErrors:
    """Distances to a true model: between predictions, or between draws if it is random."""

    def __init__(self, index: NeighbourIndex, experts: Sequence[Model], truth: Transitions) -> None:
        self._metric, self._experts, self._truth = index.metric, experts, truth
        self._rng = index.transitions.log.rng("true errors") if truth.is_random else None

    def __call__(self, query: Query) -> Array:
        state, actions, _ = query
        real, errors = self._draws(self._truth.model, state._replace(memory=None), actions), []
        for place, expert in enumerate(self._experts):
            own = self._draws(expert, state_of(state, place), actions)
            across = np.mean([self._metric.between_outcomes(*p) for p in product(own, real)], 0)
            errors.append(across - (_spread(self._metric, own) + _spread(self._metric, real)) / 2)
        return np.stack(errors, axis=1).clip(min=0)

    def _draws(self, model: Model, state: State, actions: Array) -> list[Outcome]:
        count = 1 if self._rng is None else _TRUE_DRAWS
        return [model.step(state, actions, self._rng)[1] for _ in range(count)]


def _spread(metric: Distance, draws: list[Outcome]) -> Array | float:
    distances = [metric.between_outcomes(*pair) for pair in combinations(draws, 2)]
    return np.mean(distances, axis=0) if distances else 0.0
