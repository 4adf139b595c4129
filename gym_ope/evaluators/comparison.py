"""Rank several policies on one log."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.errors import PolicyError, blaming
from gym_ope.evaluators.auto import Auto
from gym_ope.evaluators.base import (
    Evaluator,
    answer,
    as_asked,
    behaviour_estimate,
    problem_on,
    starts_of,
)
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.metrics import Outcomes, rescored_logs
from gym_ope.evaluators.valuations.base import Summary
from gym_ope.inference import Estimate
from gym_ope.inference.comparison import BEHAVIOUR, Comparison
from gym_ope.inference.evidence import LOGGED
from gym_ope.inference.explanation import Explanation
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.stream import Stream, open_log
from gym_ope.parallel import count_workers, spread, thrifty_threads, workers
from gym_ope.policies import Policy
from gym_ope.policies.randomness import seeded_globals
from gym_ope.progress import track

_Estimates = dict[tuple[Hashable, str | None], Estimate]


def compare(
    data: Dataset | PathName,
    policies: Mapping[Any, Any] | Iterable[Any],
    *,
    gamma: float = 1.0,
    seed: int | None = 0,
    evaluator: Evaluator[Any] | None = None,
    n_jobs: int | None = None,
    reward: str | Callable[..., Any] | None = None,
    metrics: Any = (),
    average: bool = False,
) -> Comparison:
    """Estimate each policy's value, and rank them beside the policy that made the log.

    Each estimate is the one that `evaluator.evaluate` gives, but whatever depends on the log
    alone is fitted once.

    Args:
        data: A log, or its path. A large stored log is read in pieces.
        policies: A dict from names to anything that `as_policy` takes, or a list. In a list, a
            path is its own name, and other policies are named by position: "policy 0", ...
        evaluator: `Auto()` by default.
        n_jobs: Worker processes, as in joblib, for the folds, networks and policies. The results
            do not depend on it.
        reward: Another outcome to score, as in `evaluate`.
        average: Ask for the long-run reward per step, as in `evaluate`.
        metrics: Further outcomes, given as `reward` is, in a list or a dict by name. They share
            the reward's model and rollouts, and each has a `Comparison` in the result's `metrics`.

    >>> import gym_ope
    >>> def safe(epsilon):
    ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
    >>> data = gym_ope.collect("SparseGrid-v0", safe(0.5), 500, seed=0)
    >>> comparison = compare(data, {"careless": safe(0.6), "careful": safe(0.3)}, gamma=0.98)
    >>> comparison.best, comparison.difference("careful").interval[0] > 0
    ('careful', True)
    """
    evaluator, targets = chosen_evaluator(evaluator), {}
    with workers(n_jobs):
        log = open_log(data, gamma, seed, reward, whole=bool(average or metrics))
        given = (sample := log.sample if isinstance(log, Stream) else log).given
        for name, policy in named(policies).items():
            with blaming(name):
                targets[name] = Problem(sample, policy).policy
        if isinstance(log, FittedLog):
            log = sample = as_asked(evaluator, log, targets.values(), average)
        outcomes, streamed = Outcomes(rescored_logs(sample.given, metrics)), sample is not log
        run = Run(given, targets, gamma, seed, evaluator, data if streamed else None, sample, {})
        estimates = _score_all(log, outcomes, run)

        def comparison(metric: str | None, own: FittedLog | Stream, run: Run) -> Comparison:
            starts = starts_of(own)
            found = {name: replace(estimates[name, metric], starts=starts) for name in targets}
            return Comparison(found, behaviour_estimate(own), run)

        result = comparison(None, log, run)
        for metric, own in outcomes.logs(sample).items():
            result.metrics[metric] = comparison(metric, own, run._replace(log=own, kept={}))
    return result


class Run(NamedTuple):
    """What `compare` was given. Of a log that it `streamed` from a path, `data` is a sample.

    `log` and `kept` hold what was fitted and simulated, which later questions need not repeat.
    """

    data: Dataset
    policies: Mapping[Any, Policy]
    gamma: float
    seed: int | None
    evaluator: Evaluator[Any]
    streamed: Any
    log: FittedLog
    kept: dict[Any, Summary]

    @property
    def is_average(self) -> bool:
        return self.log.span is not None and self.log.span.discounts is None

    def problem(self, comparison: Comparison, name: Hashable) -> Problem:
        """A policy's again. Raises `PolicyError` if it has since come to act otherwise."""
        problem, before = (
            problem_on(self.evaluator, self.log, self.policies[name]),
            comparison[name],
        )
        _ = problem.target  # Only a policy that has been asked knows if it only samples.
        can_tell = self.streamed is None and not problem.policy.samples_only
        prints = before.evidence.choices.get(LOGGED) if can_tell and before.evidence else None
        if prints is not None and not np.array_equal(prints, problem.choices.prints):
            raise PolicyError(
                f"{name} has changed since it was compared, so it would not match its "
                "estimate. Compare again, and write the report before training further."
            )
        if name in self.kept:
            checker_of(problem).valuation.summary = self.kept[name]
        return problem

    def explain(
        self,
        comparison: Comparison,
        name: Hashable,
        problem: Problem | None = None,
        *,
        identifiable: bool = True,
    ) -> Explanation:
        from gym_ope.evaluators.explaining import explain

        with seeded_globals(self.log.seed), thrifty_threads():
            gain = comparison.gain_evidence(name), comparison.difference(name)
            return explain(
                problem or self.problem(comparison, name),
                name,
                *gain,
                identifiable,
            )

    def exhibits(
        self, comparison: Comparison, leader: Hashable, identifiable: bool
    ) -> dict[str, Any]:
        from gym_ope.evaluators.exhibits import exhibits

        with seeded_globals(self.log.seed), thrifty_threads():
            return exhibits(comparison, self, leader, identifiable)


def chosen_evaluator(evaluator: Evaluator[Any] | None) -> Evaluator[Any]:
    if evaluator is not None and not isinstance(evaluator, Evaluator):
        raise TypeError(
            f"evaluator={evaluator!r:.100} is not an evaluator. "
            "Give an instance, such as `gym_ope.evaluators.DR()`."
        )
    return Auto() if evaluator is None else evaluator


def _score_all(log: FittedLog | Stream, outcomes: Outcomes, run: Run) -> _Estimates:
    """The first policy fits what the others share. They then go to the workers with those fits."""
    score, listed = partial(_score, log, run.evaluator, outcomes), list(run.policies.items())
    # A stream's workers share out its pieces instead.
    if isinstance(log, Stream) or (count := min(count_workers(), len(listed) - 1)) < 2:
        return score(track(listed, "Policies"), run.kept)
    estimates = score(listed[:1], run.kept)
    shares = [listed[1 + first :: count] for first in range(count)]
    for _, found in zip(track(shares, "Workers"), spread(score, shares), strict=True):
        estimates |= found
    return estimates


def _score(
    log: FittedLog | Stream,
    evaluator: Evaluator[Any],
    outcomes: Outcomes,
    targets: Iterable[tuple[Hashable, Policy]],
    kept: dict[Any, Summary] | None = None,
) -> _Estimates:
    """Each policy's estimate of the reward, under None, and of each metric."""
    estimates: _Estimates = {}
    for name, policy in targets:
        with blaming(name), closing(problem_on(evaluator, log, policy)) as problem:
            estimates[name, None] = answer(evaluator, log, problem)
            with thrifty_threads():
                for metric, own in outcomes.problems(problem):
                    estimates[name, metric] = answer(evaluator, own.log, own)
            checker = checker_of(problem)
            if kept is not None and checker.has("valuation") and checker.valuation.has("summary"):
                kept[name] = checker.valuation.summary
    return estimates


def named(policies: Mapping[Any, Any] | Iterable[Any]) -> dict[Hashable, Any]:
    if isinstance(policies, str | np.ndarray) or not isinstance(policies, Iterable):
        raise PolicyError(
            "compare takes a dict from names to policies, or a list of them. "
            "For one policy, use `gym_ope.evaluate`."
        )
    if not isinstance(policies, Mapping):
        listed = list(policies)
        names = [
            fspath(policy) if isinstance(policy, str | PathLike) else f"policy {place}"
            for place, policy in enumerate(listed)
        ]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise PolicyError(f"{repeated[0]!r} is listed twice. Give each policy once.")
        policies = dict(zip(names, listed, strict=True))
    if not policies:
        raise PolicyError("There are no policies to compare. Give at least one.")
    if BEHAVIOUR in policies:
        raise PolicyError(f"The name {BEHAVIOUR!r} is that of the log's own policy. Use another.")
    return dict(policies)
