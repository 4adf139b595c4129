"""Linear control variates fitted to minimise the variance of the episodes' scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, Batch, chunks, concatenate, count_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.inference.weights import Weights
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.states import number_rows

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log
    from gym_ope.nuisance.problem import Problem

_MOST_STATES = 128
_MOST_BUMPS = 32
_MOST_COEFFICIENTS = 512
_FEWEST_EPISODES = 5
_PENALTIES = np.geomspace(1e2, 1e-9, 23)


@dataclass(frozen=True)
class StateFeatures:
    """psi: a function of a batch of observations. Where states recur, it is asked once for each."""

    log: Log
    function: Callable[[Batch], Array]

    def __call__(self, observations: Batch) -> Array:
        size = count_rows(observations)
        features = np.asarray(self.function(observations), float)
        if features.shape[:1] != (size,) or not np.isfinite(features).all():
            raise ValueError(
                f"Given a batch of {size} observations, the function returned shape "
                f"{features.shape} or a value that is not finite. Return one finite row for each."
            )
        return features.reshape(size, -1)

    @cached_property
    def places(self) -> tuple[Batch, Array]:
        """The distinct observations, and which of them each point of the log has."""
        if (states := self.log.states) is None:
            return self.log.points, np.arange(count_rows(self.log.points))
        return take(self.log.points, states.examples), states.codes

    @cached_property
    def width(self) -> int:
        return int(self(take(self.log.points, slice(2))).shape[1])

    def blocks(self) -> Any:
        """(slice of the places, their features), a few megabytes at a time."""
        observations = self.places[0]
        for rows in chunks(count_rows(observations), self.width):
            yield rows, self(take(observations, rows))


def state_features(log: Log, function: Callable[[Batch], Array] | None) -> StateFeatures:
    return log.state_features if function is None else StateFeatures(log, function)


def default_features(log: Log) -> StateFeatures:
    """A constant and a flag for each common state; or, if states do not recur, radial features."""
    if (states := log.states) is None:
        encode = log.encoder.encode
        basis = RadialBasis(
            log.encoder.sample, min(len(log.data) // 10, _MOST_BUMPS), log.rng("psi")
        )
        return StateFeatures(log, lambda observations: basis(encode(observations)))
    common = np.argsort(-np.bincount(states.codes), kind="stable")[:_MOST_STATES]
    known = take(log.points, states.examples[common])

    def flags(observations: Batch) -> Array:
        codes = number_rows(concatenate([known, observations])).codes
        one_hot = codes[len(common) :, None] == codes[: len(common)]
        return np.column_stack([np.ones(len(one_hot)), one_hot])

    return StateFeatures(log, flags)


class Design:
    """How a control variate on the log's points moves each episode's score.

    The score gains `sum_t gamma^t (w_{t-1} v_t - w_t q_t)`, with w_{-1} = 1, whose mean is 0.
    """

    def __init__(self, log: Log, weights: Weights) -> None:
        data, self.log = log.data, log
        scale = weights.scale
        self.after = weights.scaled * (scale * log.discounts[: len(scale)])[data.steps]
        self.before = np.zeros(data.n_steps + len(log.open_ends))
        self.before[1 : data.n_steps] = log.gamma * self.after[:-1]
        self.before[data.offsets[:-1]] = 1
        self.before[log.cut_points] = log.gamma * self.after[log.last_rows[log.unfinished]]
        self.episodes = np.r_[data.episodes, data.episodes[log.open_ends]]

    def matrix(self, features: StateFeatures, v: Any = 1.0, q: Any = 1.0) -> sparse.csc_array:
        """(episodes, places): the gain for each unit of a function of the place, times v or q."""
        gains, (observations, codes) = self.before * v, features.places
        gains[: len(self.after)] -= self.after * q
        shape = (len(self.log.data), count_rows(observations))
        return sparse.csc_array((gains, (self.episodes, codes)), shape)

    def control(self, v: Array, q: Array | None = None) -> Control:
        """From values at the points, and at the logged actions if those differ."""
        log, cut = self.log, np.zeros(len(self.log.data))
        cut[log.unfinished] = v[log.cut_points]
        logged = v[: log.data.n_steps]
        return Control(logged if q is None else q, logged, cut)


class LinearControl:
    """phi(s) = beta . psi(s); with `problem`, Q(s, a) = beta . (psi(s) x action features)."""

    def __init__(
        self, design: Design, features: StateFeatures, problem: Problem | None = None
    ) -> None:
        self.design, self.features, log = design, features, design.log
        self._means, self._logged = np.ones((1, 1)), np.ones((1, 1))
        if problem is not None:
            basis, room = log.action_basis, max(_MOST_COEFFICIENTS // features.width, 2)
            self._means = basis.mean(problem.target_at_points, log.rng("shaping"))[:, :room]
            self._logged = basis(log.data.actions)[:, :room]
        pairs = zip(self._means.T, self._logged.T, strict=True)
        matrices = [design.matrix(features, *pair) for pair in pairs]
        self.gains: Any = sum(
            np.hstack([matrix[:, rows] @ block for matrix in matrices])
            for rows, block in features.blocks()
        )

    def control(self, coefficients: Array, models: Array) -> Control:
        """Episode i is scored with the coefficients `coefficients[models[i]]`."""
        flat = coefficients.reshape(-1, self.features.width).T
        by_place = np.concatenate([block @ flat for _, block in self.features.blocks()])
        by_place = by_place.reshape(len(by_place), len(coefficients), -1)
        own = by_place[self.features.places[1], models[self.design.episodes]]
        q = (own[: len(self.design.after)] * self._logged).sum(axis=1)
        return self.design.control((own * self._means).sum(axis=1), q)


def least_variance(gains: Array, scores: Array, *, wary: bool) -> Array:
    """beta = -(Cov(D, D) + penalty)^-1 Cov(D, Y), for gains D (n, K) and scores Y (n,).

    Leave-one-out error picks the penalty. Scores that already have a control variate call for a
    `wary` choice: the largest penalty, infinity included, within a standard error of the best.
    """
    size = np.abs(gains).max(initial=0)
    if len(scores) < _FEWEST_EPISODES or size < 1e-9:
        return np.zeros(gains.shape[1])
    centred, targets = (gains - gains.mean(axis=0)) / size, (scores - scores.mean()) / size
    spectrum, axes = np.linalg.eigh(centred.T @ centred)
    if spectrum[-1] <= 0:
        return np.zeros(gains.shape[1])
    rotated = centred @ axes
    inverses = 1 / (np.maximum(spectrum, 0)[:, None] + spectrum[-1] * np.r_[np.inf, _PENALTIES])
    fits = inverses * (targets @ rotated)[:, None]
    leverage = rotated**2 @ inverses + 1 / len(scores)
    errors = ((targets[:, None] - rotated @ fits) / np.maximum(1 - leverage, 1e-9)) ** 2
    excess = errors - errors[:, [errors.mean(axis=0).argmin()]]
    as_good = excess.mean(axis=0) <= wary * excess.std(axis=0) / np.sqrt(len(scores))
    return np.asarray(-axes @ fits[:, as_good.argmax()])
