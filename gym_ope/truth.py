"""Ground truth: a policy's value in the env itself, against which estimates can be checked."""

from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from gym_ope.batches import Array
from gym_ope.data import Dataset
from gym_ope.envs.tabular import Tables, tables_of
from gym_ope.errors import PolicyError
from gym_ope.policies import Categorical, Context, Policy, as_policy, decide
from gym_ope.recording.behaviour import checked_policy
from gym_ope.recording.collection import opened, play
from gym_ope.recording.metadata import describe, is_vec_env, local_envs

__all__ = ["TrueValue", "reference_policy", "true_value"]


class TrueValue(float):
    """A float that also says how it was found. An `exact` one has no `standard_error`."""

    standard_error: float
    exact: bool

    def __new__(cls, value: float, standard_error: float = 0.0, exact: bool = True) -> Self:
        self = super().__new__(cls, value)
        self.standard_error, self.exact = standard_error, exact
        return self

    @property
    def value(self) -> float:
        return float(self)

    def __str__(self) -> str:
        return repr(self.value)

    def __repr__(self) -> str:
        method = "exact" if self.exact else f"standard error {self.standard_error:.2g}"
        return f"TrueValue({self.value:.6g}, {method})"


def true_value(
    env_or_id: Any,
    policy: Any,
    *,
    gamma: float = 1.0,
    n_episodes: int = 1000,
    seed: int | None = 0,
    n_jobs: int | None = None,
    horizon: int | None = None,
) -> TrueValue:
    """E[sum of gamma**t * r_t for t below the time limit], when `policy` runs in the env.

    It is exact where a stock env has tables and the policy's probabilities depend only on the
    observation and the step. Otherwise it is the mean of `n_episodes`, played as by `collect`.

    >>> true_value("FrozenLake-v1", np.full((16, 4), 0.25))
    TrueValue(0.0139398, exact)
    """
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma={gamma} is outside [0, 1]. Give 1 for no discounting.")
    with opened(env_or_id, horizon) as (env, factory):
        if not is_vec_env(env) and (tables := tables_of(env)) is not None:
            metadata = describe(env)
            policy = checked_policy(policy, metadata.observation_space, metadata.action_space)
            if (value := _exact(tables, policy, gamma, metadata.horizon)) is not None:
                return TrueValue(value)
        returns = np.concatenate(
            play(env, factory, policy, n_episodes, seed, n_jobs, partial(_returns, gamma))
        )
    error = returns.std(ddof=1) / np.sqrt(len(returns)) if len(returns) > 1 else np.inf
    return TrueValue(returns.mean(), float(error), exact=False)


def reference_policy(env_or_id: Any, name: str, **options: Any) -> Policy:
    """One of the policies that an env ships with. `options` are those of `as_policy`.

    >>> policy = reference_policy("SparseGrid-v0", "uniform")
    >>> round(true_value("SparseGrid-v0", policy, gamma=0.98))
    27
    """
    with opened(env_or_id) as (env, _):
        core = next(iter(local_envs(env)), env).unwrapped
        metadata = describe(core)
        offered = core.reference_policies() if hasattr(core, "reference_policies") else {}
    if name not in offered:
        remedy = f"Choose from {', '.join(offered)}." if offered else "It has none: use as_policy."
        raise PolicyError(f"{metadata.env_id or core} has no reference policy {name!r}. {remedy}")
    known = {"batched": True, "samples_only": False} if callable(offered[name]) else {}
    policy = as_policy(offered[name], metadata.action_space, **{**known, **options})
    policy.check_observation_space(metadata.observation_space)
    return policy


def _returns(gamma: float, data: Dataset) -> Array:
    """Every episode that was played has ended, whichever flag the env set."""
    return np.bincount(data.episodes, float(gamma) ** data.steps * data.rewards)


def _exact(tables: Tables, policy: Policy, gamma: float, horizon: int | None) -> float | None:
    """None where the policy needs more than the tables hold, or can only be sampled."""
    if policy.uses_memory or policy.uses_mask or (policy.uses_step and horizon is None):
        return None
    try:
        if horizon is None:
            return _without_limit(tables, policy, gamma)
        return _forward(tables, policy, gamma, horizon)
    except _OnlySamplesError:
        return None


class _OnlySamplesError(Exception):
    pass


class _Chain:
    """The Markov chain of a policy in the tables. The policy is asked only about states that it
    reaches, since a function need not be defined on the others."""

    def __init__(self, tables: Tables, policy: Policy) -> None:
        self._tables, self._policy = tables, policy
        n_states, self._n_actions, n_outcomes = tables.probabilities.shape
        self.choices = np.zeros((n_states, self._n_actions))
        self.asked = np.zeros(n_states, bool)
        self.rewards = (tables.probabilities * tables.rewards).sum(axis=2)
        going_on = np.where(tables.terminated, 0.0, tables.probabilities).ravel()
        pairs = np.arange(going_on.size) // n_outcomes
        # From each state-action pair (column) to each next state (row).
        self.moves = sparse.csr_array(
            (going_on, (tables.next_states.ravel(), pairs)), (n_states, self.choices.size)
        )

    def pairs(self, occupancy: Array, step: int) -> Array:
        """The probability of each state and action, given that of each state."""
        states = np.flatnonzero((occupancy > 0) & (~self.asked | self._policy.uses_step))
        if len(states):
            context = Context(self._tables.observations[states], np.full(len(states), step))
            distribution = decide(self._policy, context).distribution
            if not isinstance(distribution, Categorical):
                raise _OnlySamplesError
            self.choices[states], self.asked[states] = distribution.probabilities, True
        return np.asarray(occupancy[:, None] * self.choices)


def _forward(tables: Tables, policy: Policy, gamma: float, horizon: int) -> float:
    """V = sum_t gamma^t sum_{s,a} d_t(s) pi_t(a|s) r(s,a), carrying the occupancy d_t forward."""
    chain, occupancy, value = _Chain(tables, policy), tables.start, 0.0
    for step in range(horizon):
        pairs = chain.pairs(occupancy, step).ravel()
        value += pairs @ chain.rewards.ravel()
        occupancy = gamma * (chain.moves @ pairs)
        if occupancy.sum() < 1e-300:
            break
    return float(value)


def _without_limit(tables: Tables, policy: Policy, gamma: float) -> float:
    """V = d_0 (I - gamma P)^-1 r, over the states from which a reward can still come."""
    chain, frontier = _Chain(tables, policy), tables.start > 0
    while frontier.any():
        frontier = (chain.moves @ chain.pairs(frontier, 0).ravel() > 0) & ~chain.asked
    n_actions = chain.choices.shape[1]
    pairs = np.arange(chain.choices.size)
    choose = sparse.csr_array((chain.choices.ravel(), (pairs // n_actions, pairs)))
    moves, rewards = choose @ chain.moves.T, (chain.choices * chain.rewards).sum(axis=1)
    moves.eliminate_zeros()
    (paying,) = _leading_to(moves, rewards != 0).nonzero()
    if not len(paying):
        return 0.0
    moves = moves[paying][:, paying]
    if gamma == 1 and not _leading_to(moves, moves.sum(axis=1) < 1 - 1e-12).all():
        raise ValueError(
            "The policy can run and be paid for ever in this env, which has no time limit. "
            "Pass horizon=..., or a gamma below 1."
        )
    values = linalg.spsolve(sparse.eye_array(len(paying)) - gamma * moves, rewards[paying])
    return float(tables.start[paying] @ values)


def _leading_to(moves: Any, goals: Array) -> Array:
    """The states from which some goal can be reached."""
    distances = csgraph.dijkstra(moves.T, indices=goals.nonzero()[0], min_only=True)
    return np.asarray(np.isfinite(distances))
