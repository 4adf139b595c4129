"""Compare a policy's probabilities with the actions that its agent really takes."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from scipy.special import bdtr, bdtrc, ndtr

from gym_ope.batches import Array, Batch, Space, count_rows, distinct_rows, map_leaves, stack, take
from gym_ope.errors import PolicyError
from gym_ope.policies.agreement import FALSE_ALARM
from gym_ope.policies.base import Context, Policy
from gym_ope.policies.batching import replay, samples, unstack
from gym_ope.policies.convert import as_policy
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.distributions.continuous import edges
from gym_ope.policies.distributions.discrete import choices

_FEWEST_DRAWS = 100
# A network's output moves by about this much with the size of its batch.
_ROUNDING = 1e-5
_OWN_DRAWS_PER_ACTION = 4
# In more dimensions 1 / density is too heavy-tailed for a normal test of its mean.
_MOST_DIMENSIONS_FOR_VOLUME = 3


@dataclass(frozen=True)
class PolicyCheck:
    """A passed check. `p_value` is that of the worst disagreement, allowing for all the tests."""

    description: str
    n_states: int
    n_draws: int
    p_value: float

    def __str__(self) -> str:
        return (
            f"{self.description}: agrees with {self.n_draws:,} actions in each of "
            f"{self.n_states} states (p = {self.p_value:.2g})."
        )


def check_policy(
    policy: Any,
    source: Any = None,
    action_space: Space | None = None,
    *,
    act: Callable[[Any], Any] | None = None,
    n_states: int = 8,
    n_draws: int = 1000,
    seed: int = 0,
    **options: Any,
) -> PolicyCheck:
    """Raise `PolicyError` unless the policy's probabilities match its agent's frequencies.

    In `n_states` states from `source` (an env, an env id, a `Dataset` or a batch of observations;
    by default samples of the policy's observation space), it draws actions from `act`, your own
    function of one observation. Without `act` an SB3 model's `predict` is drawn from, and any
    other policy's own sampler. `options` go to `as_policy`.

    >>> table = [[0.2, 0.8], [0.5, 0.5]]
    >>> check_policy(table).n_states
    8
    >>> check_policy(table, act=lambda state: 1)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    gym_ope.errors.PolicyError: table, sampling does not match its agent: ...
    """
    if n_states < 1 or n_draws < _FEWEST_DRAWS:
        raise PolicyError(f"Give n_states of at least 1, and at least {_FEWEST_DRAWS} draws.")
    if isinstance(source, str):
        with gym.make(source) as env:
            sizes: dict[str, Any] = {"n_states": n_states, "n_draws": n_draws, "seed": seed}
            return check_policy(policy, env, action_space, act=act, **sizes, **options)
    policy = as_policy(policy, getattr(source, "action_space", action_space), **options)
    if hasattr(source, "offsets"):
        policy = policy.for_log(source)
    elif hasattr(source, "observation_space"):
        policy.check_observation_space(source.observation_space)
    rng = np.random.default_rng(seed)
    played = replay(policy, *_episodes(policy, source, n_states, rng))
    rows = rng.permutation(len(played.context))[:n_states]
    context = played.context.take(rows)
    actions = _real_actions(policy, context, act, n_draws, rng)
    found = [
        (finding, index)
        for index, row in enumerate(rows)
        for finding in _findings(
            played.distribution.take([row]), actions[:, index], policy.action_space, rng
        )
    ]
    worst, index = min(found)
    p_value = min(1.0, worst.p_value * len(found))
    if p_value < FALSE_ALARM:
        raise PolicyError(
            f"{policy.description} does not match its agent: at the observation "
            f"{take(context.observations, index)!s:.200}, {worst.detail}. Give as_policy the "
            "deterministic, epsilon, noise and vec_normalize that the agent acts with."
        )
    return PolicyCheck(policy.description, len(rows), n_draws, p_value)


def _episodes(
    policy: Policy, source: Any, n_states: int, rng: np.random.Generator
) -> tuple[Batch, Array, Array, Array | None]:
    """The observations, actions, offsets and masks of a little experience."""
    if hasattr(source, "offsets"):
        log = source[rng.permutation(len(source))[:n_states]]
        return log.observations, log.actions, log.offsets, log.masks
    if source is None or hasattr(source, "observation_space"):
        observations = _observe(policy, source, n_states, rng)
    else:
        observations = map_leaves(np.asarray, source)
    n_rows = count_rows(observations)
    actions = stack(samples(policy.action_space, n_rows, rng), policy.action_space)
    # One episode lets memory build up, but could outrun a schedule.
    offsets = np.arange(n_rows + 1) if policy.uses_step else np.array([0, n_rows])
    return observations, actions, offsets, None


def _observe(policy: Policy, env: Any, n_states: int, rng: np.random.Generator) -> Batch:
    space = policy.observation_space if env is None else env.observation_space
    if space is None:
        raise PolicyError(
            "The policy does not know its observation space. Call check_policy(policy, env)."
        )
    if not isinstance(env, gym.Env):
        return stack(samples(space, n_states, rng), space)
    seen = [copy.deepcopy(env.reset(seed=int(rng.integers(2**31)))[0])]
    for action in samples(env.action_space, 4 * n_states, rng):
        observation, _, terminated, truncated, _ = env.step(action)
        seen.append(copy.deepcopy(env.reset()[0] if terminated or truncated else observation))
    return stack(seen, space)


def _real_actions(
    policy: Policy, context: Context, act: Any, n_draws: int, rng: np.random.Generator
) -> Array:
    """(n_draws, rows, ...) actions, from separate calls."""
    if act is not None:
        states = unstack(context.observations)
        actions = [stack([act(s) for s in states], policy.action_space) for _ in range(n_draws)]
        return np.stack(actions)
    return policy.agent_actions(context, n_draws, rng)


class _Finding(NamedTuple):
    """One test: its p-value, times the number of such tests, and what it compared."""

    p_value: float
    detail: str


def _findings(
    distribution: Distribution, actions: Array, space: Space, rng: np.random.Generator
) -> list[_Finding]:
    """Compare `actions` with `distribution`, which has one row."""
    repeated = distribution.take(np.zeros(len(actions), np.int64))
    own = np.concatenate([repeated.sample(rng) for _ in range(_OWN_DRAWS_PER_ACTION)])
    found = list(_marginals(actions, own))
    if not distribution.has_density:
        return found
    log_probs = repeated.log_prob(actions)
    if not np.isfinite(log_probs).all():
        impossible = actions[np.isfinite(log_probs).argmin()]
        return [_Finding(0.0, f"the agent took {impossible}, to which the policy gives no chance")]
    if not isinstance(space, Box):
        return [*found, _counts(actions, log_probs, space)]
    if space.low.size <= _MOST_DIMENSIONS_FOR_VOLUME:
        found.extend(_volume(actions, log_probs, own, space))
    return found


def _counts(actions: Array, log_probs: Array, space: Space) -> _Finding:
    """An exact binomial test of each action's count."""
    examples, codes = distinct_rows(actions)
    counts, chances, n = np.bincount(codes), np.exp(log_probs[examples]).clip(0, 1), len(actions)
    tails = np.minimum(bdtr(counts, n, chances), bdtrc(counts - 1, n, chances))
    worst = tails.argmin()
    n_actions = min(math.prod(choices(space)[0]), 10**300)
    return _Finding(
        2 * float(n_actions) * float(tails[worst]),
        f"the agent took action {actions[examples[worst]]} in {counts[worst] / n:.1%} of its "
        f"draws, and the policy gives it {chances[worst]:.1%}",
    )


def _marginals(actions: Array, own: Array) -> Iterator[_Finding]:
    """Kolmogorov-Smirnov tests against the policy's own draws, which forgive rounding."""
    theirs, ours = (np.sort(a.reshape(len(a), -1).astype(float), axis=0).T for a in (actions, own))
    size = len(actions) * len(own) / (len(actions) + len(own))
    for dimension, (x, y) in enumerate(zip(theirs, ours, strict=True)):
        gap = max(_lead(x, y), _lead(y, x))
        yield _Finding(
            len(theirs) * 2 * math.exp(-2 * size * gap**2),
            f"component {dimension} of the agent's action has mean {x.mean():.4g} and deviation "
            f"{x.std():.4g}, and the policy's has {y.mean():.4g} and {y.std():.4g}",
        )


def _lead(x: Array, y: Array) -> float:
    """How far the empirical CDF of sorted `x` gets ahead of that of sorted `y`."""
    reach = x + _ROUNDING * (1 + np.abs(x))
    behind = np.searchsorted(y, reach, side="right") / len(y)
    return float((np.arange(1, len(x) + 1) / len(x) - behind).max())


def _volume(actions: Array, log_probs: Array, own: Array, space: Box) -> Iterator[_Finding]:
    """E[1(a in R) / p(a)] is the measure of R, for the central box R, only if p is right."""
    low, high, edge = edges(space)
    actions, own = (a.clip(low + edge, high - edge) for a in (actions, own))
    first, last = np.quantile(own, [0.1, 0.9], axis=0, method="nearest")
    atoms = (first <= low + edge).astype(float) + ((last >= high - edge) & (high > low))
    sides = last - first + atoms
    if (sides < 10 * _ROUNDING * (1 + np.abs(last))).any():
        return  # R is so thin that rounding decides what falls in it.
    measure = np.prod(sides)
    inside = ((actions >= first) & (actions <= last)).reshape(len(actions), -1).all(axis=1)
    shares = np.exp(-log_probs, where=inside, out=np.zeros(len(actions))) / measure
    # A few draws may carry much of the mean, so the largest possible share bounds the error too.
    error = shares.std() / math.sqrt(len(shares)) + shares.max() / len(shares) + _ROUNDING
    yield _Finding(
        2 * float(ndtr(-abs(shares.mean() - 1) / error)),
        f"the agent's actions are {shares.mean():.3g} times as dense as the policy says",
    )
