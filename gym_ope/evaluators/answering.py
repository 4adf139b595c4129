"""From a user's question to its estimate: what is done around every evaluator."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gym_ope.data import Dataset
from gym_ope.evaluators.auto import Auto
from gym_ope.evaluators.base import Evaluator, solve
from gym_ope.evaluators.checks import Result, of_the_log
from gym_ope.evaluators.decisions import with_fitting_error
from gym_ope.evaluators.long_run import behaviour_in_the_long_run, in_blocks, in_the_long_run
from gym_ope.evaluators.streaming import mean_return, solve_stream
from gym_ope.inference import Estimate, Evidence
from gym_ope.inference.segments import ComparedSegments, Segments
from gym_ope.inference.weighted import Scorer
from gym_ope.nuisance.columns import segment_members
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios, weights_from
from gym_ope.nuisance.stream import Stream
from gym_ope.policies import Policy
from gym_ope.policies.randomness import seeded_globals
from gym_ope.threads import thrifty_threads


@dataclass(frozen=True)
class LoggedStarts:
    data: Dataset

    def split(self, result: Any, by: Any) -> Any:
        kind = Segments if isinstance(result, Estimate) else ComparedSegments
        return kind(result, segment_members(self.data, by))


def starts_of(log: Log | Stream) -> LoggedStarts | None:
    return LoggedStarts(log.given) if isinstance(log, Log) and log.span is None else None


def evaluate_one(
    evaluator: Evaluator[Result], log: Log | Stream, policy: Any, average: bool
) -> Result:
    if isinstance(log, Log) and (average or log.is_endless):
        policy = Problem(log, policy).policy
        log = as_asked(evaluator, log, [policy], average)
    return replace(solve_log(evaluator, log, policy), starts=starts_of(log))


def as_asked(evaluator: Evaluator[Any], log: Log, policies: Iterable[Policy], average: bool) -> Log:
    """A task that never resets is cut into blocks, for policies that read no clock."""
    timed = [each.description for each in policies if each.uses_step or each.uses_memory]
    if average and timed:
        raise ValueError(
            f"average=True needs policies that act on the observation alone, and {timed[0]} reads "
            "the step or a memory. Log what it reads as observations, or leave `average` out."
        )
    if average or (log.is_endless and isinstance(evaluator, Auto) and not timed):
        return log.shared(in_blocks, average)
    return log


def solve_log(evaluator: Evaluator[Result], log: Log | Stream, policy: Any) -> Result:
    """`evaluate` on an open log, which keeps what has been fitted for other policies."""
    with closing(problem_on(evaluator, log, policy)) as problem:
        return answer(evaluator, log, problem)


def problem_on(evaluator: Evaluator[Any], log: Log | Stream, policy: Any) -> Problem:
    with seeded_globals((sample := log.sample if isinstance(log, Stream) else log).seed):
        return Problem(evaluator.prepared(sample), policy)


def answer(evaluator: Evaluator[Result], log: Log | Stream, problem: Problem) -> Result:
    if isinstance(log, Stream):
        return solve_stream(evaluator, log, problem)
    estimate = solve(evaluator, problem)
    if problem.fitted_behaviour is None and problem.log.span is None:
        return estimate
    with seeded_globals(log.seed), thrifty_threads():
        evidence = with_fitting_error(problem, estimate.as_evidence())
        if problem.log.span is not None:
            evidence = in_the_long_run(problem, evidence)
            estimate = replace(estimate, pessimistic_scores=None, floor=-np.inf)
    return estimate.with_evidence(evidence)


def behaviour_estimate(log: Log | Stream) -> Estimate:
    """The logged return. Episodes that go on also stand for those that were lost."""
    if isinstance(log, Stream) and log.adds_up:
        evidence = mean_return(log)
    else:
        evidence = _mean_return(log.sample if isinstance(log, Stream) else log)
    return Estimate.of(
        evidence, evaluator="mean return", policy="whatever made the log", starts=starts_of(log)
    )


def _mean_return(log: Log) -> Evidence:
    ones = Ratios(np.zeros(log.data.n_steps))
    best, *rivals = (
        Scorer(weights_from(log, logs), log.data.rewards, log.gamma, log.returns).evidence(
            None, normalised=True
        )
        for logs in (ones.logs, *ones.alternatives(log))
    )
    evidence = of_the_log(log, best.adding(rivals={("ratios", k): x for k, x in enumerate(rivals)}))
    return evidence if log.span is None else behaviour_in_the_long_run(log, evidence)
