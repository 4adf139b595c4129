"""Tests of whether actions drawn in one state come from a given distribution."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from scipy import stats

from gym_ope.batches import Array, Space, distinct_rows
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.distributions.continuous import edges
from gym_ope.policies.distributions.discrete import choices

# A network's output moves by about this much with the size of its batch.
_ROUNDING = 1e-5
_OWN_DRAWS_PER_ACTION = 4
# In more dimensions 1 / density is too heavy-tailed for a normal test of its mean.
_MOST_DIMENSIONS_FOR_VOLUME = 3


class Finding(NamedTuple):
    """One test: its p-value, times the number of such tests, and what it compared."""

    p_value: float
    detail: str


def findings(
    distribution: Distribution, actions: Array, space: Space, rng: np.random.Generator
) -> list[Finding]:
    """Compare `actions` with `distribution`, which has one row."""
    repeated = distribution.take(np.zeros(len(actions), np.int64))
    own = np.concatenate([repeated.sample(rng) for _ in range(_OWN_DRAWS_PER_ACTION)])
    found = list(_marginals(actions, own))
    if not distribution.has_density:
        return found
    log_probs = repeated.log_prob(actions)
    if not np.isfinite(log_probs).all():
        impossible = actions[np.isfinite(log_probs).argmin()]
        return [Finding(0.0, f"the agent took {impossible}, to which the policy gives no chance")]
    if not isinstance(space, Box):
        return [*found, _counts(actions, log_probs, space)]
    if space.low.size <= _MOST_DIMENSIONS_FOR_VOLUME:
        found.extend(_volume(actions, log_probs, own, space))
    return found


def _counts(actions: Array, log_probs: Array, space: Space) -> Finding:
    """An exact binomial test of each action's count."""
    examples, codes = distinct_rows(actions)
    counts, chances, n = np.bincount(codes), np.exp(log_probs[examples]).clip(0, 1), len(actions)
    tails = np.minimum(stats.binom.cdf(counts, n, chances), stats.binom.sf(counts - 1, n, chances))
    worst = tails.argmin()
    n_actions = min(math.prod(choices(space)[0]), 10**300)
    return Finding(
        2 * float(n_actions) * float(tails[worst]),
        f"the agent took action {actions[examples[worst]]} in {counts[worst] / n:.1%} of its "
        f"draws, and the policy gives it {chances[worst]:.1%}",
    )


def _marginals(actions: Array, own: Array) -> Iterator[Finding]:
    """Kolmogorov-Smirnov tests against the policy's own draws, which forgive rounding."""
    theirs, ours = (np.sort(a.reshape(len(a), -1).astype(float), axis=0).T for a in (actions, own))
    size = len(actions) * len(own) / (len(actions) + len(own))
    for dimension, (x, y) in enumerate(zip(theirs, ours, strict=True)):
        gap = max(_lead(x, y), _lead(y, x))
        yield Finding(
            len(theirs) * 2 * math.exp(-2 * size * gap**2),
            f"component {dimension} of the agent's action has mean {x.mean():.4g} and deviation "
            f"{x.std():.4g}, and the policy's has {y.mean():.4g} and {y.std():.4g}",
        )


def _lead(x: Array, y: Array) -> float:
    """How far the empirical CDF of sorted `x` gets ahead of that of sorted `y`."""
    reach = x + _ROUNDING * (1 + np.abs(x))
    behind = np.searchsorted(y, reach, side="right") / len(y)
    return float((np.arange(1, len(x) + 1) / len(x) - behind).max())


def _volume(actions: Array, log_probs: Array, own: Array, space: Box) -> Iterator[Finding]:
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
    yield Finding(
        2 * float(stats.norm.sf(abs(shares.mean() - 1) / error)),
        f"the agent's actions are {shares.mean():.3g} times as dense as the policy says",
    )
