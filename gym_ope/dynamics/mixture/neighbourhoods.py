"""Local means and local Lipschitz constants, at every logged site."""

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.dynamics import Outcome
from gym_ope.dynamics.mixture.atlas import Atlas
from gym_ope.dynamics.mixture.bound import Lipschitz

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

    def __init__(self, atlas: Atlas) -> None:
        data, self._atlas = atlas.transitions.log.data, atlas
        self.outcomes = Outcome(
            *take((data.next_observations, data.rewards, data.terminated), atlas.rows)
        )
        centres = atlas.logged.take(atlas.firsts)._replace(members=None)
        rings = [atlas.around(centres, _RING, thinning) for thinning in _THINNINGS]
        self._gaps, self._places = map(np.hstack, zip(*rings, strict=True))
        self._apart = self._gaps > 1e-9 * atlas.metric.spread
        self._counts, self._near = np.bincount(atlas.sites), atlas.sites[self._places[:, _INNER]]
        counts = self._counts[self._near]
        counts[:, 1:] *= np.diff(self._near, axis=1) != 0
        counts *= np.cumsum(counts, axis=1) - counts < _ENOUGH_ROWS
        self.sizes = counts.sum(axis=1)
        self._shares = counts / self.sizes[:, None]

    def mean(self, values: Array) -> Array:
        """For each site, the mean value of the `sizes` rows that lie there and nearby."""
        sums = np.zeros((len(self._counts), *values.shape[1:]))
        np.add.at(sums, self._atlas.sites, values)
        means = (sums.T / self._counts).T[self._near]
        return np.asarray(np.einsum("ij,ij...->i...", self._shares, means))

    def outcome_changes(self) -> Array:
        """(sites, neighbours, 2) distances between a site's outcome and its neighbours'."""
        own, between = self._pick(self._atlas.firsts), self._atlas.metric.between_outcomes
        return np.stack([between(own, self._pick(other)) for other in self._places.T], axis=1)

    def changes(self, vectors: Array) -> Array:
        """(sites, neighbours) distances of the same kind, between any (rows, width) vectors."""
        own = vectors[self._atlas.firsts]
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
        least = float(rewards.std() or abs(rewards[0]) or 1.0) / self._atlas.metric.spread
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
        return Outcome(*take(tuple(self.outcomes), places))
