"""How well a method ranks a system's targets. Figures are shares of the spread: the best target's
value less the worst's."""

import time
from itertools import combinations

import numpy as np
from scipy.stats import spearmanr

import gym_ope
from benchmarks.corpus.narx import Narx
from benchmarks.corpus.system import System


def study(system: System, seed: int, evaluator=None, steps: int | None = None) -> dict[str, float]:
    """Those of `gym_ope.compare`, on one log.

    An interval covers if it comes within two standard errors of the true value. Of the pairs that
    are a quarter of the spread apart, `settled` and `wrong` are those whose gap excludes 0.
    """
    data, returns = system.log(seed, steps), system.returns()
    policies, start = system.policies(data.action_space), time.process_time()
    comparison = gym_ope.compare(data, policies, evaluator=evaluator, seed=seed)
    seconds, found = time.process_time() - start, [comparison[name] for name in policies]
    values, low, high = np.transpose([(each.value, *each.interval) for each in found])
    true, slack = returns.mean(axis=1), 2 * returns.std(axis=1) / np.sqrt(returns.shape[1])
    gaps = np.array(
        [
            comparison.difference(str(better), str(worse), simultaneous=False).interval
            for better, worse in combinations(np.argsort(-true), 2)
            if true[better] - true[worse] > np.ptp(true) / 4
        ]
    )
    return accuracy(values, true) | {
        "covered": np.mean((low <= true + slack) & (true - slack <= high)),
        "width": np.median(high - low) / np.ptp(true),
        "settled": np.mean(gaps[:, 0] > 0),
        "wrong": np.mean(gaps[:, 1] < 0),
        "seconds": seconds,
    }


def study_ridge(system: System, seed: int, steps: int | None = None) -> dict[str, float]:
    data, true = system.log(seed, steps), system.returns().mean(axis=1)
    policies, start = system.policies(data.action_space), time.process_time()
    values = np.array(list(map(Narx(data).value, policies.values())))
    return accuracy(values, true) | {"seconds": time.process_time() - start}


def accuracy(values: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """Mean absolute errors, of a value and of a difference between two targets."""
    errors = (values - true) / np.ptp(true)
    return {
        "error": np.abs(errors).mean(),
        "gain error": np.mean([abs(one - other) for one, other in combinations(errors, 2)]),
        "Spearman": spearmanr(values, true)[0] if np.ptp(values) else 0.0,
    }
