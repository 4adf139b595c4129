"""The value of simulated episodes: their mean, its correction, and how far they stray."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import inf
from typing import Any, Protocol

import numpy as np

from gym_ope.batches import Array, chunks, is_finite_space, some_rows
from gym_ope.data import Dataset
from gym_ope.dynamics.exogenous import Exogenous
from gym_ope.dynamics.extrapolation import Extrapolation
from gym_ope.dynamics.features import MOST_CHECKED
from gym_ope.dynamics.fitted import describe
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.history import History
from gym_ope.dynamics.residuals import Correction, Corrector, backed_up, state_values
from gym_ope.dynamics.simulation import Rollouts, act, explore, member_rollouts
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import multi_step_error
from gym_ope.evaluators.valuations.base import (
    Advantages,
    Bias,
    Summary,
    Valuation,
    unseen_starts,
    unseen_steps,
    usual_rollouts,
)
from gym_ope.evaluators.valuations.table import TableValuation, is_exact
from gym_ope.inference import Bound, Concern, Evidence
from gym_ope.inference.constants import ENSEMBLE_ERROR, NOTICEABLE_MASS, TOO_MUCH_MASS
from gym_ope.inference.evidence import (
    EXPLAINED,
    MODELLED,
    OUTSIDE,
    UNTRIED,
    deviations,
    typical_weight,
)
from gym_ope.inference.kernel import Control
from gym_ope.inference.ladder import LAGS, Residuals, by_episode
from gym_ope.inference.uncertainty import Pair, shift_across
from gym_ope.learners.cross_fitting import FOLDS
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import lacking_mass

_DECISIONS, _DRAWS = 60_000, 100_000  # logged rows that are looked ahead from, and draws in all
_ITEMS_UNCHECKED = Concern(
    "caution",
    "Among so many actions, few logged rows show the target's own choice, so the log can hardly "
    "check how an action suits a state. Describe them with `Auto(action_features=...)`.",
)
_ACTS_DIFFERENTLY = Concern(
    "caution",
    "The target acts differently on the model's images than on logged ones. "
    "Log the state behind the images if you can.",
)


class Simulation(Valuation):
    """Rollouts in the default model, or those that were run in another that is `logged`.

    A mixture names the `experts` that it is made of.
    """

    def __init__(
        self,
        problem: Problem,
        logged: Transitions | None = None,
        rollouts: Rollouts | None = None,
        experts: Sequence[Transitions] = (),
    ) -> None:
        super().__init__(problem)
        self.logged, self._given = logged or self.logged, rollouts
        self._experts = experts or [self.logged]

    def simulate(self, make: Callable[[Any], Rollouts]) -> Rollouts:
        return self._given if self._given and make is usual_rollouts else super().simulate(make)

    @cached_property
    def start_values(self) -> Array:
        values, (starts, means) = np.full(len(self.log.data), np.nan), self._rollouts.by_start()
        values[starts] = means
        return values

    def q(self, rows: Array, actions: Array) -> Array:
        """By one simulated step. Every call meets the same random numbers."""
        logged, values, parts = self.logged, self.summary.values, []
        assert values is not None
        draws, rng = int(np.clip(_DRAWS // len(rows), 1, 8)), self.log.rng("lookahead")
        for part in chunks(len(rows), 256):
            state = logged.states.take(rows[part])
            steps = (logged.model.step(state, actions[part], rng) for _ in range(draws))
            parts.append(sum(backed_up(logged, values, *step) for step in steps))
        return np.concatenate(parts) / draws

    def advantages(self) -> Advantages:
        logged, values, rows = self.logged, self.summary.values, some_decisions(self.log)
        assert values is not None
        wanted = self.problem.target.take(rows).sample(self.log.rng("advantages"))
        q, v = (self.q(rows, actions) for actions in (self.log.data.actions[rows], wanted))
        real = backed_up(logged, values, logged.successors.take(rows), logged.outcomes(rows))
        return Advantages(rows, v - q, real - q)

    def potential(self) -> Control:
        log, logged, cut = self.log, self.logged, np.zeros(len(self.log.data))
        at = partial(state_values, logged, self._correction.values)
        parts = logged.in_chunks(np.arange(log.data.n_steps))
        v = np.concatenate([at(logged.states.take(rows)) for rows in parts])
        if len(log.unfinished):
            cut[log.unfinished] = at(logged.successors.take(log.last_rows[log.unfinished]))
        return Control(v, v, cut)

    def bias(self) -> Bias:
        gaps = self._member_gaps
        likely = inf if gaps is None else float(np.sqrt(np.mean(gaps**2)))
        return Bias(
            self._correction.bias, self._correction.influence, 0.0 if self._is_narx else likely
        )

    def residuals(self) -> Residuals:
        return self._correction.residuals

    def allowing(self, evidence: Evidence, modelled: Array) -> Evidence:
        evidence, model = self._with_sampling(evidence, modelled), self.logged.model
        if not model.is_fitted:
            evidence = replace(evidence, limits=(-inf, inf)).adding(bounds={UNTRIED: Bound(0, 0)})
        elif is_exact(self.problem):
            bounds = self.problem.shared(TableValuation).bounds
            evidence = evidence.adding(bounds=bounds).noting(rollout_distance=bounds[OUTSIDE].mass)
        else:
            evidence = self._outside_the_data(evidence)
        history = model.layer(History)
        if history is not None and not history.is_clock:  # The step is not hidden.
            text = (
                "Observations hide something that matters, so the model was also given "
                f"{history.words}. The answer assumes that this is all that they hide; "
                "log the hidden variables if you can."
            )
            evidence = evidence.adding(Concern("caution", text))
        return evidence.noting(**self._description)

    def rescored(self, problem: Problem, metric: Metric) -> Simulation | None:
        return _Rescored(problem, self, metric) if self.logged.model.is_fitted else None

    @cached_property
    def summary(self) -> Summary:
        return super().summary._replace(values=self._correction.values)

    @property
    def _rollouts(self) -> Rollouts:
        return self.simulate(usual_rollouts)

    @property
    def _deviation(self) -> float:
        return float(self._rollouts.returns.std())

    @property
    def _own_error(self) -> float:
        return 1.0 if self._is_narx else self.logged.model.own_error

    @property
    def _is_narx(self) -> bool:
        """Whether it is a ridge on all the usual lags and averages. What the past still predicts
        is then its misfit, and the checks' few features are too coarse to correct it."""
        return self.logged.is_dense and not self.logged.model.is_ensemble

    @property
    def _description(self) -> dict[str, Any]:
        return describe(self.logged) if self._given is None else {}

    @property
    def _error(self) -> float:
        """The greatest on held-out episodes."""
        return max(max(multi_step_error(expert)) for expert in self._experts)

    @cached_property
    def _corrector(self) -> Corrector:
        rollouts, support = (self._rollouts, self.simulate(_explored)), models_of(self.log).support
        return Corrector(self.problem, self.logged, support, *rollouts)

    @cached_property
    def _correction(self) -> Correction:
        return self._corrector(self._rollouts.trajectories, self.simulate(_explored).trajectories)

    @cached_property
    def _extrapolation(self) -> Extrapolation:
        return Extrapolation(self.log, models_of(self.log).support, self._rollouts.trajectories)

    @cached_property
    def _member_gaps(self) -> Array | None:
        """How much more each member of an ensemble earns alone, from the same starts."""
        if not self.logged.model.is_ensemble:
            return None
        alone = self.simulate(_members_alone)
        usual = self.start_values[alone.starts].mean()
        return np.asarray(alone.returns.reshape(FOLDS, -1).mean(axis=1) - usual)

    def _with_sampling(self, evidence: Evidence, modelled: Array) -> Evidence:
        """With the doubts, tails and effective size of what the log and the rollouts sampled."""
        log, correction, returns = self.log, self._correction, self._rollouts.returns
        value, count = evidence.diagnostics["model_value"], len(log.data)
        n_starts = int(np.count_nonzero(~np.isnan(self.start_values)))
        replicates, doubts = {"rounding": np.array([1e-9 * value])}, {"items": correction.unchecked}
        if n_starts == 1 < count:
            replicates["one rollout"] = np.array([inf])
        if (gaps := self._member_gaps) is not None:
            doubts["ensemble"] = gaps * ENSEMBLE_ERROR / np.sqrt(len(gaps))
        if (replayed := self.logged.model.layer(Exogenous)) and not replayed.is_declared:
            doubts["replay"] = deviations(self._effects_on_replayed(), log.clusters)
            if np.linalg.norm(doubts["replay"]) > evidence.standard_error:
                evidence = evidence.adding(_may_move(replayed.names))
        evidence = evidence.adding(replicates=replicates, doubts=doubts)
        noise, weight = evidence.standard_error, typical_weight(correction.ratios)
        if (
            np.linalg.norm(correction.unchecked) > 2 * noise
            and log.knowledge.action_features is None
        ):
            evidence = evidence.adding(_ITEMS_UNCHECKED)
        relied = np.minimum(np.abs(correction.ratios) / (weight or 1), 1) * correction.residuals.own
        exactness, is_fitted = (
            max(1 - self._error / NOTICEABLE_MASS, 0),
            self.logged.model.is_fitted,
        )
        tails = {
            "starts": unseen_starts(log, value, modelled, n_starts, returns, is_fitted),
            "steps": unseen_steps(log, correction.ratios, relied, exactness),
        }
        # So many real episodes would have this standard error, or would weigh as much each.
        by_error = (self.spread / noise) ** 2 if self.spread and noise else inf
        return replace(
            evidence,
            size=min(count, max(by_error, 1 / (weight or inf))),
            grows_until=MOST_CHECKED / log.data.lengths.mean(),
            tails=tails,
            choices={"simulated": returns},
            by_episode={EXPLAINED: correction.explained, MODELLED: modelled},
        ).noting(rollouts=len(returns))

    def _effects_on_replayed(self) -> Array:
        """Each episode's part in the bias, if actions do move the replayed columns.

        To first order that is `sum_t shift_t u_t`, where u is what the rollouts along the episode's
        path earn over the next steps, less the part that its logged state predicts.
        """
        rollouts, logged, count = self._rollouts, self._correction.residuals, len(self.log.data)
        episodes = rollouts.trajectories
        starts, repeats = (
            rollouts.starts[episodes.episodes],
            np.bincount(rollouts.starts, None, count),
        )
        paid = np.zeros((count, 2 + max(episodes.steps.max(), logged.steps.max())))
        shares = self.log.discounts[episodes.steps] * episodes.rewards / repeats[starts]
        np.add.at(paid, (starts, 1 + episodes.steps), shares)
        totals, steps = paid.cumsum(axis=1), logged.steps
        totals = (totals - totals[repeats > 0].mean(axis=0)) * (repeats > 0)[:, None]
        ends = np.minimum(steps + LAGS, paid.shape[1] - 1)
        ahead = (totals[logged.episodes, ends] - totals[logged.episodes, steps])[:, None]
        terms = logged.shifts * (ahead - logged.fitted(ahead))[:, 0]
        return by_episode(terms * count / np.count_nonzero(repeats), logged.episodes, count)

    def _outside_the_data(self, evidence: Evidence) -> Evidence:
        """With bounds for the states and actions that a fitted model knows nothing of."""
        log, model, found = self.log, self.logged.model, self._extrapolation
        simulated, error = self._rollouts.trajectories, multi_step_error(self.logged).error
        limits, bound = _limits(log, simulated), found.bound(log, simulated.rewards, error)
        if model.is_ensemble:  # Its members' spread already shows a part of this.
            bound = bound.times(ENSEMBLE_ERROR)._replace(mass=bound.mass)
        # Rewards far beyond the log's may be a runaway model's, so it then bounds neither side.
        if inf in map(abs, limits) and bound.mass > NOTICEABLE_MASS:
            bound = Bound(inf, inf, bound.mass)
        untried = _untried_mass(self.problem, model.is_ensemble or self._is_narx)
        bounds = {OUTSIDE: bound, UNTRIED: Bound(0, 0, untried)}
        if model.is_drawn and (changed := self.problem.shared(redrawn_actions)):
            mass = float(1 - ((1 - changed) ** simulated.lengths).mean())
            bounds["images"] = Bound(*shift_across(limits, mass), mass)
            evidence = evidence.adding(*[_ACTS_DIFFERENTLY] * (mass > NOTICEABLE_MASS))
        places = np.bincount(self._rollouts.starts[found.chosen], found.masses, len(log.data))
        evidence = replace(evidence, limits=limits).adding(
            bounds=bounds, by_episode={OUTSIDE: places}
        )
        return evidence.noting(rollout_distance=found.distance)


class Metric(Protocol):
    """Another outcome of each step, as learned beside one model."""

    def rewards(self, logged: Transitions, rollouts: Rollouts) -> Array:
        """At each row of the rollouts."""

    def misses(self, logged: Transitions) -> Array:
        """Its held-out errors at the checked rows."""


class _Rescored(Simulation):
    """The `main` simulation's own rollouts and weights, with a metric in place of the reward."""

    def __init__(self, problem: Problem, main: Simulation, metric: Metric) -> None:
        super().__init__(problem, main.logged)
        self._main, self._metric = main, metric

    def simulate(self, make: Callable[[Any], Rollouts]) -> Rollouts:
        return self.shared(_Rescored._scored, make)

    def _scored(self, make: Callable[[Any], Rollouts]) -> Rollouts:
        rollouts = self._main.simulate(make)
        episodes = rollouts.trajectories
        scored = replace(episodes, rewards=self._metric.rewards(self.logged, rollouts))
        vars(scored).update(steps=episodes.steps, episodes=episodes.episodes)
        return rollouts._replace(trajectories=scored)

    @property
    def _description(self) -> dict[str, Any]:
        return {"method": f"dynamics: {self.logged.model.name}, as for the reward"}

    @property
    def _error(self) -> float:
        own = np.abs(self._metric.misses(self.logged)).mean() / (self.log.data.rewards.std() or 1)
        return max(super()._error, float(own))

    @cached_property
    def _correction(self) -> Correction:
        episodes = self._rollouts.trajectories, self.simulate(_explored).trajectories
        return self._main._corrector(*episodes, self._metric.misses(self.logged))

    @cached_property
    def _extrapolation(self) -> Extrapolation:
        return self._main._extrapolation


def _may_move(names: list[str]) -> Concern:
    return Concern(
        "caution",
        f"Actions do not seem to move {', '.join(names[:5])}{' and others' * (len(names) > 5)}, so "
        "their logged paths were replayed. Much of the interval allows for effects too small to "
        "see. If there are none, name those columns in `Auto(exogenous=...)`.",
    )


def _explored(valuation: Valuation) -> Rollouts:
    return explore(valuation.problem, valuation.logged)


def _members_alone(valuation: Valuation) -> Rollouts:
    starts = valuation.simulate(usual_rollouts).starts
    return member_rollouts(valuation.problem, valuation.logged, starts)


def some_decisions(log: FittedLog) -> Array:
    """The rows of as many whole episodes as are quick to look ahead from."""
    data = log.data
    count = max(int(_DECISIONS / data.lengths.mean()), 1)
    return np.flatnonzero(np.isin(data.episodes, some_rows(len(data), count, log.rng("decisions"))))


def _untried_mass(problem: Problem, is_smooth: bool) -> float:
    """Networks and NARX models are smooth in Box actions. So unusual ones count only as far as
    they are the rule."""
    chances = problem.untried_probability
    if is_smooth and chances is not None and not is_finite_space(problem.data.action_space):
        return min(float(chances.mean() / TOO_MUCH_MASS) ** 4, problem.untried_mass)
    return lacking_mass(problem)


def _limits(log: FittedLog, simulated: Dataset) -> Pair:
    """A side has no known bound where rewards well past the logged ones make part of the value."""
    (low, high), logged = log.returns.possible, log.data.rewards
    if log.data.reward_range is not None:
        return low, high
    margin, weights = TOO_MUCH_MASS * np.ptp(logged), log.discounts[simulated.steps]
    excesses = logged.min() - margin - simulated.rewards, simulated.rewards - logged.max() - margin
    noticeable = NOTICEABLE_MASS * (weights @ np.abs(simulated.rewards))
    below, above = (weights @ np.maximum(excess, 0) > noticeable for excess in excesses)
    return -inf if below else low, inf if above else high


def redrawn_actions(problem: Problem) -> float:
    """How much the target's actions change when it is shown images as a model draws them."""
    logged = problem.log.shared(Transitions)
    if not (coordinates := logged.coordinates).is_reduced:
        return 0.0
    rows = logged.rows[:: len(logged.rows) // 256 + 1]
    real = problem.logged_context.take(rows)
    drawn = replace(real, observations=coordinates.decode(coordinates.encode(real.observations)))
    actions = [act(problem, seen, problem.log.rng("drawn"))[0] for seen in (real, drawn)]
    first, second = (logged.encoder.pairs(rows, chosen).actions for chosen in actions)
    return float(np.minimum(np.abs(first - second).max(axis=1), 1.0).mean())
