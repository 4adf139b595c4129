"""Simulate the target in several models, choosing one of them at each step."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np

from gym_ope.batches import Array, some_rows
from gym_ope.dynamics.fitting import check_model
from gym_ope.dynamics.mixture.bound import return_bounds
from gym_ope.dynamics.mixture.experts import Experts, best_on_replays, fit_experts
from gym_ope.dynamics.mixture.planner import Greedy, Planner, SingleExpert
from gym_ope.dynamics.simulation import Rollouts, simulate, storable_steps
from gym_ope.evaluators.allowances import concluded
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.checker import checker_of
from gym_ope.evaluators.rollout import RolloutEstimate, chosen_model_evidence
from gym_ope.evaluators.valuations.base import Ready
from gym_ope.inference.conclusion import interval_of
from gym_ope.nuisance.problem import Problem

_MOST_STEPS = 200_000  # simulated, where there are more logged starts than that allows
_REPEATED_STEPS = 100_000  # simulated, where more rollouts from each start reduce the noise
_MOST_REPEATS = 40
_LARGEST_COUNT = 1_000_000
_FEWEST_STARTS = 32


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

    experts: Sequence[Any] | None = None
    metric: Callable[..., Any] | None = None
    true_model: Callable[..., Any] | None = None
    lipschitz: tuple[float, float] | None = None
    n_rollouts: int | None = None

    def __post_init__(self) -> None:
        if self.experts is not None:
            _check_experts(self.experts)
        for name, arguments in [("metric", "a, b"), ("true_model", "observations, actions")]:
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ValueError(f"{name}={value!r} cannot be called. Give f({arguments}).")
        pair = (0, 0) if self.lipschitz is None else self.lipschitz
        if np.shape(pair) != (2,) or not all(isinstance(x, Real) and 0 <= x < inf for x in pair):
            raise ValueError(
                f"lipschitz={self.lipschitz!r} is not a pair of constants. Give those of the "
                "transition and of the reward, each finite and at least 0."
            )
        if self.n_rollouts is not None:
            _check_count("n_rollouts", self.n_rollouts)

    def estimate(self, problem: Problem) -> MixtureEstimate:
        experts = fit_experts(
            problem.log, self.experts, self.metric, self.true_model, self.lipschitz
        )
        step = self.chooser(problem, experts)
        starts = self._starts(problem, experts, step.is_random)
        rollouts = simulate(problem, experts.states, step, starts, step.rng)
        rollouts = self.safeguarded(problem, experts, rollouts)
        return _mixture_estimate(problem, experts, rollouts, self.true_model is not None)

    @abstractmethod
    def chooser(self, problem: Problem, experts: Experts) -> Greedy:
        """The step function, which picks an expert for each running rollout."""

    def safeguarded(self, problem: Problem, experts: Experts, mixed: Rollouts) -> Rollouts:
        """The rollouts to report."""
        return mixed

    def _starts(self, problem: Problem, experts: Experts, is_random: bool) -> Array:
        data, rng = problem.data, problem.log.rng("starts")
        if self.n_rollouts is not None:
            return np.sort(np.resize(rng.permutation(len(data)), self.n_rollouts))
        length = np.sqrt(data.lengths.mean() * data.horizon)  # The target's may be longer.
        steps = min(
            _MOST_STEPS // (4 if experts.has_ensemble else 1),
            storable_steps(problem.log),
        )
        starts = some_rows(len(data), max(int(steps / length), _FEWEST_STARTS), rng)
        repeats = int(min(steps, _REPEATED_STEPS) / length / len(starts)) if is_random else 1
        return starts.repeat(np.clip(repeats, 1, _MOST_REPEATS))


@dataclass(frozen=True, kw_only=True)
class GreedyMoE(Mixture):
    """Simulate the target, at each step with the expert whose transition error is the least.

    Errors are estimated from held-out residuals and local Lipschitz constants. It needs no
    propensities, and assumes that observations are Markov.

    Args:
        experts: Models as `ModelRollout` takes them. By default, the regression or table that
            does best on held-out episodes, and "nearest".
        metric: The distance between two observations, or between the rows of two batches.
            By default it is Euclidean, in standard deviations.
        true_model: A model function that is used only to measure the experts' errors. The value
            is then the simulation's own, which `bound` is about, and the interval spans the
            corrected one.
        lipschitz: The constants (L_t, L_r) of the bound, if they are known.
        n_rollouts: By default one for each logged start, or more where rollouts are random.

    >>> import gymnasium as gym, gym_ope
    >>> env = gym.make("Navigation-v0")
    >>> data = gym_ope.collect(env, gym_ope.reference_policy(env, "behaviour"), 10, seed=0)
    >>> mixture = GreedyMoE(experts=[env.unwrapped.crude_model, "nearest"])
    >>> estimate = mixture.evaluate(data, gym_ope.reference_policy(env, "target"))
    >>> estimate.diagnostics["model_value"]  # before the correction; truly 141
    187.5
    """

    def chooser(self, problem: Problem, experts: Experts) -> Greedy:
        return Greedy(problem, experts)


@dataclass(frozen=True, kw_only=True)
class MCTSMoE(Mixture):
    """Simulate the target, with tree search for the experts that minimise the error bound

        sum_t gamma^t (L_r d(t) + e_r(t)),   where d(0) = 0 and d(t + 1) = L_t d(t) + e_t(t),

    of Gottesman et al. (2019). The assumptions and other arguments are those of `GreedyMoE`.

    Args:
        budget: The most iterations of each search. `len(experts) ** depth` finds the optimum.
        depth: How many steps each search looks ahead; None is to the horizon.
        switch_penalty: A factor on the estimated errors of every expert but the one that best
            replays held-out episodes. With 1, the search minimises the bound as it stands.

    >>> import gymnasium as gym, gym_ope
    >>> env = gym.make("Navigation-v0")
    >>> data = gym_ope.collect(env, gym_ope.reference_policy(env, "behaviour"), 10, seed=0)
    >>> mixture = MCTSMoE(experts=[env.unwrapped.crude_model, "nearest"])
    >>> estimate = mixture.evaluate(data, gym_ope.reference_policy(env, "target"))
    >>> estimate.diagnostics["model_value"]  # before the correction; truly 141
    123.0
    """

    budget: int = 32
    depth: int | None = 5
    switch_penalty: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count("budget", self.budget)
        if self.depth is not None:
            _check_count("depth", self.depth)
        if not isinstance(self.switch_penalty, Real) or not 1 <= self.switch_penalty < inf:
            raise ValueError(
                f"switch_penalty={self.switch_penalty!r} is no factor. Give 1 for none, or more."
            )

    @property
    def _trusts_the_bound(self) -> bool:
        return self.true_model is not None or self.switch_penalty == 1

    def chooser(self, problem: Problem, experts: Experts) -> Greedy:
        depth = self.depth or problem.data.horizon
        return Planner(problem, experts, self.penalties(experts), self.budget, depth)

    def safeguarded(self, problem: Problem, experts: Experts, mixed: Rollouts) -> Rollouts:
        """A small bound is not a small error. So where the log refutes the plan's value, any
        expert that comes nearer on its own takes the plan's place."""
        if self._trusts_the_bound:
            return mixed
        checked = checker_of(problem).evidence
        low, high = interval_of(checked)
        if low <= mixed.returns.mean() <= high:
            return mixed
        steps = (SingleExpert(problem, experts, expert) for expert in range(len(experts.models)))
        alone = [simulate(problem, experts.states, step, mixed.starts, step.rng) for step in steps]
        return min([mixed, *alone], key=lambda own: abs(own.returns.mean() - checked.value))

    def penalties(self, experts: Experts) -> Array:
        """The factor on each expert's errors in the search."""
        if self._trusts_the_bound:
            return np.ones(len(experts.models))
        best = best_on_replays(experts.index, experts.logged)
        # An ensemble's errors are calibrated wherever it is asked, so it needs no favour.
        is_best = (np.arange(len(experts.models)) == best) | experts.models[best].is_ensemble
        return np.where(is_best, 1.0, self.switch_penalty)


def _mixture_estimate(
    problem: Problem, experts: Experts, rollouts: Rollouts, is_study: bool
) -> MixtureEstimate:
    simulated, notes = rollouts.trajectories, rollouts.trajectories.infos
    errors = np.column_stack([notes["transition_error"], notes["reward_error"]])
    rewards = np.r_[problem.data.rewards, simulated.rewards, 0.0]
    span = float(max(np.ptp(problem.data.reward_range or rewards), errors[:, 1].max()))
    bounds = return_bounds(errors, simulated.offsets, experts.constants, problem.gamma, span)
    shares = np.bincount(notes["expert"], minlength=len(experts.models)) / simulated.n_steps
    names = tuple(expert.name for expert in experts.models)
    logged = experts.imitating(rollouts)
    evidence = chosen_model_evidence(problem, logged, rollouts, experts.logged).noting(
        method=", ".join(f"{share:.0%} {name}" for share, name in zip(shares, names, strict=True)),
        expert_shares=shares,
        lipschitz=experts.constants,
    )
    if is_study:
        value = evidence.diagnostics["model_value"]
        evidence = replace(evidence, value=value).adding(rivals={"corrected": evidence})
    return concluded(
        problem,
        evidence,
        MixtureEstimate,
        simulate=Ready(simulated),
        expert_names=names,
        bounds=bounds,
    )


def _check_experts(experts: Any) -> None:
    if not isinstance(experts, list | tuple) or not experts:
        raise ValueError(f'experts={experts!r} is no list of models. Try ["linear", "nearest"].')
    for expert in experts:
        check_model(expert)


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= _LARGEST_COUNT:
        raise ValueError(f"{name}={value!r} is not a whole number from 1 to {_LARGEST_COUNT:,}.")
