"""The way from a user's question to its estimate, which every evaluator shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.evaluators.allowances import checked_as_stated, concluded, of_the_log
from gym_ope.evaluators.fitted_behaviour import with_fitting_error
from gym_ope.evaluators.long_run import behaviour_in_the_long_run, in_blocks, in_the_long_run
from gym_ope.evaluators.streaming import mean_return
from gym_ope.inference import Estimate, Evidence
from gym_ope.inference.segments import ComparedSegments, Segments
from gym_ope.inference.weighted import Scorer
from gym_ope.nuisance.columns import segment_members
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import Ratios, weights_from
from gym_ope.nuisance.stream import Stream, open_log
from gym_ope.parallel import thrifty_threads, workers
from gym_ope.policies import Policy
from gym_ope.policies.randomness import seeded_globals


class Evaluator[Result: Estimate](ABC):
    """Subclass this and write `estimate`; `evaluate` adds the checks that hold for any method."""

    # Whether it takes a few long episodes for a task that never resets, without `average`.
    cuts_endless_logs: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def evaluate(
        self,
        data: Dataset | PathName,
        policy: Any,
        *,
        gamma: float = 1.0,
        seed: int | None = 0,
        n_jobs: int | None = None,
        reward: str | Callable[..., Any] | None = None,
        average: bool = False,
    ) -> Result:
        """Estimate the expected sum of `gamma**t * r_t` up to the log's horizon under `policy`.

        `policy` is anything that `as_policy` takes. The same seed gives the same result.
        `data` may be the path of a stored log. A large one is then read in pieces, and some
        evaluators use only a sample of it. `n_jobs` joblib workers share out those pieces, the
        folds and networks that are fitted, and `SCOPE`'s repeated splits.

        `reward` scores another outcome: a column, or a function of a DataFrame of the rows.
        `average` asks for the long-run reward per step of a task that never ends.
        """
        with workers(n_jobs):
            return evaluate_on(self, open_log(data, gamma, seed, reward, average), policy, average)

    def prepared(self, log: FittedLog) -> FittedLog:
        """The log with this evaluator's own settings for fitting."""
        return log

    def limits(self, problem: Problem) -> tuple[float, float]:
        """The range of possible returns, for an estimate that states its own uncertainties."""
        return problem.log.returns.possible

    def on_stream(self, stream: Stream, sample: Problem) -> Result:
        """For a log that is read in pieces. By default, the estimate from its `sample`."""
        return finished(self, sample, self.estimate(sample))

    @abstractmethod
    def estimate(self, problem: Problem) -> Result | Evidence:
        """The method's `Evidence`, or an `Estimate` that states its own uncertainties.

        The interval is then widened for actions that the behaviour never takes. An `Estimate` that
        knows better how much of them the target meets sets the diagnostic `untried_action_mass`.
        """


def evaluate_on[Result: Estimate](
    evaluator: Evaluator[Result], log: FittedLog | Stream, policy: Any, average: bool = False
) -> Result:
    """`evaluate` on an open log, which keeps what has been fitted for other policies."""
    if isinstance(log, FittedLog) and (average or log.is_endless):
        policy = Problem(log, policy).policy
        log = as_asked(evaluator, log, [policy], average)
    with closing(problem_on(evaluator, log, policy)) as problem:
        return replace(answer(evaluator, log, problem), starts=starts_of(log))


def as_asked(
    evaluator: Evaluator[Any], log: FittedLog, policies: Iterable[Policy], average: bool
) -> FittedLog:
    """A task that never resets is cut into blocks, for policies that read no clock."""
    timed = [each.description for each in policies if each.uses_step or each.uses_memory]
    if average and timed:
        raise ValueError(
            f"average=True needs policies that act on the observation alone, and {timed[0]} reads "
            "the step or a memory. Log what it reads as observations, or leave `average` out."
        )
    if average or (log.is_endless and evaluator.cuts_endless_logs and not timed):
        return log.shared(in_blocks, average)
    return log


def problem_on(evaluator: Evaluator[Any], log: FittedLog | Stream, policy: Any) -> Problem:
    with seeded_globals((sample := log.sample if isinstance(log, Stream) else log).seed):
        return Problem(evaluator.prepared(sample), policy)


def answer[Result: Estimate](
    evaluator: Evaluator[Result], log: FittedLog | Stream, problem: Problem
) -> Result:
    """`solve`, and then what a fitted behaviour or a task that never resets adds."""
    if isinstance(log, Stream):
        return _solve_stream(evaluator, log, problem)
    estimate = solve(evaluator, problem)
    if problem.fitted_behaviour is None and problem.log.span is None:
        return estimate
    with seeded_globals(log.seed), thrifty_threads():
        evidence = with_fitting_error(problem, estimate.as_evidence())
        if problem.log.span is not None:
            evidence = in_the_long_run(problem, evidence)
            estimate = replace(estimate, pessimistic_scores=None, floor=-np.inf)
    return estimate.with_evidence(evidence)


def solve[Result: Estimate](evaluator: Evaluator[Result], problem: Problem) -> Result:
    """`evaluate` on a problem, which keeps what has been fitted for other evaluators."""
    # The globals are seeded for functions that draw from them.
    with seeded_globals(problem.log.seed), thrifty_threads():
        return finished(evaluator, problem, evaluator.estimate(problem))


def _solve_stream[Result: Estimate](
    evaluator: Evaluator[Result], stream: Stream, sample: Problem
) -> Result:
    """The diagnostic `episodes_used` says what was read."""
    with seeded_globals(sample.log.seed), thrifty_threads():
        estimate = evaluator.on_stream(stream, sample)
    used = max(len(sample.data), 0 if estimate.influence is None else len(estimate.influence))
    if used < stream.whole.n_episodes:
        method = estimate.diagnostics.get("method", evaluator.name)
        note = f"{method}; on a random {used:,} of the log's {stream.whole.n_episodes:,} episodes"
        estimate = estimate.noting(method=note)
    return estimate.noting(episodes_used=used)


def finished[Result: Estimate](
    evaluator: Evaluator[Result], problem: Problem, found: Result | Evidence
) -> Result:
    """What an evaluator found, as an estimate that has passed the checks and says what it is of."""
    if isinstance(found, Evidence):
        found = cast(Result, concluded(problem, found))
    elif not found.is_concluded:
        found = checked_as_stated(problem, found, evaluator.limits(problem))
    return replace(
        found,
        evaluator=evaluator.name,
        policy=problem.policy.description,
        pessimistic_scores=problem.pessimistic_scores,
        floor=problem.log.returns.floor,
    )


def behaviour_estimate(log: FittedLog | Stream) -> Estimate:
    """The logged return. Episodes that go on also stand for those that were lost."""
    if isinstance(log, Stream) and log.adds_up:
        evidence = mean_return(log)
    else:
        evidence = _mean_return(log.sample if isinstance(log, Stream) else log)
    return Estimate.of(
        evidence, evaluator="mean return", policy="whatever made the log", starts=starts_of(log)
    )


def _mean_return(log: FittedLog) -> Evidence:
    ones = Ratios(np.zeros(log.data.n_steps))
    best, *rivals = (
        Scorer(weights_from(log, logs), log.data.rewards, log.gamma, log.returns).evidence(
            None, normalised=True
        )
        for logs in (ones.logs, *ones.alternatives(log))
    )
    evidence = of_the_log(log, best.adding(rivals={("ratios", k): x for k, x in enumerate(rivals)}))
    return evidence if log.span is None else behaviour_in_the_long_run(log, evidence)


@dataclass(frozen=True)
class LoggedStarts:
    data: Dataset

    def split(self, result: Any, by: Any) -> Any:
        kind = Segments if isinstance(result, Estimate) else ComparedSegments
        return kind(result, segment_members(self.data, by))


def starts_of(log: FittedLog | Stream) -> LoggedStarts | None:
    return LoggedStarts(log.given) if isinstance(log, FittedLog) and log.span is None else None
