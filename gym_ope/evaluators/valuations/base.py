"""What the checks see of a model's value, and the one way from that to evidence."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import hypot, inf, sqrt
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, leaves, some_rows, take
from gym_ope.data import Dataset
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.simulation import Rollouts, roll_out, storable_steps
from gym_ope.dynamics.transitions import Transitions
from gym_ope.fits import Fits
from gym_ope.inference import Evidence, ladder
from gym_ope.inference.constants import SHARED_ERROR, WEAK_CORRELATION
from gym_ope.inference.evidence import Tail, typical_weight
from gym_ope.inference.kernel import Control
from gym_ope.inference.uncertainty import Pair
from gym_ope.nuisance.fitting import table_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.tabular import is_tabular
from gym_ope.nuisance.values import Fitted, bellman_residuals

MOST_TESTED = 200_000  # rows of a table
_SHOWN_STEPS = 20_000


class Bias(NamedTuple):
    """The mean of the weighted Bellman residuals, each episode's part in its error, and how large
    a bias is `likely` on other grounds."""

    value: float
    influence: Array
    likely: float = inf


class Advantages(NamedTuple):
    """At some whole episodes' `rows`: `V(s) - Q(s, a)` for the logged action, and its residual."""

    rows: Array
    gaps: Array
    residuals: Array

    @classmethod
    def of(cls, log: FittedLog, values: Fitted) -> Advantages:
        q, v, _ = values.control
        return cls(np.arange(len(q)), v - q, bellman_residuals(log, values.control))


class Summary(NamedTuple):
    """What later questions need of a policy's rollouts. It is small enough to keep.

    `spreads` are the least and greatest factor by which the deviation of the `returns` may be off,
    and `values` the coefficients of a regression on them.
    """

    episodes: Dataset
    returns: Array
    spreads: Pair
    values: Array | None = None


class Valuation(Fits, ABC):
    """One model, one policy and one reward. Its value is `mean(start_values)`, and

        bias = E[sum_t gamma^t w_t (r_t + gamma V(s_t+1) - Q(s_t, a_t))]

    is what the log adds to that.
    """

    # Whether the spread of simulated returns is worth more than that of weighted ones.
    has_dynamics = True
    # A Q with which weighted `DR` is all that there is to do, as it is over one step.
    control: Fitted | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem, self.log = problem, problem.log

    @property
    @abstractmethod
    def start_values(self) -> Array:
        """V at the start of each logged episode; NaN where it was not worked out."""

    @abstractmethod
    def q(self, rows: Array, actions: Array) -> Array:
        """The values of any actions at these logged rows."""

    @abstractmethod
    def advantages(self) -> Advantages: ...

    @abstractmethod
    def bias(self) -> Bias: ...

    @abstractmethod
    def allowing(self, evidence: Evidence, modelled: Array) -> Evidence:
        """With what this kind of model cannot know. `modelled` is the starts' own influence."""

    def potential(self) -> Control:
        """V at the logged points, as the control variate that shapes rewards by it."""
        control = self.problem.held_out_values().control
        return control._replace(q=control.v)

    def residuals(self) -> ladder.Residuals | None:
        """For the tests of the past. None where they cannot be made."""
        return None

    @cached_property
    def evidence(self) -> Evidence:
        """The corrected value, before any check against whole-episode weights."""
        starts = self.start_values
        count, known = len(starts), ~np.isnan(starts)
        value = float(starts[known].mean())
        modelled = np.where(known, starts - value, 0.0) * count / known.sum()
        own = Evidence(
            value=value, influence=modelled, size=count, limits=self.log.returns.possible
        )
        own = own.in_clusters(self.log.clusters).noting(model_value=value)
        bias, influence, likely = self.bias()
        corrected = ladder.with_bias(own, bias, influence, self.spread, likely)
        return self._against_past(self.allowing(corrected, modelled))

    @property
    def spread(self) -> float:
        """The standard deviation of a return, with the target's and the behaviour's together."""
        logged, value = self.log.episode_returns, float(np.nanmean(self.start_values))
        gap = (value - logged.mean()) / 2 if len(logged) else 0.0
        return hypot(max(self._deviation, self.log.returns.deviation), gap)

    @cached_property
    def logged(self) -> Transitions:
        """The model that rollouts run in."""
        return models_of(self.log).default

    def simulate(self, make: Callable[[Any], Rollouts]) -> Rollouts:
        """`make(self)`, run once, and with this valuation's reward."""
        return self.shared(make)

    def in_model(self) -> Valuation:
        """The valuation whose model its rollouts run in."""
        return self

    def rescored(self, problem: Problem, metric: Any) -> Valuation | None:
        """For another reward, if what has been worked out for this one would spare any work."""
        return None

    def trajectories(self) -> Callable[[], Dataset | None]:
        """Gives some simulated episodes, which no later change to the policy can affect."""
        return Ready(self.summary.episodes)

    @cached_property
    def summary(self) -> Summary:
        rollouts = self.simulate(usual_rollouts)
        episodes, residuals = rollouts.trajectories, self.residuals()
        chosen = some_rows(len(episodes), count_shown(episodes, self.log), self.log.rng("shown"))
        spreads = (1.0, 1.0) if residuals is None else _spreads(residuals)
        return Summary(episodes[chosen], rollouts.returns, spreads)

    @property
    def _deviation(self) -> float:
        """Of the target's returns, where that is known."""
        return 0.0

    @property
    def _own_error(self) -> float:
        return 0.0

    def _tests(self, residuals: ladder.Residuals) -> tuple[list[float], int]:
        """Normal deviates, and the number of rows behind them."""
        return list(ladder.history_tests(residuals).values()), len(residuals.steps)

    def _against_past(self, evidence: Evidence) -> Evidence:
        """A model's own error lasts from step to step, so the past predicts a little of it."""
        if (residuals := self.residuals()) is None or not residuals.steps.any():
            return evidence
        statistics, n_rows = self._tests(residuals)
        if is_tabular(self.problem):
            statistics.append(_clustered_surprises(self.problem))
        margin = self._own_error * 2 * WEAK_CORRELATION * sqrt(n_rows)
        statistic = ladder.strongest([max(z - margin, 0.0) for z in statistics])
        scores = ladder.past_bias(residuals, len(self.log.data))
        tests = ladder.PastTests(statistic, n_rows, margin)
        return ladder.checked_against_past(evidence, scores, tests, self.spread).noting(
            history_evidence=statistic, history_dependence=min(statistic / sqrt(n_rows), 1.0)
        )


@dataclass(frozen=True)
class Ready:
    """Episodes that have been simulated already."""

    episodes: Dataset | None

    def __call__(self) -> Dataset | None:
        return self.episodes


NO_EPISODES = Ready(None)


def usual_rollouts(valuation: Valuation) -> Rollouts:
    return roll_out(valuation.problem, valuation.logged)


def count_shown(like: Dataset, log: FittedLog) -> int:
    """How many such episodes are enough to look at."""
    steps = min(_SHOWN_STEPS, storable_steps(log) // 16)
    return int(np.clip(steps / like.lengths.mean(), 20, 1000))


def _clustered_surprises(problem: Problem) -> float:
    """How plainly unusual next states cluster in episodes, as they do under a hidden trait."""
    values, rows = table_values(problem), slice(MOST_TESTED)
    pairs, outcomes = values.table.row_pairs[rows], values.table.row_codes[rows]
    steps, reached = problem.data.steps[rows], values.occupancy.ratio[rows] > 0
    visits = np.maximum(np.bincount(pairs), 1)

    def centred(series: Array) -> Array:
        return np.asarray(series - (np.bincount(pairs, series) / visits)[pairs])

    usualness = centred(np.sqrt(np.bincount(outcomes)[outcomes] / visits[pairs]))
    usualness *= reached & problem.log.step_masks[0][rows] & (np.abs(usualness) > 1e-9)
    products = usualness * centred(ladder.so_far(usualness, steps) / np.sqrt(np.maximum(steps, 1)))
    return max(float(products.sum()) / max(float(np.linalg.norm(products)), 1e-300), 0.0)


def _spreads(residuals: ladder.Residuals) -> Pair:
    """A model adds up independent noise, so residuals that run together widen the true returns."""
    terms = residuals.discounts * residuals.own
    sums = np.bincount(residuals.episodes, terms)
    dependence = np.sqrt((sums @ sums + 1e-300) / (terms @ terms + 1e-300))
    slack = SHARED_ERROR / 3 + 1 / np.sqrt(np.count_nonzero(sums) + 1)
    return min(dependence, 1.0) / (1 + slack), max(dependence, 1.0) * (1 + slack)


def unseen_starts(
    log: FittedLog,
    value: float,
    influence: Array,
    count: int,
    returns: Array,
    is_fitted: bool = True,
) -> Tail:
    """Where starts vary, one that the log lacks may give the least or the most of these `returns`.

    Where episodes can end, or all have the same return, a fitted model may also have missed
    that it gives any logged one.
    """
    data, first = log.data, leaves(take(log.data.observations, log.data.offsets[:-1]))
    are_alike = count == 1 or log.returns.deviation == 0
    varies = are_alike or any((leaf != leaf[0]).any() for leaf in first)
    if count == 1 or (is_fitted and (are_alike or data.terminated.any())):
        returns = np.r_[returns, log.returns.seen]
    return Tail.of(varies / count, (value - returns.min(), returns.max() - value), influence)


def unseen_steps(log: FittedLog, ratios: Array, residuals: Array, exactness: float = 0.0) -> Tail:
    """A step that the target relies on may err as much as any has, and pay what is declared.

    An exact model does not lean on the few rows nearest the target, but on all episodes alike.
    """
    (below, above), (low, high) = log.returns.unseen, log.returns.possible
    stakes = min(below - residuals.min(), high - low), min(above + residuals.max(), high - low)
    weight = typical_weight(ratios)
    return Tail.of(weight - exactness * max(weight - 1 / len(log.data), 0), stakes, ratios)
