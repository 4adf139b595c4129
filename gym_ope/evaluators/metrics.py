"""Further outcomes, scored on the model and the rollouts that the reward has."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value
from gym_ope.data import Dataset
from gym_ope.dynamics.model import State
from gym_ope.dynamics.residuals import held_out_draws
from gym_ope.dynamics.rewards import LastRewards, RewardModel, widened
from gym_ope.dynamics.simulation import Rollouts
from gym_ope.dynamics.transitions import Transitions
from gym_ope.evaluators.checker import checker_of
from gym_ope.fits import Fits
from gym_ope.nuisance.columns import with_reward
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem

_MOST_METRICS = 100


def rescored_logs(data: Dataset, metrics: Any) -> dict[str, Dataset]:
    """From a column's name, a list of names or functions, or a dict from names to either."""
    if not isinstance(metrics, Mapping):
        listed = [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics)
        metrics = {getattr(each, "__name__", str(each)): each for each in listed}
        if len(metrics) < len(listed):
            raise ValueError("Two metrics have one name. Give a dict from names to metrics.")
    if len(metrics) > _MOST_METRICS:
        raise ValueError(f"There are {len(metrics)} metrics. Give at most {_MOST_METRICS}.")
    return {name: with_reward(data, metric) for name, metric in metrics.items()}


class Outcomes(Fits):
    """One log's metrics, with what is fitted for them once for all policies."""

    def __init__(self, rescored: Mapping[str, Dataset]) -> None:
        self._rescored, self._logs = rescored, dict[str, FittedLog]()

    def logs(self, log: FittedLog) -> dict[str, FittedLog]:
        self._logs = self._logs or {name: log.rescored(x) for name, x in self._rescored.items()}
        return self._logs

    def problems(self, problem: Problem) -> Iterator[tuple[str, Problem]]:
        """Each metric's, with whatever it can share of the solved `problem`'s valuation."""
        main, scored = checker_of(problem), dict[int, Array]()
        for place, (name, log) in enumerate(self.logs(problem.log).items()):
            with closing(problem.rescored(log)) as own:
                metric = _Metric(self, place, scored)
                if main.has("valuation") and (shared := main.valuation.rescored(own, metric)):
                    checker_of(own).valuation, checker_of(own).fits_q = shared, False
                yield name, own

    def model(self, logged: Transitions) -> _MetricsModel:
        return _MetricsModel(logged, list(self._logs.values()))


class _MetricsModel:
    """The means of K metrics, given a step of the model that is `logged`.

    `misses` (checked rows, K) are the logged values less their held-out expectation.
    """

    def __init__(self, logged: Transitions, logs: list[FittedLog]) -> None:
        self._logged, log = logged, logged.log
        values = np.column_stack([own.data.rewards for own in logs])
        usual, last = np.all([own.step_masks for own in logs], axis=0)
        self._rules = [RewardModel(logged, usual, values)]
        if not last.all():
            self._rules.append(LastRewards(logged, last, logs))
        misses = []
        for rows, draws in held_out_draws(logged):
            asked = logged.states.take(rows), log.data.actions[rows]
            members = 1 + log.row_folds[rows]
            means = (self(*asked, after, outcome.terminated, members) for after, outcome in draws)
            misses.append(values[rows] - sum(means) / len(draws))
        self.misses = np.concatenate(misses)

    def __call__(
        self, state: State, actions: Array, after: State, ended: Array, members: Array
    ) -> Array:
        logged, view, parts = self._logged, self._logged.model.view, []
        kinds = (state.steps == logged.log.data.horizon - 1) * (len(self._rules) - 1)
        groups = [(k, rows) for k, own in by_value(kinds) for rows in logged.in_chunks(own)]
        for kind, rows in groups:
            inputs = logged.encoder(view(state.take(rows)), actions[rows])
            later = logged.coordinates.encode(view(after.take(rows)).observations)
            parts.append(self._rules[kind](widened(inputs, later, 0.0), ended[rows], members[rows]))
        return np.asarray(np.concatenate(parts)[np.argsort(np.concatenate([x for _, x in groups]))])


class _Metric(NamedTuple):
    """One of the `outcomes`. All are predicted at once, and kept in `scored` for the next."""

    outcomes: Outcomes
    place: int
    scored: dict[int, Array]

    def rewards(self, logged: Transitions, rollouts: Rollouts) -> Array:
        episodes, model = rollouts.trajectories, self.outcomes.shared(Outcomes.model, logged)
        if id(episodes) not in self.scored:
            step = rollouts.states, episodes.actions, rollouts.successors, episodes.terminated
            self.scored[id(episodes)] = model(*step, np.zeros(episodes.n_steps, np.int64))
        return self.scored[id(episodes)][:, self.place].copy()

    def misses(self, logged: Transitions) -> Array:
        return self.outcomes.shared(Outcomes.model, logged).misses[:, self.place]
