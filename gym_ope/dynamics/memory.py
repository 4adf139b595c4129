"""Which traces of the past a log's model should remember. No target policy has a say in this.

Given the state and action, a right model's held-out residual r has mean 0 whatever came before. So
for any trace x of the past, less the part that the state and action predict,

    z = sum(r x) / sqrt(sum(r^2 x^2))

is about standard normal. The trace with the greatest z is offered to the model, and is kept if the
held-out error falls.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, take
from gym_ope.dynamics.features import Features
from gym_ope.dynamics.history import TRACES, History
from gym_ope.dynamics.learned import LearnedModel
from gym_ope.dynamics.model import Model
from gym_ope.dynamics.stitching import Table
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import step_residuals
from gym_ope.inference.constants import SURPRISING, SUSPICIOUS
from gym_ope.inference.ladder import LAGS, strongest
from gym_ope.learners.ridge import Balance
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import number_rows

_WIDEST = 32  # columns of history
_LONGEST_EPISODE = 5000  # steps; a history is built one step at a time
_MOST_ROWS, _MOST_VALUES = 50_000, 2**22
_MOST_REFITS = 3
_NEGLIGIBLE = 1e-3  # a residual, as a share of its outcome's deviation
_MOST_ACTION_COLUMNS = 8
_LASTING = 0.1  # the share of the variance of a model's own error that the past may predict

Traces = Mapping[str, int]


class _Misses(NamedTuple):
    """(rows, K) held-out residuals, and what gives the part of any columns that the state and
    action predict."""

    residuals: Array
    fitted: Callable[[Array], Array]

    @property
    def log_errors(self) -> Array:
        return np.asarray(np.log(np.mean(self.residuals**2, axis=0) + _NEGLIGIBLE**2))


def with_memory(
    plain: Transitions, wrappers: Callable[[Traces], Model], fit: Callable[[Traces], Transitions]
) -> Transitions:
    """The `plain` model, or the best that `fit` gives with some traces in its `wrappers`."""
    log, best, traces, tried = plain.log, plain, dict[str, int](), set[str]()
    is_table = isinstance(plain.model, Table)
    if not 1 < log.data.lengths.max() <= _LONGEST_EPISODE:
        return plain
    width = 1 if is_table else plain.coordinates.width
    rows = plain.some_episodes(min(_MOST_ROWS, _MOST_VALUES // width))
    misses = _table_misses(log, rows) if is_table else _misses(plain, rows)
    if np.abs(misses.residuals).max() <= _NEGLIGIBLE:
        return plain
    offered = _offered(log, wrappers, rows)
    for _ in range(_MOST_REFITS):
        tests = _tests(log, rows, misses, offered, _own_error(best.model))
        wanted = {
            kind: _reach(kind, statistics)
            for kind, statistics in sorted(tests.items(), key=lambda test: -test[1].max())
            if kind not in tried and statistics.max() > (SUSPICIOUS + SURPRISING) / 2
        }
        options = ({**traces, kind: lags} for kind, lags in wanted.items())
        narrow = (x for x in options if sum(History(log, x).widths.values()) <= _WIDEST)
        if (more := next(narrow, None)) is None:
            break
        tried |= set(more)
        again = _misses(candidate := fit(more), rows)
        if is_table:  # Its next states are the same with any memory.
            again = again._replace(residuals=again.residuals[:, -2:])
        if (again.log_errors - misses.log_errors).sum() < 0:
            best, misses, traces = candidate, again, more
    return best


def _own_error(model: Model) -> float:
    """A model that interpolates wins only where there is no noise, so all its error is its own."""
    core = model.layer(LearnedModel)
    return 1.0 if core is not None and core.interpolates else model.own_error


def _misses(transitions: Transitions, rows: Array) -> _Misses:
    pairs, residuals = transitions.shared(Features).logged(rows), step_residuals(transitions, rows)
    residuals[:, -2] /= transitions.log.data.rewards.std() or 1.0
    return _Misses(residuals, Balance(pairs, np.ones(len(rows))).fitted)


def _table_misses(log: FittedLog, rows: Array) -> _Misses:
    """Those of the reward and termination, from the mean of the other visits to the pair.

    There are none if the next state settles both, since that is all that a table can be told.
    """
    data = log.data
    assert log.states is not None
    pairs = take((log.states.codes, data.actions, log.step_masks[0]), rows)
    payoffs = np.column_stack(
        [data.rewards[rows] / (data.rewards.std() or 1.0), data.terminated[rows]]
    )
    if data.final_observations_known:
        first, moves = number_rows((*pairs, take(data.next_observations, rows)))
        if (payoffs == payoffs[first[moves]]).all():
            return _Misses(0 * payoffs, np.zeros_like)
    cells = number_rows(pairs).codes
    visits, by_cell = (
        np.bincount(cells),
        sparse.csr_array((np.ones(len(rows)), (cells, np.arange(len(rows))))),
    )

    def fitted(columns: Array) -> Array:
        return np.asarray((by_cell @ columns / visits[:, None])[cells])

    left_out = visits / np.maximum(visits - 1, 1)
    return _Misses((payoffs - fitted(payoffs)) * left_out[cells, None], fitted)


def _offered(log: FittedLog, wrappers: Callable[[Traces], Model], rows: Array) -> dict[str, Array]:
    """The columns of each trace that is narrow enough. "actions" is (rows, lags, columns)."""
    data, widths = log.data, History(log, dict.fromkeys(TRACES, 1)).widths
    lags = min(LAGS, int(data.lengths.max()) - 1, _WIDEST // max(widths["actions"], 1))
    model = wrappers({kind: lags for kind, width in widths.items() if 0 < width <= _WIDEST})
    history, episodes = model.layer(History), data[np.unique(data.episodes[rows])]
    covariates = model.view(model.replay(episodes)).covariates
    assert history is not None
    assert covariates is not None
    offered = history.parts(covariates)
    # The clock may matter in ways that no straight line shows.
    clock = offered["step"]
    offered["step"] = np.hstack([np.log1p(clock), np.cos(np.pi * clock / clock.max() * [1, 2, 3])])
    if "actions" in offered:
        offered["actions"] = offered["actions"].reshape(len(clock), lags, -1)
    return offered


def _tests(
    log: FittedLog, rows: Array, misses: _Misses, offered: dict[str, Array], own_error: float
) -> dict[str, Array]:
    """For each trace, and each lag of the actions, the strongest z as one normal deviate.

    A trace may change what the action does, so residuals times the action are tested too. A
    model's `own_error` lasts from step to step, so the past predicts a little of it where nothing
    is hidden. z is about the correlation times sqrt(rows), and that much of it is not counted.
    """
    residuals = misses.residuals[:, misses.residuals.std(axis=0) > _NEGLIGIBLE]
    actions = log.action_basis(log.data.actions[rows])[:, 1 : 1 + _MOST_ACTION_COLUMNS]
    factors = np.column_stack([np.ones(len(rows)), actions - actions.mean(axis=0)])
    margin = own_error * np.sqrt(_LASTING * len(rows))
    flat = np.hstack([columns.reshape(len(rows), -1) for columns in offered.values()])
    left, found = flat - misses.fitted(flat), []
    for factor in factors.T:
        outcomes = residuals * factor[:, None]
        # Rare outcomes leave the first variance too small. A trace that the state holds whole
        # leaves only rounding.
        even = np.outer(
            (left**2).sum(axis=0) + 1e-6 * (flat**2).sum(axis=0), np.mean(outcomes**2, 0)
        )
        variances = np.maximum((left**2).T @ outcomes**2, even) + 1e-300
        found.append(np.abs(left.T @ outcomes) / np.sqrt(variances))
    statistics = np.maximum(np.hstack(found) - margin, 0)
    ends = np.cumsum([columns[0].size for columns in offered.values()])[:-1]
    tests = {}
    for (kind, columns), own in zip(offered.items(), np.split(statistics, ends), strict=True):
        by_lag = own.reshape(columns.shape[1] if columns.ndim > 2 else 1, -1)
        others = [0.0] * statistics.size  # Each is one of so many tests.
        tests[kind] = np.array([strongest([each.max(initial=0), *others[1:]]) for each in by_lag])
    return tests


def _reach(kind: str, statistics: Array) -> int:
    """Past actions are kept as far back as any of them plainly matters."""
    plain = np.flatnonzero(statistics >= min(SUSPICIOUS, statistics.max()))
    return int(plain[-1]) + 1 if kind == "actions" else 0
