"""Observations and actions of any space as numbers that a regression can use."""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    chunks,
    count_rows,
    is_finite_space,
    some_rows,
    take,
)
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.encoder import Encoder, common_levels
from gym_ope.nuisance.states import count_actions, number_actions
from gym_ope.policies import Distribution

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog

_SAMPLE, _MOST_DIMENSIONS = 2000, 48
DRAWS = 16
_MOST_VALUES = 2**23
_MOST_ACTION_COLUMNS, _MOST_CHILDREN = 8, 32


def narrow_encoder(
    batch: Batch,
    space: Space | None,
    rng: np.random.Generator,
    screen: Callable[[Encoder], Array] | None = None,
) -> Encoder:
    """With few enough columns for a basis of their products."""
    sample = take(batch, some_rows(count_rows(batch), _SAMPLE, rng))
    return Encoder(sample, space, _MOST_DIMENSIONS, screen)


def encode_observations(log: FittedLog) -> Encoder:
    return narrow_encoder(
        log.data.observations,
        log.data.observation_space,
        log.rng("encoder"),
        partial(telling_columns, log),
    )


class RadialBasis:
    """About `size` features: a constant, the inputs, and Gaussian bumps that sum to 1.

    Bumps alone are too coarse in many dimensions, so where there is room, each input's waves and
    the inputs' products take up to half of it.
    """

    def __init__(self, sample: Array, size: int, rng: np.random.Generator) -> None:
        width = sample.shape[1]
        self._waves = 2 * width <= size // 2
        spare = size // 2 - 2 * width * self._waves
        self._products = np.triu_indices(width if width * (width + 1) // 2 <= spare else 0)
        n_bumps = size - 2 * width * self._waves - len(self._products[0])
        centres: list[Array] = []
        distances = np.ones(len(sample))
        while len(centres) < max(n_bumps, 1) and distances.sum() > 0:
            centre = sample[rng.choice(len(sample), p=distances / distances.sum())]
            to_centre = ((sample - centre) ** 2).sum(axis=1)
            distances = np.minimum(distances, to_centre) if centres else to_centre
            centres.append(centre)
        self._centres = np.array(centres)
        gaps = ((self._centres[:, None] - self._centres) ** 2).sum(axis=2)
        spacing = np.median(np.sort(gaps, axis=1)[:, 1]) if len(centres) > 1 else 1.0
        self._sharpness = 1 / spacing
        self._low, self._high = sample.min(axis=0) - 1, sample.max(axis=0) + 1

    def __call__(self, inputs: Array) -> Array:
        """In the precision of the `inputs`."""
        inputs = np.clip(inputs, self._low, self._high, dtype=inputs.dtype)
        slopes, levels = 2 * self._centres.T, (self._centres**2).sum(axis=1)
        bumps = inputs @ (self._sharpness * slopes).astype(inputs.dtype)
        bumps -= (self._sharpness * levels).astype(inputs.dtype)
        bumps -= bumps.max(axis=1, keepdims=True)
        np.exp(np.maximum(bumps, -20, out=bumps), out=bumps)
        bumps /= bumps.sum(axis=1, keepdims=True)
        waves = [0.2 * wave(1.5 * inputs) for wave in (np.sin, np.cos) if self._waves]
        products = 0.1 * inputs[:, self._products[0]] * inputs[:, self._products[1]]
        ones = np.ones((len(inputs), 1), inputs.dtype)
        return np.hstack([ones, 0.2 * inputs, *waves, products, bumps])


class ActionBasis:
    """A constant, then one-hot actions, their given features, or polynomials of continuous ones.

    A value that is linear in these needs only their mean under a policy.
    """

    def __init__(self, log: FittedLog) -> None:
        self._space, actions = log.data.action_space, log.data.actions
        count = count_actions(self._space)
        self._listed, self._described = None, log.knowledge.action_features
        if count is not None and (count <= 32 or isinstance(self._space, spaces.Discrete)):
            self._listed = common_levels(number_actions(actions, self._space))
        self._encoder = narrow_encoder(actions, self._space, log.rng("actions"))
        size = self._encoder.sample.shape[1]
        degree = 1 if is_finite_space(self._space) else {1: 3, 2: 2, 3: 2}.get(size, 1)
        self._terms = [
            list(term)
            for power in range(1, degree + 1)
            for term in combinations_with_replacement(range(size), power)
        ]
        self.width = self(actions[:1]).shape[1]

    def __call__(self, actions: Array) -> Array:
        ones = np.ones((len(actions), 1))
        if self._described is not None:
            return np.hstack([ones, self._described[number_actions(actions, self._space)] / 2])
        if self._listed is not None:
            return np.hstack([ones, number_actions(actions, self._space)[:, None] == self._listed])
        encoded = self._encoder.encode(actions) / 2
        return np.column_stack([ones, *(encoded[:, term].prod(axis=1) for term in self._terms)])

    def mean(self, distribution: Distribution, rng: np.random.Generator) -> Array:
        actions, weights = distribution.support(rng, DRAWS)
        if actions.strides[0] == 0:  # one list of actions serves every row
            return np.asarray(weights @ self(actions[0]))
        columns = range(weights.shape[1])
        return np.asarray(sum(weights[:, k, None] * self(actions[:, k]) for k in columns))


def time_basis(log: FittedLog, steps: Array, count: int = 4) -> Array:
    """Curves that rise from 0 at the horizon, each over a time scale of its own."""
    horizon = log.data.horizon
    scales = np.geomspace(0.5, log.discounts.sum(), min(count, horizon))
    return np.asarray(-np.expm1((steps[:, None] - horizon) / scales))


def telling_columns(log: FittedLog, encoder: Encoder) -> Array:
    """The columns that pass a test of correlation, the strongest first.

    A column is tested against the reward, alone and times the action; against the ending; and,
    a step later, against the action. Then those that predict the passing ones are added.
    """
    data, rng = log.data, log.rng("screening")
    rows = some_rows(data.n_steps, max(_MOST_VALUES // len(encoder.mean), 500), rng)
    actions = Encoder(data.actions[rows], data.action_space).encode(data.actions[rows])
    actions = _standard(actions[:, np.argsort(-actions.var(axis=0))[:_MOST_ACTION_COLUMNS]])
    before, after = (
        _standard(
            np.vstack(
                [
                    encoder.encode(take(x, rows[part])).astype(np.float32)
                    for part in chunks(len(rows), len(encoder.mean))
                ]
            )
        )
        for x in (data.observations, data.next_observations)
    )
    payoff = _standard(np.column_stack([data.rewards[rows], data.terminated[rows]]))
    payoffs = np.hstack([payoff, _standard(payoff[:, :1] * actions)])
    scores: Array = np.max(
        [
            _deviates(before, payoffs),
            _deviates(_standard(before**2), payoff),
            _deviates(_standard(after - before), actions),
        ],
        axis=0,
    )
    children = np.argsort(-scores)[: min(np.count_nonzero(scores > SURPRISING), _MOST_CHILDREN)]
    scores = np.maximum(
        scores, np.minimum(_deviates(before, after[:, children]), 1.01 * SURPRISING)
    )
    return np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > SURPRISING)]


def _standard(columns: Array) -> Array:
    centred = columns.astype(np.float32) - columns.mean(axis=0, dtype=np.float32)
    return np.asarray(centred / np.maximum(centred.std(axis=0), np.float32(1e-20)))


def _deviates(columns: Array, outcomes: Array) -> Array:
    """Each column's strongest correlation, in standard errors."""
    return np.asarray(np.abs(columns.T @ outcomes).max(axis=1, initial=0) / np.sqrt(len(columns)))
