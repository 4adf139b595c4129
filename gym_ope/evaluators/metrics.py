"""Further outcomes, scored on the model and the rollouts that the reward has."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.dynamics import Dynamics, Outcome, Query
from gym_ope.dynamics.payoff import Metrics
from gym_ope.dynamics.residuals import misses_of
from gym_ope.dynamics.simulation import queries
from gym_ope.evaluators.checker import checked_simulation, checker_of
from gym_ope.evaluators.rollout_evidence import SimulatedMetric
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


class Outcomes:
    """One log's metrics, with what is fitted for them once for all policies."""

    def __init__(self, rescored: Mapping[str, Dataset]) -> None:
        self._rescored, self._logs = rescored, dict[str, FittedLog]()
        self._fits: dict[Dynamics, tuple[Metrics, Array]] = {}

    def logs(self, log: FittedLog) -> dict[str, FittedLog]:
        self._logs = self._logs or {name: log.rescored(x) for name, x in self._rescored.items()}
        return self._logs

    def problems(self, problem: Problem) -> Iterator[tuple[str, Problem]]:
        """Each metric's, with the model that the solved `problem` simulated in, if it did."""
        main, scores = checker_of(problem), dict[int, tuple[Dataset, Array]]()
        simulation = main.model.simulation if main.has_simulated else None
        for place, (name, log) in enumerate(self.logs(problem.log).items()):
            with closing(problem.rescored(log)) as own:
                if simulation is not None and simulation.model.is_fitted:
                    fit, misses = self._fitted(simulation.model)
                    error = np.abs(misses[:, place]).mean() / (log.data.rewards.std() or 1.0)
                    checker = checker_of(own)
                    checker.uses_table, checker.cannot_simulate = main.uses_table, False
                    checker.metric = SimulatedMetric(
                        partial(_rescored, fit, scores, place), misses[:, place], error
                    )
                    found = checked_simulation(own, simulation, checker.metric)
                    method = f"dynamics: {simulation.model.name}, as for the reward"
                    checker.model = found._replace(evidence=found.evidence.noting(method=method))
                yield name, own

    def _fitted(self, model: Dynamics) -> tuple[Metrics, Array]:
        if model not in self._fits:
            values = np.column_stack([log.data.rewards for log in self._logs.values()])
            fit = Metrics(model.transitions, values)

            def measure(query: Query, outcome: Outcome, is_logged: bool) -> Array:
                if is_logged:
                    return np.asarray(values[query.rows])
                return fit(query, outcome.observations, outcome.terminated)

            self._fits[model] = fit, np.concatenate(list(misses_of(model, measure)))
        return self._fits[model]


def _rescored(
    fit: Callable[..., Array], scores: dict[int, Any], place: int, simulated: Dataset
) -> Dataset:
    """All metrics are predicted at once, and kept in `scores` for the next one."""
    if id(simulated) not in scores:
        found = fit(queries(simulated), simulated.next_observations, simulated.terminated)
        scores[id(simulated)] = simulated, found
    rescored = replace(simulated, rewards=scores[id(simulated)][1][:, place].copy())
    vars(rescored).update(steps=simulated.steps, episodes=simulated.episodes)
    return rescored
