"""How to log next, and how much, so that a comparison is settled soonest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from math import ceil, inf
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.optimize import minimize

from gym_ope.batches import Array, some_rows
from gym_ope.data import Dataset
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.simulation import sampling, simulate
from gym_ope.errors import PolicyError, printable
from gym_ope.evaluators.base import Evaluator
from gym_ope.evaluators.comparison import Run, compare, named
from gym_ope.inference.comparison import BEHAVIOUR, Comparison
from gym_ope.inference.evidence import Verdict
from gym_ope.inference.joint import Difference
from gym_ope.nuisance.behaviour_policy import behaviour_policy
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Categorical, Policy, as_policy, replay
from gym_ope.policies.blend import Blend
from gym_ope.policies.randomness import seeded_globals

USUAL = "usual"
_MOST_STEPS, _REPEATED_STEPS = 150_000, 30_000  # simulated in one trial, and in all at one size
_LEAST_SHARE = 0.01
_SETTLING = 1.4  # a width, as a multiple of a difference, that shows its sign 4 times in 5
_ROUNDS = 4
_TABLE_TRIALS = 5  # for each of a regression, which costs far more


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LoggingPlan:
    """Log `episodes` more with `policy`, add them to the log, and compare `policies` again.

    Attributes:
        width: The promised width of the widest 95% interval for a difference.
        current_width: The same today.
        gain: What logging gains on the behaviour in an episode, which is negative for a loss.
        verdict, reason: Whether to believe the number of episodes, and why.
    """

    policy: Blend
    policies: Mapping[Any, Policy]
    episodes: int
    width: float
    current_width: float
    gain: Difference
    verdict: Verdict
    reason: str

    def __repr__(self) -> str:
        lines = [
            f"Log {self.episodes:,} more episodes with: {self.policy.description}",
            f"  width of a difference: {self.width:.3g}, from {self.current_width:.3g} now",
            f"  gain on the behaviour while logging: {self.gain!r} an episode",
            f"  {self.verdict}: {self.reason}",
        ]
        return "\n".join(map(printable, lines))


def plan_logging(
    data: Dataset,
    policies: Mapping[Any, Any] | Iterable[Any],
    *,
    width: float | None = None,
    max_loss: float = inf,
    gamma: float = 1.0,
    seed: int | None = 0,
    evaluator: Evaluator[Any] | None = None,
) -> LoggingPlan:
    """A logging policy that narrows the policies' differences fastest, and the episodes it needs.

    It blends the policies and the fitted behaviour, in the shares that minimise the sum over pairs
    of `E[sum_a (pi(a | s) - pi'(a | s))^2 / logging(a | s)]`. The episodes are counted by
    simulating that logging in the log's model, and comparing again. A lone policy is compared
    with the fitted behaviour, under the name "usual".

    Args:
        width: Of the widest 95% interval for a difference. By default, it is that which would
            settle the two leading policies if their estimates hold.
        max_loss: How much less than the behaviour logging may earn in an episode.

    >>> import gym_ope
    >>> def safe(epsilon):
    ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
    >>> data = gym_ope.collect("SparseGrid-v0", safe(0.2), 200, seed=0)
    >>> plan = plan_logging(data, {"a": safe(0.2), "b": safe(0.3)}, width=0.5, gamma=0.98)
    >>> plan.episodes > 0, plan.current_width > plan.width
    (True, True)
    """
    if width is not None and not (isinstance(width, Real) and 0 < width < inf):
        raise ValueError(
            f"width={width!r} is not a positive number. Give it in units of the return."
        )
    if not (isinstance(max_loss, Real) and max_loss >= 0):
        raise ValueError(f"max_loss={max_loss!r} is negative or no number. Give 0 to lose nothing.")
    planner = _Planner(data, named(policies), gamma, seed, evaluator)
    with seeded_globals(planner.log.seed):
        return planner.plan(width, float(max_loss))


class _Planner:
    def __init__(
        self,
        data: Dataset,
        policies: dict[Any, Any],
        gamma: float,
        seed: int | None,
        evaluator: Any,
    ) -> None:
        self._data, self._options = data, {"gamma": gamma, "seed": seed, "evaluator": evaluator}
        usual, self._name = behaviour_policy(data, seed=seed), USUAL + "*" * (USUAL in policies)
        self.now = self._compare(
            data, policies if len(policies) > 1 else {**policies, self._name: usual}
        )
        assert isinstance(self.now.run, Run)
        self._run, self.log = self.now.run, self.now.run.log
        if self.log.span is not None:
            raise ValueError(
                "plan_logging counts episodes, and this log is a few endless ones. Log episodes."
            )
        self._models = models_of(self._run.evaluator.prepared(self.log))
        self._parts = {**self._run.policies, self._name: usual}
        if isinstance(data.action_space, spaces.Box):  # Logged actions need a density.
            noise = usual.deviation.reshape(data.action_space.shape) / 2
            for name, policy in self._parts.items():
                if not Problem(self.log, policy).target.has_density and not policy.samples_only:
                    self._parts[name] = as_policy(policy, noise=noise)
        if sampled := [name for name, policy in self._parts.items() if policy.samples_only]:
            raise PolicyError(
                f"{sampled[0]} can only be sampled, so logging with it would give no propensities. "
                "Return its probabilities, or its greedy action."
            )

    def plan(self, width: float | None, max_loss: float) -> LoggingPlan:
        current, data = self._widest(self.now), self._data
        width = width or _SETTLING * self.now.difference(*self.now.ranking[:2]).value
        if not width:
            raise ValueError("The two leading policies have the same estimate. Give a `width`.")
        most = max(int(_MOST_STEPS / data.lengths.mean()), 100)
        count = int(np.clip(len(data) * (min(current / width, 3) ** 2 - 1) / 4, 30, most))
        shares, trials = self._shares(count, max_loss), []
        is_lasting = data.horizon > 1 and not any(p.uses_memory for p in self._parts.values())
        for switch in (1.0, 1 / (4 * data.lengths.mean()))[: 1 + is_lasting]:
            policy, gain = self._within_loss(shares, switch, max_loss)
            trials.append(
                (self._width_after(policy, count) if current > width else 0.0, policy, gain)
            )
        reached, policy, gain = min(trials, key=lambda trial: trial[0])

        verdict: Verdict = "reliable"
        reason, needed, points = "The log already has this width.", 0.0, [(count, reached)]
        for _ in range(_ROUNDS if current > width else 0):
            needed = _needed(points, current, width)
            if abs(np.log(points[-1][1] / width)) < 0.08 or min(needed, most) == points[-1][0]:
                break
            count = ceil(np.clip(needed, count / 8, min(8 * count, most)))
            points.append((count, self._width_after(policy, count)))
        if current > width:
            needed, reason = (
                _needed(points, current, width),
                "Simulated logging reached this width.",
            )
            if points[-1][1] > 1.25 * width:
                verdict = "caution" if points[-1][1] < current / 1.25 else "unsupported"
                reason = (
                    f"Simulated logging reached a width of {points[-1][1]:.3g} with {count:,} "
                    "episodes, and the rest is extrapolated. Log some, and plan again."
                )
            elif any(estimate.verdict == "unsupported" for estimate in self.now.values()):
                verdict = "caution"
                reason = (
                    "The log does not yet show where a policy goes, so the episodes and the loss "
                    "rest on the model's guess. Log a part of them, and plan again."
                )
        # Where the model has only a guess, real episodes will bring news that simulated ones lack.
        needed *= 1 + min(
            max(each.diagnostics.get("mass_outside_data", 0) for each in self.now.values()), 1
        )
        return LoggingPlan(
            policy=policy,
            policies=self._run.policies,
            episodes=ceil(min(needed, 1e12)),
            width=min(width, current),
            current_width=current,
            gain=gain,
            verdict=verdict,
            reason=reason,
        )

    def _shares(self, count: int, max_loss: float) -> Array:
        """The logged episodes count as so many more of the behaviour's."""
        rng, names = self.log.rng("shares"), list(self._parts)
        rows = some_rows(self._data.n_steps, 5000, rng)
        parts = [Problem(self.log, policy).target.take(rows) for policy in self._parts.values()]
        draws = [part.sample(rng) for part in parts]
        logs = np.array([np.concatenate([part.log_prob(a) for a in draws]) for part in parts])
        chances = np.exp(logs - logs.max(axis=0))
        compared = chances[[names.index(name) for name in self.now]]
        stakes = sum((a - b) ** 2 for a, b in combinations(compared, 2)) / chances.sum(axis=0)
        logged = len(self._data) / count * chances[names.index(self._name)] + 1e-9

        def cost(shares: Array) -> float:
            return float(np.log(np.sum(stakes / (shares @ chances + logged)) + 1e-300))

        losses, even = self._losses, np.full(len(names), 1 / len(names))
        constraints = [{"type": "eq", "fun": lambda shares: shares.sum() - 1}]
        if max_loss < losses.max():
            slack = np.ptp(losses)
            constraints.append({"type": "ineq", "fun": lambda x: (max_loss - x @ losses) / slack})
        shares = minimize(cost, even, bounds=[(0, 1)] * len(names), constraints=constraints).x
        shares = np.where(shares > _LEAST_SHARE, shares, 0.0)
        return np.asarray(shares / shares.sum())

    @property
    def _losses(self) -> Array:
        names = (BEHAVIOUR if name == self._name else name for name in self._parts)
        return np.array([self.now.behaviour.value - self.now[name].value for name in names])

    def _within_loss(
        self, shares: Array, switch: float, max_loss: float
    ) -> tuple[Blend, Difference]:
        """A blend may be worth less than its parts, and then leans towards the best of them."""
        best = np.arange(len(shares)) == self._losses.argmin()
        for _ in range(_ROUNDS):
            used = {name: p for (name, p), x in zip(self._parts.items(), shares, strict=True) if x}
            policy = Blend(used, shares[shares > 0], switch)
            gain = self._compare(self._data, {"logging": policy}).difference("logging")
            if -gain.value <= max_loss + 0.05 * np.ptp(self._losses):
                break
            least = self._losses.min()
            shares = best + (shares - best) * (max_loss - least) / (-gain.value - least)
        return policy, gain

    def _width_after(self, policy: Policy, count: int) -> float:
        """The geometric mean over a few simulated logs."""
        steps = (count + len(self._data)) * self._data.lengths.mean()
        repeats, widths = int(np.clip(_REPEATED_STEPS // steps, 1, 3)), []
        for repeat in range(repeats * (_TABLE_TRIALS if self._models.is_table else 1)):
            joined = Dataset.concatenate([self._data, self._logged(policy, count, repeat)])
            widths.append(self._widest(self._compare(joined, self._run.policies)))
        return float(np.exp(np.mean(np.log(np.maximum(widths, 1e-300)))))

    def _logged(self, policy: Policy, count: int, repeat: int) -> Dataset:
        data, rng = self.log.data, self.log.rng(f"logging {count} {repeat}")
        logged, starts = self._models.default, np.sort(rng.integers(len(data), size=count))
        problem, step = Problem(logged.log, policy), sampling(logged.model, rng)
        new = simulate(problem, logged.states, step, starts, rng).trajectories
        found = replay(policy, new.observations, new.actions, new.offsets).distribution
        clusters = (
            None if data.clusters is None else data.clusters[data.offsets[starts]][new.episodes]
        )
        return replace(
            new,
            log_propensities=found.log_prob(new.actions),
            behaviour_probabilities=found.probabilities if isinstance(found, Categorical) else None,
            clusters=clusters,
            episode_ids=np.arange(count),
            reward_range=data.reward_range,
        )

    def _compare(self, data: Dataset, policies: Mapping[Any, Any]) -> Comparison:
        return compare(data, policies, **self._options)

    @staticmethod
    def _widest(comparison: Comparison) -> float:
        intervals = (comparison.difference(*pair).interval for pair in combinations(comparison, 2))
        return max(high - low for low, high in intervals)


def _needed(points: list[tuple[int, float]], current: float, width: float) -> float:
    """1 / width^2 is taken to grow in a line, through the trials nearest the goal on each side."""
    known = sorted({(0, current**-2.0), *((n, max(w, 1e-150) ** -2.0) for n, w in points)})
    goal = width**-2.0
    above = next((point for point in known if point[1] >= goal), known[-1])
    below = [point for point in known if point[0] < above[0]][-1 if above[1] >= goal else 0]
    slope = max(above[1] - below[1], above[1] / 10) / (above[0] - below[0])
    return max(above[0] + (goal - above[1]) / max(slope, 1e-300), below[0] + 1.0)
