"""Run an evaluator on a stored log, one piece at a time.

The evaluator first answers for a sample. The sums in its answer are then taken over every episode.
"""

from collections.abc import Callable, Hashable
from contextlib import closing
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from math import sqrt
from typing import Any, TypeVar, cast

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.auto import Auto
from gym_ope.evaluators.base import Evaluator, Result
from gym_ope.evaluators.direct import weighted_check
from gym_ope.evaluators.fqe import FQE
from gym_ope.evaluators.table import tabular_estimate
from gym_ope.evaluators.weighted import WeightedEvaluator, chance_of_any, untried_by_step
from gym_ope.inference import Estimate
from gym_ope.inference.kernel import Control
from gym_ope.inference.uncertainty import error_of_mean
from gym_ope.inference.weighted import Scorer
from gym_ope.inference.weights import Totals, Weights
from gym_ope.models.digest import Digest, digest_of, digest_values
from gym_ope.models.log import Log
from gym_ope.models.problem import Problem, Scoring
from gym_ope.models.ratios import step_ratios, weights_from
from gym_ope.models.stream import Stream, Whole
from gym_ope.models.support import untried_mass
from gym_ope.models.tabular import is_tabular
from gym_ope.models.values import Occupancy
from gym_ope.policies import Policy
from gym_ope.policies.randomness import seeded_globals

Shared = TypeVar("Shared")


def solve_stream(evaluator: Evaluator[Result], stream: Stream, policy: Any) -> Result:
    """`Evaluator.solve` for a stream. The diagnostic `episodes_used` says what was read."""
    problem = Problem(stream.sample, policy)
    with seeded_globals(problem.log.seed):
        if isinstance(evaluator, WeightedEvaluator):
            estimate = _weighted(stream, problem, evaluator.estimate)
        elif evaluator in (Auto(), FQE()) and is_tabular(problem):
            problem = _TableProblem(stream, problem.policy)
            estimate = evaluator.estimate(problem)
        else:
            estimate = evaluator.estimate(problem)
    if "episodes_used" not in estimate.diagnostics:
        used, method = len(problem.data), estimate.diagnostics.get("method", evaluator.name)
        note = f"{method}; on a random {used:,} of the log's {stream.whole.n_episodes:,} episodes"
        estimate = estimate.noting(episodes_used=used, method=note)
    with closing(problem):
        return evaluator.checked(problem, estimate)


class _TableProblem(Problem):
    """A sample whose table, and the weighted estimate that checks it, are the whole log's."""

    def __init__(self, stream: Stream, policy: Policy) -> None:
        super().__init__(stream.sample, policy)
        self._stream = stream

    def shared(self, make: Callable[..., Shared], *arguments: Hashable) -> Shared:
        if make is tabular_estimate:
            return cast(Shared, self._table)
        return (
            cast(Shared, self._check)
            if make is weighted_check
            else super().shared(make, *arguments)
        )

    @cached_property
    def _table(self) -> Estimate:
        return _tabular(self._stream, self)

    @cached_property
    def _check(self) -> Estimate | None:
        if self.policy.samples_only:
            return weighted_check(self)
        return _weighted(self._stream, self, cast(Callable[[Problem], Estimate], weighted_check))


def mean_return(stream: Stream) -> Estimate:
    """The self-normalised estimate with every ratio equal to 1."""
    return _in_passes(stream, _Weigher(stream.whole), normalised=True)[0]


def _weighted(stream: Stream, sample: Problem, method: Callable[[Problem], Result]) -> Result:
    """`method` on the whole log, if it is a choice of exact weights and a control variate."""
    sample.scoring = None
    estimate, whole = method(sample), stream.whole
    scoring = cast(Scoring | None, sample.scoring)
    if scoring is None or not whole.has_propensities or not sample.shared(step_ratios).exact:
        return estimate
    fit = None if scoring.control is None else method
    weigher = _Weigher(whole, sample.policy, scoring.whole_episode, fit)
    summary, untried = _in_passes(stream, weigher, normalised=scoring.normalised)
    return replace(estimate, **vars(summary)).noting(
        **{**estimate.diagnostics, **summary.diagnostics, "untried_action_mass": untried},
        episodes_used=whole.n_episodes,
    )


def _in_passes(stream: Stream, weigher: "_Weigher", *, normalised: bool) -> tuple[Estimate, float]:
    """The estimate, and the chance of an untried action.

    The passes find each step's total weight, the episodes' scores, and their influences.
    """
    totals = reduce(Totals.plus, (each for _, each in stream.each(weigher.totals, "Weighing")))
    influence, plain = np.empty(totals.n_episodes), np.empty(totals.n_episodes)
    step_sums, untried = np.zeros(totals.logs.shape[1]), np.zeros(1 + totals.logs.shape[1])
    for episodes, result in stream.each(partial(weigher.scores, totals), "Scoring"):
        influence[episodes], plain[episodes] = result[:2]
        step_sums, untried = step_sums + result[2], untried + result[3]
    value = float(influence.mean())
    for episodes, means in stream.each(partial(weigher.means, totals, step_sums), "Centring"):
        influence[episodes] -= means
    influence -= influence.mean()
    scorer = weigher.scorer(stream.sample, totals)
    estimate = scorer.summary(value, influence, None if normalised else plain)
    return estimate, max(float(untried[0]), chance_of_any(untried[1:]))


@dataclass(frozen=True)
class _Weigher:
    """What a worker does with a piece in each pass. `fit` cross-fits its control variate."""

    whole: Whole
    policy: Policy | None = None
    whole_episode: bool = False
    fit: Callable[[Problem], Estimate] | None = None

    def totals(self, log: Log) -> Totals:
        return self._weights(log).totals(len(self.whole.log_censoring))

    def scores(self, totals: Totals, log: Log) -> tuple[Array, Array, Array, Array]:
        """Normalised and plain scores, step sums, and this piece's share of the chance of an
        untried action: along the logged states, and then at each of the target's steps."""
        problem = None if self.policy is None else Problem(log, self.policy)
        scorer, control, untried = self.scorer(log, totals, problem), None, np.zeros(1)
        if problem is not None:
            logged = problem.shared(untried_mass) * len(log.data) / totals.n_episodes
            untried = np.r_[logged, untried_by_step(problem, scorer.weights)]
            control = self._control(problem)
        normalised, step_sums = scorer.normalised_terms(control)
        return normalised, scorer.scores(control), step_sums, untried

    def means(self, totals: Totals, step_sums: Array, log: Log) -> Array:
        return self.scorer(log, totals).mean_terms(step_sums)

    def scorer(self, log: Log, totals: Totals, problem: Problem | None = None) -> Scorer:
        weights = self._weights(log, problem).within(totals, log.data.steps)
        return Scorer(weights, log.data.rewards, log.gamma, log.returns)

    def _control(self, problem: Problem) -> Control | None:
        if self.fit is not None:
            with seeded_globals(problem.log.seed), closing(problem):
                self.fit(problem)
        return None if problem.scoring is None else problem.scoring.control

    def _weights(self, log: Log, problem: Problem | None = None) -> Weights:
        # Episodes that were cut off are made up for across the whole log, and not in each piece.
        logs, uncensored = self.whole.log_censoring[log.data.steps], copy(log)
        uncensored.unfinished = np.zeros(0, np.int64)
        if self.policy is not None:
            logs += (problem or Problem(log, self.policy)).shared(step_ratios).logs
        return weights_from(uncensored, logs, whole_episode=self.whole_episode)


def _tabular(stream: Stream, sample: Problem) -> Estimate:
    """The whole log's table and sampling error, in two passes.

    The allowance for what is scarce or unseen stays that of the sample, which has seen less.
    """
    estimate, digest = tabular_estimate(sample), digest_of(stream)
    if digest is None or (values := digest_values(digest, sample)) is None:
        return estimate
    n_episodes, (visits, starts, _) = stream.whole.n_episodes, digest.sums
    ratio, value = values.occupancy.ratio, float(starts @ values.control.v / n_episodes)
    influence = np.empty(n_episodes)
    score = partial(_table_scores, digest, values.control.v, values.occupancy)
    for episodes, scores in stream.each(score, "Scoring"):
        influence[episodes] = scores - value
    (own,), sampled = estimate.uncertainties, error_of_mean(cast(Array, estimate.influence))
    scarce = own.standard_error**2 - sampled**2 if sampled < own.standard_error else 0.0
    error = sqrt(error_of_mean(influence) ** 2 + scarce)
    uncertainty = replace(own, centre=value, standard_error=error)
    size = n_episodes * min(float(visits @ ratio / max(visits @ ratio**2, 1e-300)), 1.0)
    return replace(estimate, value=value, uncertainties=(uncertainty,), influence=influence).noting(
        effective_sample_size=size, episodes_used=n_episodes
    )


def _table_scores(digest: Digest, start_values: Array, occupancy: Occupancy, log: Log) -> Array:
    places, starts = digest.places(log), log.data.offsets[:-1]
    residuals = Occupancy(*(part[places] for part in occupancy)).residuals(log.data.rewards)
    return np.asarray(start_values[places[starts]] + np.add.reduceat(residuals, starts))
