"""A policy that follows several others in turn, with the exact probability of what it does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from gym_ope.batches import Array
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import decide
from gym_ope.policies.distributions import Categorical, Distribution
from gym_ope.policies.distributions.base import Rowwise


@dataclass(frozen=True, eq=False)
class WeightedMixture(Rowwise):
    """p(a) = sum_k shares[:, k] * parts[k](a)."""

    parts: tuple[Distribution, ...]
    shares: Array
    row_fields = ("parts", "shares")

    def __len__(self) -> int:
        return len(self.shares)

    def sample(self, rng: np.random.Generator) -> Array:
        draws = np.stack([part.sample(rng) for part in self.parts])
        return np.asarray(draws[Categorical(self.shares).sample(rng), np.arange(len(self))])

    def log_prob(self, actions: Array) -> Array:
        logs = np.column_stack([part.log_prob(actions) for part in self.parts])
        with np.errstate(divide="ignore"):
            return np.asarray(logsumexp(logs + np.log(self.shares), axis=1))

    def mode(self) -> Array:
        modes = np.stack([part.mode() for part in self.parts])
        return np.asarray(modes[self.shares.argmax(axis=1), np.arange(len(self))])


class Blend(Policy):
    """Follows a policy that is drawn by `shares`, and draws again with the chance `switch` a step.

    Below 1, its memory is how likely each policy is to be the one acting, given the episode so
    far. The policies themselves then have none.
    """

    def __init__(self, policies: Mapping[Any, Policy], shares: Array, switch: float = 1.0) -> None:
        self._policies, self._shares, self.switch = list(policies.values()), shares, switch
        self.shares = dict(zip(policies, shares.tolist(), strict=True))
        first = self._policies[0]
        self.action_space, self.observation_space = first.action_space, first.observation_space
        self.uses_step, self.uses_mask, self.uses_memory = (
            any(getattr(policy, name) for policy in self._policies)
            for name in ("uses_step", "uses_mask", "uses_memory")
        )
        self.uses_memory |= switch < 1
        parts = ", ".join(f"{share:.0%} {name}" for name, share in self.shares.items())
        pace = "at each step" if switch == 1 else f"for about {1 / switch:.0f} steps at a time"
        self.description = f"{parts}, drawn {pace}"

    def decide(self, context: Context) -> Decision:
        shares = np.tile(self._shares, (len(context), 1))
        if self.switch == 1:
            memories = context.memory or [None] * len(self._policies)
            pairs = zip(self._policies, memories, strict=True)
            parts, memory = zip(
                *(decide(p, replace(context, memory=m)) for p, m in pairs), strict=True
            )
            return Decision(_mixture(parts, shares), memory if self.uses_memory else None)
        if context.memory is not None and len(rows := np.flatnonzero(context.steps)):
            past = context.take(rows)
            earlier, observations, masks = past.memory
            parts = self._parts(Context(observations, past.steps - 1, masks))
            logs = np.column_stack([part.log_prob(past.previous_actions) for part in parts])  # type: ignore[arg-type]
            posterior = softmax(np.log(earlier) + logs.clip(min=-700), axis=1)
            shares[rows] += (1 - self.switch) * (posterior - shares[rows])
        memory = shares, context.observations, context.masks
        return Decision(_mixture(self._parts(context), shares), memory)

    def _parts(self, context: Context) -> tuple[Distribution, ...]:
        plain = replace(context, memory=None)
        return tuple(decide(policy, plain).distribution for policy in self._policies)


def _mixture(parts: tuple[Distribution, ...], shares: Array) -> Distribution:
    tables = [part for part in parts if isinstance(part, Categorical)]
    if len(tables) < len(parts):
        return WeightedMixture(parts, shares)
    chances = np.einsum("nk,kna->na", shares, [table.probabilities for table in tables])
    return Categorical(chances, start=tables[0].start)
