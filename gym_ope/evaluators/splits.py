"""Fit a control variate on some episodes and score the rest, over many random splits."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.errors import LogError
from gym_ope.evaluators.weighted import weighted_evidence
from gym_ope.inference import Evidence
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import Split
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.problem import Problem
from gym_ope.parallel import spread
from gym_ope.policies.randomness import seeded_globals

Fitter = Callable[[Problem], Callable[[Split], Control]]
_SPLITS_A_TASK = 8  # fixed, so that no sum depends on the number of workers


class Splits(NamedTuple):
    """Each split's value and error, and the sum of the control variates of held-out episodes."""

    values: tuple[float, ...]
    errors: tuple[float, ...]
    total: Control
    times_held: Array

    @property
    def variance(self) -> float:
        return float(np.mean(np.square(self.errors)))

    def plus(self, other: "Splits") -> "Splits":
        return Splits(
            self.values + other.values,
            self.errors + other.errors,
            self.total.plus(other.total),
            self.times_held + other.times_held,
        )

    def evidence(self, problem: Problem, *, normalised: bool) -> Evidence:
        """Each episode's control variate is the mean over the splits that held it out."""
        mean = self.total.times(1 / np.maximum(self.times_held, 1), problem.data.episodes)
        return _on_units(problem, mean, self.times_held > 0, normalised)


def repeated_splits(
    problem: Problem, fitter: Fitter, share: float, count: int, *, normalised: bool
) -> Splits:
    """`count` splits that each train on this `share` of the episodes, or of the clusters."""
    log, rng, n_units = problem.log, problem.log.rng("splits"), problem.log.units.max() + 1
    size = max(round(share * n_units), 1)
    if size >= n_units:
        raise LogError(f"{n_units} episodes are too few to split. Leave train_share out.")
    groups = (
        [
            (rng.permutation(n_units) >= size)[log.units]
            for _ in range(count)[first : first + _SPLITS_A_TASK]
        ]
        for first in range(0, count, _SPLITS_A_TASK)
    )
    score = partial(_score, log.afresh(), problem.policy, fitter, normalised)
    return reduce(Splits.plus, (spread if count > _SPLITS_A_TASK else map)(score, groups))


def _score(
    whole: Log, policy: Any, fitter: Fitter, normalised: bool, held_out: Iterable[Array]
) -> Splits:
    def one(held: Array) -> Splits:
        control = fit(Split(~held[:, None], np.zeros(len(held), np.int64)))
        evidence = _on_units(problem, control, held, normalised)
        kept = control.times(held, log.data.episodes)
        return Splits((evidence.value,), (evidence.standard_error,), kept, 1 * held)

    log = whole.afresh()
    with seeded_globals(log.seed), closing(log), closing(Problem(log, policy)) as problem:
        fit = fitter(problem)
        return reduce(Splits.plus, map(one, held_out))


def _on_units(problem: Problem, control: Control, chosen: Array, normalised: bool) -> Evidence:
    rows = chosen[problem.data.episodes]
    part = Control(control.q[rows], control.v[rows], control.cut[chosen])
    return weighted_evidence(problem.restricted(chosen), part, normalised=normalised)
