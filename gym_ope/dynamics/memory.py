"""Which traces of the past a log's model should remember. No target policy has a say in this.

Given the state and action, a right model's held-out residual has mean 0 whatever came before. So
forward selection looks for the traces that predict it, alone or in products. The model is fitted
again with those, and keeps them if its held-out error falls.
"""

from collections.abc import Callable

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.dynamics.history import are_many
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.model import Model
from gym_ope.dynamics.stitching import Table
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import step_residuals
from gym_ope.learners.stepwise import needed_variables, select_terms
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import number_rows
from gym_ope.nuisance.traces import LONGEST_EPISODE, Series, Trace

_MOST_TELLING, _MOST_TERMS = 12, 48
_MOST_VALUES = 2**22
_NEGLIGIBLE = 1e-3  # a residual, as a share of its outcome's deviation

type Traces = tuple[Trace, ...]


def telling_traces(plain: Transitions, wrappers: Callable[[Traces], Model]) -> Traces:
    """Those that predict its residuals.

    If they are many, or filter the observations, they only stand in for a hidden state. The lags
    and averages of a NARX model then carry over better to other policies, so those join them.
    """
    log, data = plain.log, plain.log.data
    if not 1 < data.lengths.max() <= LONGEST_EPISODE:
        return ()
    rows, residuals = plain.shared(_residuals)
    if not (residuals := residuals[:, residuals.std(axis=0) > _NEGLIGIBLE]).size:
        return ()
    offered = tuple(log.shared(Series).traces(int(data.lengths.max())))
    model, actions = wrappers(offered), log.action_basis(data.actions[rows])[:, 1:]
    seen = model.view(model.replay(data[np.unique(data.episodes[rows])]))
    assert seen.covariates is not None
    variables = np.hstack([log.encoder.encode(seen.observations), actions, seen.covariates])
    variables = (variables - variables.mean(axis=0)) / (variables.std(axis=0) + 1e-9)
    n_given = variables.shape[1] - len(offered)
    residuals /= residuals.std(axis=0)
    terms = select_terms(variables, residuals, n_given, _MOST_TERMS, is_timed=True)
    found = [offered[place - n_given] for place in needed_variables(terms, variables, residuals)]
    is_filter = len(found) > 2 and any(x.series in ("observations", "changes") for x in found)
    if are_many(found) or (is_filter and not isinstance(plain.model, Table)):
        telling = (trace for trace in found[:_MOST_TELLING] if trace.series != "changes")
        found = [*log.shared(Series).dense(), *telling]
    return tuple(dict.fromkeys(found))


def gains(plain: Transitions, other: Transitions) -> Array:
    """For each outcome, the logarithm of the factor by which the other's held-out error is less."""
    before, after = (
        np.log(np.mean(each.shared(_residuals)[1] ** 2, axis=0) + _NEGLIGIBLE**2) / 2
        for each in (plain, other)
    )
    return np.asarray(before - after[-len(before) :])  # A table's next states stay the same.


def _residuals(transitions: Transitions) -> tuple[Array, Array]:
    """Some whole episodes' rows, and their (rows, K) held-out residuals. The payoff's are last."""
    log, is_table = transitions.log, isinstance(transitions.model, Table)
    width = 1 if is_table else transitions.coordinates.width
    rows = transitions.some_episodes(min(MOST_ROWS, _MOST_VALUES // width))
    residuals = _table_residuals(log, rows) if is_table else step_residuals(transitions, rows)
    residuals[:, -2] /= log.data.rewards.std() or 1.0
    return rows, residuals


def _table_residuals(log: FittedLog, rows: Array) -> Array:
    """Those of the reward and termination, from the mean of the other visits to the pair.

    There are none if the next state settles both, since that is all that a table can be told.
    """
    data = log.data
    assert log.states is not None
    pairs = take((log.states.codes, data.actions, log.step_masks[0]), rows)
    payoffs = np.column_stack([data.rewards[rows], data.terminated[rows]])
    if data.final_observations_known:
        first, moves = number_rows((*pairs, take(data.next_observations, rows)))
        if (payoffs == payoffs[first[moves]]).all():
            return np.zeros_like(payoffs)
    cells = number_rows(pairs).codes
    visits = np.bincount(cells)[cells, None]
    sums = np.transpose([np.bincount(cells, column)[cells] for column in payoffs.T])
    return np.asarray((visits * payoffs - sums) / np.maximum(visits - 1, 1))
