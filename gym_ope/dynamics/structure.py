"""The wrappers around a log's model, and whether a memory among them earns its place."""

from collections.abc import Callable
from functools import partial

from gym_ope.dynamics.exogenous import Exogenous, replayed_entries
from gym_ope.dynamics.gaps import Gaps
from gym_ope.dynamics.history import History
from gym_ope.dynamics.inputs import InputEncoder
from gym_ope.dynamics.memory import Traces, gains, telling_traces
from gym_ope.dynamics.model import Model, Unfitted
from gym_ope.dynamics.selection import Search
from gym_ope.dynamics.transitions import Transitions
from gym_ope.nuisance.columns import gap_entries
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.traces import Series

_CLEAR, _DECISIVE = 0.1, 0.7  # logarithms of the factor by which an error falls


def wrapped(log: FittedLog, traces: Traces = ()) -> Transitions:
    """The log's rows as these wrappers show them, around no model yet."""
    return log.shared(_wrapped, traces)


def chosen_traces(
    log: FittedLog, fit: Callable[[Traces], Transitions], is_searched: bool
) -> Traces:
    """The best for the models that `fit` gives.

    Where those come from a `Search`, its simple ones stand in for them as far as they can.
    """

    def rough(traces: Traces) -> Transitions:
        if not is_searched:
            return fit(traces)
        search = wrapped(log, traces).shared(Search)
        return search.rows_of(search.simple)

    n_lags = min(log.knowledge.history, int(log.data.lengths.max()) - 1)
    plain = tuple(log.shared(Series).recent(n_lags)) if n_lags else ()
    found = telling_traces(rough(plain), partial(_wrappers, log))
    if (wider := tuple(dict.fromkeys(plain + found))) == plain:
        return plain
    # The past also makes up for a model that is too simple. So it must beat the best model without
    # it, unless the simple one has taken all that the present offers, and the past adds much.
    search = wrapped(log, plain).shared(Search) if is_searched else None
    is_too_simple = search is not None and search.is_too_simple
    if is_too_simple and gains(rough(plain), fit(plain)).mean() > _DECISIVE:
        return plain
    gain = gains(rough(plain), rough(wider))
    # A gain in the payoff alone is no reason to do without the networks that wide states get.
    telling = gain[:-2] if search is not None and search.is_wide else gain
    if gain.sum() > 0 and (is_too_simple or telling.max() < _CLEAR):
        gain = gains(fit(plain), rough(wider))
    return wider if gain.sum() > 0 else plain


def _wrapped(log: FittedLog, traces: Traces) -> Transitions:
    rows = Transitions(log, _wrappers(log, traces))
    if (history := rows.model.layer(History)) is not None:
        history.standardise(rows.model.view(rows.states))
    return rows


def _wrappers(log: FittedLog, traces: Traces) -> Model:
    model: Model = History(log, traces) if traces else Unfitted()
    has_gaps = len(gap_entries(log.data)[0]) and not log.is_one_step and log.states is None
    if has_gaps and not log.shared(InputEncoder).coordinates.is_reduced:
        model = log.shared(Gaps).around(model)
    return log.shared(Exogenous).around(model) if len(log.shared(replayed_entries)) else model
