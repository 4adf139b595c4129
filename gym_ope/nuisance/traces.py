"""Traces of an episode's past: lags, moving averages and totals of what it has shown."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from gym_ope.batches import Array, Batch, take
from gym_ope.data import Dataset
from gym_ope.nuisance.features import narrow_encoder

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog

# The spans of moving averages, in steps. That of 0 is the mean of the whole episode so far.
_AVERAGES = [("average", span) for span in (3, 8, 24, 0)]
# How many lags of each series are offered, where there is room.
_LAGS = {
    "steps": 3,
    "actions": 24,
    "squared actions": 0,
    "cubed actions": 0,
    "observations": 10,
    "changes": 3,
}
_MOST_OFFERED = 160  # traces of each series
_MOST_DENSE, _MOST_BRIEF = 130, 64
LONGEST_EPISODE = 5000  # steps; a memory is built one step at a time


class Trace(NamedTuple):
    """A filter of one `column` of a `series`. "steps" is a series of ones.

    Its `kind` is "lag", "average", "total" or "first". `size` is the lag or the span.
    """

    series: str
    column: int
    kind: str
    size: int = 0


class Series:
    """What traces are made of: (N, columns) for each name, from one step of N episodes."""

    def __init__(self, log: FittedLog) -> None:
        data, self._observations = log.data, log.encoder
        self._actions = narrow_encoder(data.actions, data.action_space, log.rng("actions"))
        # The flag of the first Discrete action follows from the others'.
        self._skipped = int(isinstance(data.action_space, Discrete))
        states, actions = self._observations.width, self._actions.width - self._skipped
        powers = actions * isinstance(data.action_space, Box)
        self.widths = dict(zip(_LAGS, (1, actions, powers, powers, states, states), strict=True))

    def __call__(self, before: Batch, actions: Array, after: Batch) -> Array:
        encoder, states = self._actions, self._observations.encode(before)
        amounts = encoder.encode(actions)
        if not encoder.is_reduced:  # They count from no action, and not from the usual one.
            amounts = amounts + encoder.mean / encoder.scale
        amounts, changes = amounts[:, self._skipped :], self._observations.encode(after) - states
        squares = (real := amounts[:, : self.widths["squared actions"]]) ** 2
        ones = np.ones((len(states), 1))
        return np.hstack([ones, amounts, squares, squares * real, states, changes])

    def before_the_start(self, observations: Batch) -> Array:
        """As if nothing had been done, and nothing had changed."""
        states = self._observations.encode(observations)
        values = np.zeros((len(states), sum(self.widths.values())))
        values[:, -2 * states.shape[1] : -states.shape[1]] = states
        return values

    def place(self, trace: Trace) -> int:
        earlier = list(self.widths.values())[: list(self.widths).index(trace.series)]
        return sum(earlier) + trace.column

    def traces(self, longest: int) -> list[Trace]:
        """All that are worth offering, for episodes of at most so many steps. The step is first."""
        traces = []
        for series, width in self.widths.items():
            if series == "cubed actions":  # Selection forms such products itself.
                continue
            lags = [("lag", lag) for lag in range(1, 1 + min(_LAGS[series], longest - 1))]
            filters = [*lags[:1], *_AVERAGES[:-1], *lags[1:]]
            if series not in ("observations", "changes"):
                filters.insert(0, ("total", 0))
            filters += [("first", 0)] * (series == "actions")
            del filters[max(_MOST_OFFERED // max(width, 1), 1) :]
            traces += [Trace(series, column, *each) for each in filters for column in range(width)]
        return traces

    def recent(self, n_lags: int) -> list[Trace]:
        """The last so many observations and actions."""
        lags = [("lag", lag) for lag in range(1, n_lags + 1)]
        return self._filtered(lags, ["actions", "observations"])

    def brief(self) -> list[Trace]:
        """What a decision may rest on: the last step, recent ones, and all so far."""
        filters = [("lag", 1), ("average", 0), ("average", 3)]
        wanted = [*self._filtered(filters, ["actions"]), *self._filtered(filters, ["observations"])]
        firsts = self._filtered([("first", 0)], ["actions"])
        return [Trace("steps", 0, "lag", 1), *firsts, *wanted][:_MOST_BRIEF]

    def dense(self) -> list[Trace]:
        """What suits any slow hidden state: moving averages, and as many lags as fit.

        Powers of an action pass through the same filters, as in a Hammerstein model, since valves
        and doses saturate before they act. Averages of ones tell how much of the start remains.
        """
        filters = [("lag", 1), *_AVERAGES, *product(["lag"], range(2, 7))]
        series = ["actions", "observations", "squared actions", "cubed actions"]
        while len(series) > 2 and (1 + len(_AVERAGES)) * self._width(series) > _MOST_DENSE:
            series.pop()
        fitting = self._filtered(filters[: _MOST_DENSE // self._width(series)], series)
        return fitting + self._filtered([("lag", 1), *_AVERAGES], ["steps"])

    def _width(self, series: list[str]) -> int:
        return sum(self.widths[name] for name in series)

    def _filtered(self, filters: list[tuple[str, int]], series: list[str]) -> list[Trace]:
        pairs = product(filters, series)
        return [Trace(x, column, *each) for each, x in pairs for column in range(self.widths[x])]


class Filters:
    """Keeps some `traces` up to date, in a memory (N, H).

    That holds them, and then the shorter lags that a long one passes through. A step sets each
    column to `keep * source + gain * series`, where the source is the column itself or the next
    shorter lag.
    """

    def __init__(self, series: Series, traces: Sequence[Trace]) -> None:
        self.traces, self._series = tuple(traces), series
        lags = (trace for trace in traces if trace.kind == "lag")
        shorter = (trace._replace(size=size) for trace in lags for size in range(1, trace.size))
        kept = {trace: place for place, trace in enumerate(dict.fromkeys([*traces, *shorter]))}
        kinds, sizes = (np.array([trace[field] for trace in kept]) for field in (2, 3))
        is_shifted, is_average = (kinds == "lag") & (sizes > 1), kinds == "average"
        self._inputs = np.array(list(map(self._series.place, kept)))
        self._sources = np.arange(len(kept))
        self._sources[is_shifted] = [
            kept[trace._replace(size=trace.size - 1)]
            for trace, shifted in zip(kept, is_shifted, strict=True)
            if shifted
        ]
        self._gains = np.where(is_average, 1 / np.maximum(sizes, 1), ~is_shifted)
        self._keeps = np.where(is_average | (kinds == "lag"), 1 - self._gains, 1.0)
        self._firsts = np.flatnonzero(kinds == "first")
        self._means = np.flatnonzero(is_average & (sizes == 0))

    def first(self, observations: Batch) -> Array:
        return self._series.before_the_start(observations)[:, self._inputs]

    def next(
        self, memory: Array, steps: Array, before: Batch, actions: Array, after: Batch
    ) -> Array:
        """Once the step with this number has led from `before` to `after`."""
        firsts, means, steps = self._firsts, self._means, steps[:, None]
        latest = self._series(before, actions, after)[:, self._inputs]
        new: Array = self._keeps * memory[:, self._sources] + self._gains * latest
        new[:, firsts] = np.where(steps, memory[:, firsts], latest[:, firsts])
        new[:, means] = memory[:, means] + (latest[:, means] - memory[:, means]) / (steps + 2)
        return new

    def logged(self, data: Dataset) -> Array:
        """The memory at each row, in single precision."""
        rows = data.offsets[np.argsort(-data.lengths, kind="stable")]
        memory = np.empty((data.n_steps, len(self._inputs)), np.float32)
        columns = memory, data.steps, data.observations, data.actions
        memory[rows] = self.first(take(data.observations, rows))
        for count in np.bincount(data.steps)[1:]:
            rows = rows[:count] + 1
            old, steps, before, actions = take(columns, rows - 1)
            memory[rows] = self.next(old, steps, before, actions, take(data.observations, rows))
        return memory


class Past(NamedTuple):
    """The `brief` traces, and their (N, H) values at the logged rows."""

    filters: Filters
    logged: Array


def brief_past(log: FittedLog) -> Past | None:
    """None where there is no past, or where it would take too long to go through."""
    if not 1 < log.data.lengths.max() <= LONGEST_EPISODE or log.encoder.is_reduced:
        return None
    filters = Filters(series := log.shared(Series), series.brief())
    return Past(filters, filters.logged(log.data))
