"""A model around a model, which gives it traces of the episode's past as further inputs."""

from collections.abc import Sequence

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.dynamics.model import State, Unfitted, Wrapper
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.traces import Filters, Series, Trace

_FEW = 7


class History(Wrapper):
    """Shows its model some `traces`. Its memory is that of their `Filters`."""

    def __init__(self, log: FittedLog, traces: Sequence[Trace]) -> None:
        super().__init__(Unfitted())
        self.traces, self._filters = tuple(traces), Filters(log.shared(Series), traces)
        self._centre, self._scale = np.zeros(1), np.ones(1)
        self.words = _in_words(traces)
        self.note = f"the state includes {self.words}"

    @property
    def is_clock(self) -> bool:
        """Whether it tells no more than the step."""
        return all(trace.series == "steps" for trace in self.traces)

    def averages(self, series: str, n_covariates: int) -> Array:
        """Their places among all that the model inside is shown."""
        flags = [(each.series, each.kind) == (series, "average") for each in self.traces]
        return np.asarray(n_covariates - len(flags) + np.flatnonzero(flags))

    def first_memory(self, observations: Batch) -> Array:
        return self._filters.first(observations)

    def next_memory(self, state: State, actions: Array, observations: Batch) -> Array:
        step = state.observations, actions, observations
        return self._filters.next(state.memory, state.steps, *step)

    def shown(self, state: State) -> State:
        values = state.memory[:, : len(self.traces)]
        return state.with_covariates((values - self._centre) / self._scale)

    def standardise(self, seen: State) -> None:
        """By the logged states, as they are shown before this is called."""
        assert seen.covariates is not None
        own = seen.covariates[:, -len(self.traces) :]
        deviations = own.std(axis=0)
        self._centre, self._scale = own.mean(axis=0), np.where(deviations > 1e-9, deviations, 1.0)


def are_many(traces: Sequence[Trace]) -> bool:
    """Too many for whole polynomials. Those that tell the step are not counted."""
    return len({trace for trace in traces if trace.series != "steps"}) > _FEW


def _in_words(traces: Sequence[Trace]) -> str:
    names = {"total": "running totals", "average": "moving averages"}
    words, reach = dict[str, None](), dict[str, int]()
    for series, _, kind, size in traces:
        if series != "steps" and kind == "lag":
            series = "actions" if "actions" in series else "observations"
            reach[series] = max(size, reach.get(series, 0))
        else:
            words["the step" if series == "steps" else names.get(kind, "the first action")] = None
    lags = (
        f"the last {n} {name}" if n > 1 else f"the last {name[:-1]}" for name, n in reach.items()
    )
    *others, last = [*lags, *words]
    return f"{', '.join(others)} and {last}" if others else last
