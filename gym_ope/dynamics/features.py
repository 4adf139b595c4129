"""Functions of a model's state, on which values are regressed and weights balance the log."""

from functools import cached_property

import numpy as np

from gym_ope.batches import Array, chunks
from gym_ope.dynamics.model import State
from gym_ope.dynamics.transitions import Transitions
from gym_ope.nuisance.features import RadialBasis

MOST_CHECKED, _MOST_VALUES = 400_000, 2**27  # rows of the log, and numbers in its observations
_ROWS_A_FEATURE, _MOST_FEATURES = 40, 64
_MOST_REMEMBERED = 16  # principal components


class Features:
    """Radial in the observation, and linear in what the model remembers.

    `rows` are those of the log that a model is checked on. The constant comes first, and then
    `n_linear` features that are linear in the observation.
    """

    def __init__(self, transitions: Transitions) -> None:
        self._transitions, log = transitions, transitions.log
        most = min(MOST_CHECKED, _MOST_VALUES // transitions.coordinates.size)
        self.rows, self.n_linear = transitions.some_episodes(most), log.encoder.width
        size = min(len(self.rows) // _ROWS_A_FEATURE, _MOST_FEATURES)
        self._basis = RadialBasis(log.encoder.sample, size, log.rng("balance"))
        if (covariates := transitions.seen.covariates) is not None:
            sample, scale = covariates[transitions.rows], np.maximum(covariates.std(axis=0), 1e-9)
            self._centre, self._axes = covariates.mean(axis=0), np.diag(1 / scale)
            if len(scale) > _MOST_REMEMBERED:
                sizes, axes = np.linalg.eigh(np.cov((sample / scale).T))
                kept = slice(-_MOST_REMEMBERED, None)
                self._axes = self._axes @ axes[:, kept] / np.sqrt(np.maximum(sizes[kept], 1))

    def states(self, seen: State) -> Array:
        """(N, F), for states as the model's `view` gives them."""
        return self._parts(seen)[0]

    def pairs(self, seen: State, actions: Array) -> Array:
        """(N, K), for states and actions."""
        log, (states, linear) = self._transitions.log, self._parts(seen)
        actions = log.action_basis(actions)[:, 1:]
        columns = [states, actions]
        if actions.shape[1] * linear.shape[1] <= _MOST_FEATURES:
            columns.append((actions[:, :, None] * linear[:, None]).reshape(len(actions), -1))
        if not log.step_masks[0].all():
            is_last = (seen.steps == log.data.horizon - 1)[:, None]
            columns.append(is_last * np.column_stack([np.ones(len(actions)), actions, linear]))
        return np.hstack(columns)

    def logged(self, rows: Array) -> Array:
        """The `pairs` of logged rows, in single precision."""
        seen, actions = self._transitions.seen, self._transitions.log.data.actions
        width = self.pairs(seen.take(rows[:1]), actions[rows[:1]]).shape[1]
        pairs = np.empty((len(rows), width), np.float32)
        for part in chunks(len(rows), 8 * width):
            pairs[part] = self.pairs(seen.take(rows[part]), actions[rows[part]])
        return pairs

    @cached_property
    def checked(self) -> Array:
        return self.logged(self.rows)

    def remembered(self, seen: State) -> Array:
        """(N, H): the covariates, or their principal components if they are many."""
        if seen.covariates is None:
            return np.zeros((len(seen.steps), 0))
        return np.asarray((seen.covariates - self._centre) @ self._axes)

    def _parts(self, seen: State) -> tuple[Array, Array]:
        """All the features, and the linear ones."""
        encoded = self._transitions.log.encoder.encode(seen.observations).astype(np.float32)
        if seen.covariates is None:
            return self._basis(encoded), encoded / 2
        memory = self.remembered(seen)
        return np.hstack([self._basis(encoded), memory]), np.hstack([encoded / 2, memory])
