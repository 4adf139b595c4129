"""Which of very many columns bear on the reward, or answer to the action."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gym_ope.batches import Array, chunks, some_rows, take
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.encoder import Encoder

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log

_MOST_VALUES = 2**23
_MOST_ACTION_COLUMNS, _MOST_CHILDREN = 8, 32


def telling_columns(log: Log, encoder: Encoder) -> Array:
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
    scores = np.max(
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
