"""Simulate the target in several models, choosing one of them at each step."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.rollout import RolloutEstimate, rollout_estimate
from gym_ope.models.dynamics import Rollouts, check_model, simulate
from gym_ope.models.mixture.bound import return_bounds
from gym_ope.models.mixture.panel import Panel, convene
from gym_ope.models.mixture.planner import Chooser, Planner, choose_greedily, mixed_step
from gym_ope.models.mixture.record import relative_records
from gym_ope.models.problem import Problem


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MixtureEstimate(RolloutEstimate):
    """A `RolloutEstimate` with the experts' names and each trajectory's return-error bound."""

    expert_names: tuple[str, ...]
    bounds: Array

    @property
    def experts(self) -> Array:
        """For each row of `trajectories`, the place in `expert_names` of the expert used."""
        return self.trajectories.infos["expert"]

    @property
    def bound(self) -> float:
        """The mean of `bounds`. It rests on the errors and constants used, unlike `interval`."""
        return float(self.bounds.mean())


@dataclass(frozen=True, kw_only=True)
class Mixture(Evaluator[MixtureEstimate]):
    """What the two mixtures share. A subclass says how the expert is chosen."""

    experts: Sequence[Any] = ("auto", "nearest")
    metric: Callable[..., Any] | None = None
    true_model: Callable[..., Any] | None = None
    lipschitz: tuple[float, float] | None = None
    n_rollouts: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.experts, str) or not isinstance(self.experts, Sequence):
            raise ValueError(f'experts={self.experts!r} is no list. Try ["linear", "nearest"].')
        if not self.experts:
            raise ValueError('experts is empty. Name some models, such as ["linear", "nearest"].')
        for expert in self.experts:
            check_model(expert)
        for name, arguments in [("metric", "a, b"), ("true_model", "observations, actions")]:
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ValueError(f"{name}={value!r} cannot be called. Give f({arguments}).")
        pair = (0, 0) if self.lipschitz is None else self.lipschitz
        if np.shape(pair) != (2,) or not all(isinstance(x, Real) and 0 <= x < inf for x in pair):
            raise ValueError(
                f"lipschitz={self.lipschitz!r} is not a pair of constants. Give those of the "
                "transition and of the reward, each finite and at least 0."
            )
        _check_count("n_rollouts", self.n_rollouts)

    def estimate(self, problem: Problem) -> MixtureEstimate:
        log, rng = problem.log, problem.log.rng("rollouts")
        panel = convene(log, self.experts, self.metric, self.true_model, self.lipschitz)
        step = partial(mixed_step, panel, self.chooser(problem, panel), rng)
        starts = np.arange(self.n_rollouts or len(problem.data)) % len(problem.data)
        return _mixture_estimate(problem, panel, simulate(problem, step, starts, rng))

    @abstractmethod
    def chooser(self, problem: Problem, panel: Panel) -> Chooser:
        """The rule that picks an expert for each running rollout."""


@dataclass(frozen=True, kw_only=True)
class GreedyMoE(Mixture):
    """At each step, use the expert whose transition error there is the smallest."""

    def chooser(self, problem: Problem, panel: Panel) -> Chooser:
        return choose_greedily


@dataclass(frozen=True, kw_only=True)
class MCTSMoE(Mixture):
    """At each step, search for the sequence of experts with the least return-error bound."""

    budget: int = 32
    depth: int | None = 5
    caution: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("budget", self.budget or 0)
        _check_count("depth", self.depth)
        if not isinstance(self.caution, Real) or not 1 <= self.caution < inf:
            raise ValueError(f"caution={self.caution!r} is no factor. Give 1 for none, or more.")

    def chooser(self, problem: Problem, panel: Panel) -> Chooser:
        handicaps = np.ones(len(panel.experts))
        if self.true_model is None and self.caution > 1:
            handicaps = np.minimum(relative_records(panel.atlas, panel.experts), self.caution)
        return Planner(problem, panel, handicaps, self.budget, self.depth or problem.data.horizon)


def _mixture_estimate(problem: Problem, panel: Panel, rollouts: Rollouts) -> MixtureEstimate:
    simulated, notes = rollouts.trajectories, rollouts.trajectories.infos
    errors = np.column_stack([notes["transition_error"], notes["reward_error"]])
    rewards = np.r_[problem.data.rewards, simulated.rewards, 0.0]
    span = max(np.ptp(problem.data.reward_range or rewards), errors[:, 1].max())
    bounds = return_bounds(errors, simulated.offsets, panel.constants, problem.gamma, span)
    shares = np.bincount(notes["expert"], minlength=len(panel.experts)) / simulated.n_steps
    names = tuple(expert.name for expert in panel.experts)
    used = [panel.experts[place] for place in np.argsort(-shares) if shares[place]]
    parts = vars(rollout_estimate(problem, rollouts, used))
    return MixtureEstimate(**parts, expert_names=names, bounds=bounds).noting(
        method=", ".join(f"{share:.0%} {name}" for share, name in zip(shares, names, strict=True)),
        expert_shares=shares,
        lipschitz=panel.constants,
    )


def _check_count(name: str, value: Any) -> None:
    if value is not None and (not isinstance(value, Integral) or value < 1):
        raise ValueError(f"{name}={value!r} is not a count. Give a whole number, 1 or more.")
