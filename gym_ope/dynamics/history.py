"""A log whose observations also hold traces of the past, and models that keep those up to date."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Batch, take
from gym_ope.data import Dataset
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.fitting import is_finite, models_of
from gym_ope.dynamics.gaps import with_estimates
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Context, Decision, Policy

WIDEST_HISTORY = 32
_LONGEST_EPISODE = 5000  # steps; a history is built one step at a time
_MEMORIES = (0.5, 0.85)  # the share of a moving average that each step keeps
_WORDS = {
    "step": "the step",
    "actions": "the last {} actions",
    "first": "the first action",
    "totals": "running totals of the actions",
    "last step": "the step before",
    "averages": "moving averages of the observations and actions",
}


class History:
    """The columns that some `traces` add to an observation. Only "actions" has a length."""

    def __init__(self, log: FittedLog, traces: Mapping[str, int]) -> None:
        self.traces, self._transitions = dict(traces), models_of(log).transitions
        logged = self._transitions.before(self._transitions.rows)
        # The first of some listed actions follows from the rest.
        self._columns = slice(int(self._transitions.n_listed > 1), None)
        self._usual = logged.actions.mean(axis=0)[self._columns]
        states, actions = logged.states.shape[1], len(self._usual)
        widths = {
            "step": 1,
            "first": actions,
            "totals": 1 + actions,
            "last step": 1 + states + actions,
            "averages": len(_MEMORIES) * (states + actions),
        }
        self._widths = [widths.get(kind, lags * actions) for kind, lags in traces.items()]
        self.width = sum(self._widths)
        self.name = " and ".join(_WORDS[kind].format(lags) for kind, lags in traces.items())

    def after(self, query: Query, successors: Batch) -> Array:
        """The history a step later. The query's observations are (observation, history)."""
        (observations, history), encode = query.observations, self._transitions.coordinates.encode
        states, ones = encode(observations), np.ones((len(history), 1))
        actions = self._transitions.inputs(states, query.actions).actions[:, self._columns]
        latest = np.hstack([states, actions - self._usual])
        keep = np.repeat(_MEMORIES, latest.shape[1])
        updates: dict[str, Callable[[Array], Array]] = {
            "step": lambda old: old + 1,
            "actions": lambda old: np.hstack([actions - self._usual, old])[:, : old.shape[1]],
            "first": lambda old: old + (actions - self._usual) * (query.steps == 0)[:, None],
            "totals": lambda old: old + np.hstack([ones, actions]),
            "last step": lambda _: np.hstack([ones, encode(successors) - states, actions]),
            "averages": lambda old: keep * old + np.tile(latest, len(_MEMORIES)),
        }
        blocks = np.split(history, np.cumsum(self._widths)[:-1], axis=1)
        return np.hstack(
            [updates[kind](old) for kind, old in zip(self.traces, blocks, strict=True)]
        )


class HistoryLog(FittedLog):
    """The `base` log with observations (observation, history)."""

    def __init__(self, base: FittedLog, history: History) -> None:
        data = base.data
        later = np.zeros((data.n_steps, history.width))
        earlier = later.copy()
        for step in range(data.lengths.max()):
            rows = base.rows_at(step)
            earlier[rows] = later[rows - 1] * (step > 0)
            seen = take(data.observations, rows), earlier[rows]
            query = Query(seen, data.actions[rows], data.steps[rows])
            later[rows] = history.after(query, take(data.next_observations, rows))
        space = spaces.Box(-np.inf, np.inf, (history.width,), np.float64)
        widened = replace(
            data,
            observations=(data.observations, earlier),
            next_observations=(data.next_observations, later),
            observation_space=spaces.Tuple((data.observation_space, space)),
        )
        vars(self).update(vars(base.afresh(widened)))
        self.base, self.history, self.states = base, history, None


def with_history(problem: Problem, traces: Mapping[str, int]) -> Problem | None:
    """The same question, where models see these traces. None if that would cost too much."""
    log = problem.log.shared(_history_log, *traces.items())
    if log is None:
        return None
    posed, context = Problem(log, _WithoutHistory(problem.policy)), problem.context
    posed.context = replace(context, observations=log.points)
    return posed


def posed_like(posed: Problem, problem: Problem) -> Problem:
    """Another policy's `problem`, in the view of the log that `posed` has."""
    problem = with_estimates(problem) if posed.log.gaps else problem
    if not isinstance(posed.log, HistoryLog):
        return problem
    return with_history(problem, posed.log.history.traces) or problem


def as_logged(trajectories: Dataset, posed: FittedLog, like: Dataset) -> Dataset:
    """Episodes that were simulated in a view of a log, as the log itself would show them."""
    infos = {key: part for key, part in trajectories.infos.items() if key not in ("step", "row")}
    plain = _without_history(replace(trajectories, infos=infos), like)
    return posed.gaps.recorded(plain) if posed.gaps else plain


def _without_history(trajectories: Dataset, like: Dataset) -> Dataset:
    if trajectories.observation_space == like.observation_space:
        return trajectories
    return replace(
        trajectories,
        observations=trajectories.observations[0],
        next_observations=trajectories.next_observations[0],
        observation_space=like.observation_space,
    )


class HistoryDynamics(Dynamics):
    """A model of a `HistoryLog` whose history follows exactly from what it simulates."""

    def __init__(self, log: HistoryLog, model: Dynamics) -> None:
        super().__init__(model.transitions)
        self._history, self._model, self.is_slow = log.history, model, model.is_slow
        self.is_drawn = model.is_drawn
        self.name, self.is_ensemble, self.own_error = model.name, model.is_ensemble, model.own_error

    def predict(self, query: Query) -> Outcome:
        return self._remembered(query, self._model.predict(query))

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._remembered(query, self._model.sample(query, rng))

    def _remembered(self, query: Query, outcome: Outcome) -> Outcome:
        successors = outcome.observations[0]
        return outcome._replace(observations=(successors, self._history.after(query, successors)))


class _TableWithHistory(Dynamics):
    """The table's next states, with rewards and endings that are learned from the history too."""

    def __init__(self, log: HistoryLog) -> None:
        super().__init__(models_of(log).transitions)
        self._history, self._payoff = log.history, models_of(log).payoff
        self._table = models_of(log.base).fit("auto")
        self.name = f"{self._table.name}; {self._payoff.usual.named()}"

    def predict(self, query: Query) -> Outcome:
        return self._outcome(query, None)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._outcome(query, rng)

    def _outcome(self, query: Query, rng: np.random.Generator | None) -> Outcome:
        plain = query._replace(observations=query.observations[0])
        moved = self._table.predict(plain) if rng is None else self._table.sample(plain, rng)
        after = moved.observations, self._history.after(query, moved.observations)
        return Outcome(after, *self._payoff.given(query, after, rng))


def history_model(log: HistoryLog, model: object = "auto") -> Dynamics:
    if model == "auto" and is_finite(log.base) and log.knowledge.exogenous is None:
        return _TableWithHistory(log)
    return HistoryDynamics(log, models_of(log).fit(model))


def _history_log(log: FittedLog, *traces: tuple[str, int]) -> HistoryLog | None:
    if log.data.lengths.max() > _LONGEST_EPISODE:
        return None
    history = History(log, dict(traces))
    return HistoryLog(log, history) if history.width <= WIDEST_HISTORY else None


class _WithoutHistory(Policy):
    """A policy in a `HistoryLog`, which is shown the observation alone."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.action_space = policy, policy.action_space
        self.uses_step, self.uses_mask = policy.uses_step, policy.uses_mask
        self.uses_memory, self.samples_only = policy.uses_memory, policy.samples_only

    def decide(self, context: Context) -> Decision:
        return self._policy.decide(replace(context, observations=context.observations[0]))
