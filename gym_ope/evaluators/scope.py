"""Shaping control variates for off-policy evaluation."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, leaves, stack, take
from gym_ope.errors import LogError
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.importance import WeightedEvaluator
from gym_ope.evaluators.weighted import scorer, weighted_evidence
from gym_ope.inference import Estimate, Evidence
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import FOLDS, Split
from gym_ope.nuisance.fitting import fit_values
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.shaping import (
    GivenShaper,
    LinearShaper,
    NeuralShaper,
    Phi,
    ScoreDesign,
    Shaper,
    StateFeatures,
    state_features,
)
from gym_ope.parallel import spread
from gym_ope.policies.randomness import seeded_globals

Fitter = Callable[[Problem], Callable[[Split], Control]]
_SPLITS_A_TASK = 8  # fixed, so that no sum depends on the number of workers
_SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


class Splits(NamedTuple):
    """Each split's value and error, and the sum of the control variates of held-out episodes."""

    values: tuple[float, ...]
    errors: tuple[float, ...]
    total: Control
    times_held: Array

    @property
    def variance(self) -> float:
        return float(np.mean(np.square(self.errors)))

    def plus(self, other: Splits) -> Splits:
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
    whole: FittedLog, policy: Any, fitter: Fitter, normalised: bool, held_out: Iterable[Array]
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


class Potential:
    """phi for the whole log. Call it on one observation or a batch; it is fitted on first use."""

    def __init__(self, problem: Problem, fit: Callable[[], Phi], on_state_values: bool) -> None:
        self._problem, self._fit, self._on_state_values = problem, fit, on_state_values

    @cached_property
    def _shaping(self) -> Phi:
        return self._fit()

    def __call__(self, observations: Any, step: int = 0) -> Any:
        data = self._problem.data
        batch = observations if isinstance(observations, dict | tuple) else np.asarray(observations)
        if np.ndim(leaves(batch)[0]) < leaves(data.observations)[0].ndim:
            return float(self(stack([observations], data.observation_space), step)[0])
        values = self._shaping(batch)
        if self._on_state_values and step < data.horizon:
            values = values + self._problem.values.state_values(batch, step)
        return values * (step < data.horizon)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SCOPEEstimate(Estimate):
    """Also the potential and, with `train_share`, the estimate from each split."""

    potential: Potential | None = None
    split_values: Array = field(default_factory=lambda: np.zeros(0))

    def split_quantile(self, share: float = 0.05) -> float:
        """The paper's lower bound. The splits share one log, so it is no confidence bound."""
        if len(self.split_values) == 0:
            raise ValueError("This estimate was cross-fitted. Set train_share and n_repeats.")
        return float(np.quantile(self.split_values, share))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the potential, which holds the log and the policy."""
        return {**super().__getstate__(), "potential": None}


@dataclass(frozen=True, kw_only=True)
class SCOPE(WeightedEvaluator[SCOPEEstimate]):
    """PDIS on shaped rewards: `phi(s_0) + sum_t gamma^t w_t (r_t + gamma phi(s_t+1) - phi(s_t))`.

    phi is 0 after the last step. Any phi leaves PDIS unbiased; this one is the fitted state value
    plus `beta . psi(s)`, with beta cross-fitted to minimise the variance of the score.

    Args:
        features: psi, from a batch of observations to a matrix. The default is one-hot or radial.
        potential: "linear", "neural", or your own phi: a function of a batch of observations, or
            an array over Discrete states. Your own is used as it is.
        baseline: Shrink phi towards the fitted state value, rather than towards 0. With "model" it
            is the value in `Auto`'s model, which may remember the past. That one is not
            cross-fitted, and gives no `potential` of the observation alone.
        doubly_robust: Shape the residuals of `DR`, rather than the rewards.
        train_share: The paper's Algorithm 1, in place of cross-fitting: fit on this share of the
            episodes and score the rest, `n_repeats` times. "search" picks the least variance.

    >>> import gym_ope
    >>> behaviour = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.3)
    >>> data = gym_ope.collect("SparseGrid-v0", behaviour, 500, seed=0)
    >>> target = gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=0.1)
    >>> estimate = SCOPE().evaluate(data, target, gamma=0.98)
    >>> round(estimate.value), estimate.potential(np.arange(12)).shape
    (45, (12,))
    """

    features: Callable[[Batch], Array] | None = None
    potential: Any = "linear"
    baseline: bool | Literal["model"] = True
    doubly_robust: bool = False
    n_folds: int = FOLDS
    train_share: float | Literal["search"] | None = None
    n_repeats: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.potential, str) and self.potential not in ("linear", "neural"):
            raise ValueError(
                f'potential={self.potential!r} is unknown. Give "linear", "neural" or a function.'
            )
        share = self.train_share
        if share not in (None, "search") and not (isinstance(share, float) and 0 < share < 1):
            raise ValueError(f'train_share={share!r} is not in (0, 1). Give a share, or "search".')
        if self.baseline not in (True, False, "model"):
            raise ValueError(f'baseline={self.baseline!r} is unknown. Give True, False or "model".')
        if self.baseline == "model" and (share is not None or not self._on_state_values):
            raise ValueError(
                'baseline="model" goes with a fitted potential on all the rewards. Leave out '
                "train_share, doubly_robust and your own potential."
            )
        if self.n_repeats < 1:
            raise ValueError(f"n_repeats={self.n_repeats} gives no split. Give at least 1.")

    def estimate(self, problem: Problem) -> SCOPEEstimate:
        shaper = self._shaper(problem)

        def fit_on_everything() -> Phi:
            scores = scorer(problem).scores(self._base(problem))
            return shaper.fit(scores, problem.log.everything.training[:, 0])

        potential = None
        if self.baseline != "model":
            potential = Potential(problem, fit_on_everything, self._on_state_values)
        if self.train_share is None:
            evidence = self._evidence_with(problem, self._cross_fitted(problem, shaper))
            return concluded(problem, evidence, SCOPEEstimate, potential=potential)
        tried = {
            share: repeated_splits(
                problem, self._fitter, share, self.n_repeats, normalised=self.weighted
            )
            for share in (_SHARES if isinstance(self.train_share, str) else [self.train_share])
        }
        share, best = min(tried.items(), key=lambda item: item[1].variance)
        evidence = best.evidence(problem, normalised=self.weighted).noting(
            train_share=share, variance_by_share={key: each.variance for key, each in tried.items()}
        )
        values = np.array(best.values)
        return concluded(problem, evidence, SCOPEEstimate, potential=potential, split_values=values)

    def control(self, problem: Problem) -> Control:
        return self._cross_fitted(problem, self._shaper(problem))

    def _cross_fitted(self, problem: Problem, shaper: Shaper) -> Control:
        return _shaped(problem, shaper, problem.log.folds(self.n_folds), self._base(problem))

    @property
    def _is_a_sum(self) -> bool:
        return super()._is_a_sum and self.train_share is None and self.baseline != "model"

    @property
    def _on_state_values(self) -> bool:
        return bool(self.baseline) and isinstance(self.potential, str) and not self.doubly_robust

    def _shaper(self, problem: Problem) -> Shaper:
        log, given = problem.log, self.potential
        design = ScoreDesign(log, problem.weights)
        if not isinstance(given, str):
            phi = given if callable(given) else lambda states: take(np.asarray(given), states)
            return GivenShaper(design, StateFeatures(log, phi))
        if given == "neural":
            inputs = self.features or log.encoder.encode
            return NeuralShaper(design, StateFeatures(log, inputs))
        one_se_rule = bool(self.baseline) or self.doubly_robust
        return LinearShaper(design, state_features(log, self.features), one_se_rule=one_se_rule)

    def _base(self, problem: Problem, split: Split | None = None) -> Control | None:
        """The control variate that the shaping is added to."""
        if not self._on_state_values and not self.doubly_robust:
            return None
        if self.baseline == "model":
            return checker_of(problem).valuation.potential()
        values = fit_values(problem, split) if split else problem.held_out_values(self.n_folds)
        control = values.control
        return control if self.doubly_robust else control._replace(q=control.v)

    def _fitter(self, problem: Problem) -> Callable[[Split], Control]:
        shaper = self._shaper(problem)
        return lambda split: _shaped(problem, shaper, split, self._base(problem, split))


def _shaped(problem: Problem, shaper: Shaper, split: Split, base: Control | None) -> Control:
    return shaper.control(scorer(problem).scores(base), split).plus(base)
