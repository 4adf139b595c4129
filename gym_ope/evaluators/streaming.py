"""Sums over a stored log, one piece at a time.

The evaluator first answers for a sample. The sums in its answer are then taken over every episode.
"""

from collections.abc import Callable
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.valuations.table import Solved, TableValuation, episode_scores
from gym_ope.evaluators.weighted import chance_of_any, untried_by_step
from gym_ope.inference import Bound, Evidence
from gym_ope.inference.evidence import UNTRIED
from gym_ope.inference.kernel import Control
from gym_ope.inference.weighted import Scorer
from gym_ope.inference.weights import Totals, Weights
from gym_ope.nuisance.counts import TransitionCounts, count_transitions, counted_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import weights_from
from gym_ope.nuisance.stream import LogSummary, Stream
from gym_ope.nuisance.tabular import is_tabular
from gym_ope.nuisance.values import Occupancy
from gym_ope.policies import Policy
from gym_ope.policies.randomness import seeded_globals


@dataclass(frozen=True)
class Weigher:
    """What a worker does with a piece in each pass. A control variate is fitted within it."""

    whole: LogSummary
    policy: Policy | None = None
    control: Callable[[Problem], Control | None] = lambda _: None
    whole_episode: bool = False

    def totals(self, log: FittedLog) -> Totals:
        return self._weights(log).totals(len(self.whole.log_censoring))

    def scores(self, totals: Totals, log: FittedLog) -> tuple[Array, Array, Array, Array]:
        """Normalised and plain scores, step sums, and this piece's share of the chance of an
        untried action: along the logged states, and then at each of the target's steps."""
        problem = None if self.policy is None else Problem(log, self.policy)
        scorer, control, untried = self.scorer(log, totals, problem), None, np.zeros(1)
        if problem is not None:
            logged = problem.untried_mass * len(log.data) / totals.n_episodes
            untried = np.r_[logged, untried_by_step(problem, scorer.weights)]
            with seeded_globals(log.seed), closing(problem):
                control = self.control(problem)
        normalised, step_sums = scorer.normalised_terms(control)
        return normalised, scorer.scores(control), step_sums, untried

    def means(self, totals: Totals, step_sums: Array, log: FittedLog) -> Array:
        return self.scorer(log, totals).mean_terms(step_sums)

    def scorer(self, log: FittedLog, totals: Totals, problem: Problem | None = None) -> Scorer:
        weights = self._weights(log, problem).within(totals, log.data.steps)
        return Scorer(weights, log.data.rewards, log.gamma, log.returns)

    def _weights(self, log: FittedLog, problem: Problem | None = None) -> Weights:
        # Episodes that were cut off are made up for across the whole log, and not in each piece.
        logs, uncensored = self.whole.log_censoring[log.data.steps], copy(log)
        uncensored.unfinished = np.zeros(0, np.int64)
        if self.policy is not None:
            logs += (problem or Problem(log, self.policy)).ratios.logs
        return weights_from(uncensored, logs, whole_episode=self.whole_episode)


def give_whole_table(stream: Stream, sample: Problem) -> None:
    """The table and weighted DR become the whole log's. Tests of the past stay the sample's."""
    if not (is_tabular(sample) and stream.adds_up):
        return
    checker = checker_of(sample)
    if (whole := _solved(stream, sample)) is not None:
        sample.shared(TableValuation).solved = whole
    if checker.weighted is not None and not sample.policy.samples_only:
        weigher = Weigher(stream.whole, sample.policy, lambda own: own.held_out_values().control)
        checker.weighted = weigh_all(stream, sample, weigher, checker.weighted, normalised=True)


def mean_return(stream: Stream) -> Evidence:
    """The self-normalised estimate with every ratio equal to 1."""
    return _in_passes(stream, Weigher(stream.whole), normalised=True)[0]


def weigh_all(
    stream: Stream, sample: Problem, weigher: Weigher, evidence: Evidence, normalised: bool
) -> Evidence:
    """The sample's `evidence` with the whole log's sums, if its weights are exact."""
    if not (stream.whole.has_propensities and stream.adds_up and sample.ratios.exact):
        return evidence
    summary, untried = _in_passes(stream, weigher, normalised=normalised)
    diagnostics = {**evidence.diagnostics, **summary.diagnostics}
    return summary.adding(bounds={UNTRIED: Bound(0, 0, untried)}, diagnostics=diagnostics)


def _in_passes(stream: Stream, weigher: Weigher, *, normalised: bool) -> tuple[Evidence, float]:
    """The evidence, and the chance of an untried action.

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
    evidence = scorer.summary(value, influence, None if normalised else plain)
    return evidence, max(float(untried[0]), chance_of_any(untried[1:]))


def _solved(stream: Stream, sample: Problem) -> Solved | None:
    """The whole log's table and its error, in two passes."""
    counts = count_transitions(stream)
    if counts is None or (values := counted_values(counts, sample)) is None:
        return None
    scores = np.empty((2, stream.whole.n_episodes))
    score = partial(_table_scores, counts, values.control.v, values.occupancy)
    for episodes, own in stream.each(score, "Scoring"):
        scores[:, episodes] = own
    return Solved(values, scores)


def _table_scores(
    counts: TransitionCounts, start_values: Array, occupancy: Occupancy, log: FittedLog
) -> Array:
    places = counts.places(log)
    by_row = Occupancy(*(part[places] for part in occupancy))
    return episode_scores(log.data, start_values[places[log.data.offsets[:-1]]], by_row)
