"""A blend of estimates that trust the weights for different numbers of steps."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import nnls

from gym_ope.batches import Array
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.weighted import scorer, weighted_evidence
from gym_ope.inference import Estimate
from gym_ope.inference.conclusion import interval_of
from gym_ope.nuisance.problem import Problem

_LENGTHS = 10


@dataclass(frozen=True, kw_only=True)
class MAGIC(Evaluator[Estimate]):
    """The mix of j-step estimates with the least estimated squared error.

    `g_j = v_0 + sum_{t < j} gamma^t w_t (r_t + gamma v_{t+1} - q_t)` runs from the model (j = 0)
    to weighted `DR`. The mix x minimises `x' (Cov + b b') x`, where the bias b_j is g_j's distance
    from weighted DR's interval. The assumptions are weighted DR's, and the interval spans its.

    >>> import gym_ope
    >>> behaviour = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.7)
    >>> data = gym_ope.collect("SparseGrid-v0", behaviour, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> round(MAGIC().evaluate(data, target, gamma=0.98).value)
    45
    """

    def estimate(self, problem: Problem) -> Estimate:
        whole, control = scorer(problem), problem.held_out_values().control
        longest = int(problem.data.lengths.max())
        lengths = np.unique(np.r_[0, np.geomspace(1, longest, _LENGTHS).round()]).astype(int)
        parts = [replace(whole, steps=length).normalised(control) for length in lengths]
        values, influences = (np.array(column) for column in zip(*parts, strict=True))
        weighted = weighted_evidence(problem, control, normalised=True)
        biases = values - np.clip(values, *interval_of(weighted, 0.9))
        mix = least_error_mix(np.vstack([influences.T / len(problem.data), biases]))
        own = replace(
            weighted,
            value=float(mix @ values),
            influence=mix @ influences,
            tails={},
            rivals={"weighted DR": weighted},
        )
        blend = dict(zip(lengths.tolist(), mix.tolist(), strict=True))
        return concluded(problem, own.noting(blend=blend))


def least_error_mix(errors: Array) -> Array:
    """The x >= 0 with sum 1 that minimises `|errors @ x|`."""
    reduced = np.asarray(np.linalg.qr(errors, mode="r"))
    system = np.vstack([reduced / max(np.abs(reduced).max(), 1e-300), np.ones(errors.shape[1])])
    mix, _ = nnls(system, np.r_[np.zeros(len(reduced)), 1.0], maxiter=1000)
    return np.asarray(mix / mix.sum())
