"""Rank several policies on one log."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from gym_ope.data import Dataset
from gym_ope.data.dataset import PathName
from gym_ope.errors import PolicyError
from gym_ope.evaluators.auto import Auto
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.streaming import mean_return, solve_log
from gym_ope.inference import Estimate
from gym_ope.inference.comparison import BEHAVIOUR, Comparison, Run
from gym_ope.inference.weighted import Scorer
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.ratios import weights_from
from gym_ope.nuisance.stream import Stream, open_log
from gym_ope.policies import Policy
from gym_ope.progress import track


def compare(
    data: Dataset | PathName,
    policies: Mapping[Any, Any] | Iterable[Any],
    *,
    gamma: float = 1.0,
    seed: int | None = 0,
    evaluator: Evaluator[Any] | None = None,
    n_jobs: int | None = None,
) -> Comparison:
    """Estimate each policy's value, and rank them beside the policy that made the log.

    Each estimate is the one that `evaluator.evaluate` gives, but whatever depends on the log
    alone is fitted once.

    Args:
        data: A log, or its path. A large stored log is read in pieces.
        policies: A dict from names to anything that `as_policy` takes, or a list. In a list, a
            path is its own name, and other policies are named by position: "policy 0", ...
        evaluator: `Auto()` by default.
        n_jobs: Worker processes, as in joblib. The results do not depend on it.

    >>> import gym_ope
    >>> def safe(epsilon):
    ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
    >>> data = gym_ope.collect("SparseGrid-v0", safe(0.5), 500, seed=0)
    >>> comparison = compare(data, {"careless": safe(0.6), "careful": safe(0.3)}, gamma=0.98)
    >>> comparison.best, comparison.difference("careful").interval[0] > 0
    ('careful', True)
    """
    log, evaluator = open_log(data, gamma, seed, n_jobs), chosen_evaluator(evaluator)
    # A stream shares out its pieces, and a log in memory its policies.
    sample, n_jobs = (log.sample, 1) if isinstance(log, Stream) else (log, n_jobs)
    targets = []
    for name, policy in _named(policies).items():
        with blaming(name):
            targets.append((name, Problem(sample, policy).policy))
    n_workers = min(effective_n_jobs(n_jobs), len(targets))
    if n_workers == 1:
        estimates = _score(log, evaluator, track(targets, "Policies"))
    else:
        score = partial(delayed(_score), sample.afresh(), evaluator)
        tasks = [score(targets[first::n_workers]) for first in range(n_workers)]
        shares = Parallel(n_workers, return_as="generator", max_nbytes=None)(tasks)
        estimates = {}
        for _, share in zip(track(tasks, "Workers"), shares, strict=True):
            estimates |= share
    streamed = None if sample is log else data
    run = Run(sample.data, dict(targets), gamma, seed, evaluator, streamed, sample)
    return Comparison({name: estimates[name] for name, _ in targets}, behaviour_estimate(log), run)


def chosen_evaluator(evaluator: Evaluator[Any] | None) -> Evaluator[Any]:
    if evaluator is not None and not isinstance(evaluator, Evaluator):
        raise TypeError(
            f"evaluator={evaluator!r:.100} is not an evaluator. "
            "Give an instance, such as `gym_ope.evaluators.DR()`."
        )
    return Auto() if evaluator is None else evaluator


def behaviour_estimate(log: Log | Stream) -> Estimate:
    """The logged return. Episodes that go on also stand for those that were cut off."""
    if isinstance(log, Stream):
        evidence = mean_return(log)
    else:
        weights = weights_from(log, np.zeros(log.data.n_steps))
        scorer = Scorer(weights, log.data.rewards, log.gamma, log.returns)
        evidence = scorer.evidence(None, normalised=True)
    return Estimate.of(evidence, evaluator="mean return", policy="whatever made the log")


def _score(
    log: Log | Stream, evaluator: Evaluator[Any], targets: Iterable[tuple[Hashable, Policy]]
) -> dict[Hashable, Estimate]:
    estimates = {}
    for name, policy in targets:
        with blaming(name):
            estimates[name] = solve_log(evaluator, log, policy)
    return estimates


def _named(policies: Mapping[Any, Any] | Iterable[Any]) -> dict[Hashable, Any]:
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


@contextmanager
def blaming(name: Hashable) -> Iterator[None]:
    """Put the policy's name before its errors."""
    try:
        yield
    except PolicyError as error:
        if not str(error).startswith(f"{name} is "):
            error.args = (f"{name}: {error}",)
        raise
