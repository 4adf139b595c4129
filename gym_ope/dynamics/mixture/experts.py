"""The experts of a mixture: fitting them, drawing from them, and ranking them on the log."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, by_value, concatenate, leaves, map_leaves, some_rows, take
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.mixture.bound import Lipschitz
from gym_ope.dynamics.mixture.errors import EstimatedErrors, TrueErrors, state_of
from gym_ope.dynamics.mixture.index import NearestByMetric, NeighbourIndex, Query
from gym_ope.dynamics.mixture.metric import Distance, make_metric
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, take_after
from gym_ope.dynamics.neighbours import searcher
from gym_ope.dynamics.simulation import Rollouts
from gym_ope.dynamics.stitching import Nearest
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import stretches
from gym_ope.learners.selection import rank
from gym_ope.nuisance.log import FittedLog

_IMITATED_ROWS = 12_000
_NEGLIGIBLE = 1e-4  # a share of the usual distance
_SIGNIFICANT = 3.0  # in standard errors


@dataclass(frozen=True)
class Experts:
    """Each model on the log, their (N, experts, 2) errors at a query, and the bound's constants.

    A mixture's state holds a tuple of all its experts' memories, so that any can take over.
    """

    logged: Sequence[Transitions]
    errors: Callable[[Query], Array]
    constants: Lipschitz
    index: NeighbourIndex

    @property
    def models(self) -> list[Model]:
        return [each.model for each in self.logged]

    @property
    def states(self) -> State:
        """At each logged row."""
        return _joined([each.states for each in self.logged])

    @property
    def has_ensemble(self) -> bool:
        return any(model.is_ensemble for model in self.models)

    @property
    def is_random(self) -> bool:
        return any(each.is_random for each in self.logged)

    def step(
        self, state: State, actions: Array, choices: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        """Each row is drawn from the expert chosen for it, and the others observe the result.

        An array of members is (N,), or (N, experts).
        """
        shape, parts = (len(self.logged), len(actions)), []
        members, groups = np.broadcast_to(np.transpose(member), shape), list(by_value(choices))
        for chosen, rows in groups:
            asked = [(state_of(state, k).take(rows), actions[rows]) for k in range(shape[0])]
            after, outcome = self.models[chosen].step(*asked[chosen], rng, members[chosen, rows])
            seen = map_leaves(lambda x, like: x.astype(like.dtype), outcome[0], state.observations)
            memories = (
                (after if k == chosen else model.observe(*asked[k], seen, members[k, rows])).memory
                for k, model in enumerate(self.models)
            )
            parts.append((seen, *outcome[1:], tuple(memories)))
        order = np.argsort(np.concatenate([rows for _, rows in groups]))
        *outcome_parts, memory = take(concatenate(parts), order)
        return State(outcome_parts[0], state.steps + 1, memory), Outcome(*outcome_parts)

    def imitating(self, rollouts: Rollouts) -> Transitions:
        """The mixture that made these rollouts, as one model of the log."""
        members = np.column_stack([each.members for each in self.logged])
        logged = Transitions(self.index.transitions.log, _Imitation(self, rollouts), members)
        logged.states = self.states
        logged.successors = _joined([each.successors for each in self.logged])
        return logged


def _joined(states: list[State]) -> State:
    return states[0]._replace(memory=tuple(state.memory for state in states))


class _Imitation(Model):
    """Takes the expert that the nearest row of some rollouts took."""

    def __init__(self, experts: Experts, rollouts: Rollouts) -> None:
        episodes, log, models = rollouts.trajectories, experts.index.transitions.log, experts.models
        counts = np.bincount(episodes.infos["expert"], minlength=len(models))
        take_after(self, models[counts.argmax()])
        self.is_fitted = any(model.is_fitted for model in models)
        self.own_error = max(model.own_error for model in models)
        # Values are regressed on the state of the busiest expert that has a memory.
        remembers = [bool(leaves(memory)) for memory in rollouts.states.memory]
        self._experts, self._viewer = experts, int(np.lexsort(np.array([counts, remembers]))[-1])
        some = some_rows(episodes.n_steps, _IMITATED_ROWS, log.rng("experts"))
        self._choices = episodes.infos["expert"][some]
        self._search = searcher(
            self._points(*take((episodes.observations, episodes.actions), some))
        )

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        places = np.zeros(len(actions), np.int64)
        if np.ptp(self._choices):
            places = self._search(self._points(state.observations, actions), 1)[1][:, 0]
        return self._experts.step(state, actions, self._choices[places], rng, member)

    def view(self, state: State) -> State:
        return self._experts.models[self._viewer].view(state_of(state, self._viewer))

    def layer[Layer: Model](self, kind: type[Layer]) -> Layer | None:
        return self._experts.models[self._viewer].layer(kind)

    def _points(self, observations: Batch, actions: Array) -> Array:
        encoder = self._experts.index.transitions.encoder
        return encoder.pairs(encoder.coordinates.encode(observations), actions).joined()


def fit_experts(
    log: FittedLog,
    models: Sequence[Any] | None,
    metric: Callable[..., Any] | None = None,
    true_model: Any = None,
    lipschitz: tuple[float, float] | None = None,
) -> Experts:
    """Fit the experts, and estimate whatever is not given.

    By default they are the best model of the whole log, and then the nearest logged transition.
    """
    fit = models_of(log).fit
    if models is not None:
        fitted = tuple(map(fit, models))
    elif log.shared(Transitions).coordinates.numeric.any():
        # Where numeric states recur, "auto" is a table, which would add nothing to "nearest".
        fitted = models_of(log).regression, fit("nearest")
    else:
        fitted = fit("auto"), fit("nearest")
    # A user's metric may have changed since the last call.
    index = log.shared(_index) if metric is None else log.borrow(_index_by, metric)
    experts = index.shared(_estimated, fitted)
    if lipschitz is not None:
        experts = replace(experts, constants=Lipschitz(*map(float, lipschitz)))
    if true_model is not None:
        experts = replace(experts, errors=TrueErrors(index, experts.models, fit(true_model)))
    return experts


def _index(log: FittedLog) -> NeighbourIndex:
    return _index_by(None, log)


def _index_by(metric: Callable[..., Any] | None, log: FittedLog) -> NeighbourIndex:
    return NeighbourIndex(log.shared(Transitions), make_metric(log, metric))


def _estimated(index: NeighbourIndex, experts: Sequence[Transitions]) -> Experts:
    def by_metric(expert: Transitions) -> Transitions:
        if type(index.metric) is Distance or not isinstance(expert.model, Nearest):
            return expert  # "nearest" measures in standard coordinates.
        return expert.of(NearestByMetric(index, expert.model))

    errors = EstimatedErrors(index, experts := list(map(by_metric, experts)))
    return Experts(experts, errors, errors.constants, index)


def best_on_replays(index: NeighbourIndex, experts: Sequence[Transitions]) -> int:
    """The expert with the least multi-step energy score, in the state times in the rewards.

    One that is listed later must be better by more than chance explains.
    """
    by_step, rewards = stretches(index.transitions), index.transitions.log.data.rewards
    if len(by_step[0]) < 2:
        return 0
    floors = _NEGLIGIBLE * np.array([index.metric.spread, np.abs(rewards).mean() or 1.0])
    scores = (
        np.array([_energy_scores(index.metric, by_step, expert) for expert in experts]) + floors
    )
    means = scores.mean(axis=1, keepdims=True)
    # Each stretch's part in the logarithm of the product.
    parts = (np.log(means) + scores / means).sum(axis=2)
    return rank(parts, standard_errors=_SIGNIFICANT, tolerance=_NEGLIGIBLE)[0]


def _energy_scores(metric: Distance, by_step: list[Array], expert: Transitions) -> Array:
    """(stretches, 2). Replay the logged actions twice, feeding draws back in, summing rewards."""
    rng, count = expert.log.rng("records"), len(by_step[0])
    states = [expert.states.take(by_step[0])] * 2
    earned, totals = np.zeros((3, count)), np.zeros((count, 2))
    for rows in by_step:
        running, outcomes = slice(len(rows)), []
        for replay, state in enumerate(states):
            after, outcome = expert.step(rows, rng, state.take(running))
            # Where a replay has ended and the episode has not, it goes on from the logged state.
            both = concatenate([after[:3], expert.successors.take(rows)[:3]])
            states[replay] = State(
                *take(both, np.arange(len(rows)) + len(rows) * outcome.terminated)
            )
            outcomes.append(outcome)
        outcomes.append(expert.outcomes(rows))
        earned[:, running] += [outcome.rewards for outcome in outcomes]
        summed = (x._replace(rewards=own[running]) for x, own in zip(outcomes, earned, strict=True))
        totals[running] += metric.energy_score(*summed)[0]
    return totals / len(by_step)
