"""The evaluators that the suite holds `Auto` against."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from gym_ope.evaluators import DR, IS, MAGIC, PDIS, SCOPE, Evaluator
from gym_ope.inference import Estimate, Uncertainty
from gym_ope.nuisance.fitting import fit_chosen_values
from gym_ope.nuisance.problem import Problem

WEIGHTED: dict[str, Evaluator[Any]] = {
    "WIS": IS(weighted=True),
    "PDIS": PDIS(),
    "weighted PDIS": PDIS(weighted=True),
    "weighted DR": DR(weighted=True),
    "SCOPE": SCOPE(),
    "weighted SCOPE": SCOPE(weighted=True),
    "MAGIC": MAGIC(),
}


@dataclass(frozen=True)
class ZeroFilledFQE(Evaluator[Estimate]):
    """Tabular FQE as it is usually written: an unseen pair is worth 0. It has no interval."""

    def estimate(self, problem: Problem) -> Estimate:
        data, table = problem.data, problem.log.table
        assert table is not None
        policy, pairs = problem.policy_table(0), table.row_pairs
        visits = np.maximum(np.bincount(pairs, minlength=policy.size), 1)
        following, values = table.next_states[table.row_codes], np.zeros(len(policy))
        for _ in range(data.horizon):
            targets = data.rewards + problem.gamma * np.r_[values, 0][following]
            q = np.bincount(pairs, targets, policy.size) / visits
            values = (policy * q.reshape(policy.shape)).sum(axis=1)
        value = float(values[table.states[data.offsets[:-1]]].mean())
        return Estimate(value=value, uncertainties=(Uncertainty(value, inf),))


@dataclass(frozen=True)
class NeuralFQE(Evaluator[Estimate]):
    """Neural FQE as it is usually written: `v_0`, with no correction and no interval."""

    def estimate(self, problem: Problem) -> Estimate:
        values = fit_chosen_values(problem, problem.log.everything, "neural")
        value = float(values.control.v[problem.data.offsets[:-1]].mean())
        return Estimate(value=value, uncertainties=(Uncertainty(value, inf),))
