"""Small worlds whose values follow from their rules."""

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Discrete
from scipy.special import expit

import gym_ope

RNG = np.random.default_rng


def visits(n, seed, *, steps=4, missing=0.0, dropout=0.0, sites=0.0, rule=None):
    """Treatment lowers a level by 0.5, and each visit costs the level. Returns the table and the
    mean return. Doctors and rules see the level as it was last measured."""
    rng = RNG(seed)
    site = rng.integers(12 if rule is None else n, size=n)
    luck, level, seen = rng.normal(0, sites, n)[site], rng.normal(size=n), np.zeros(n)
    followed, total, parts = np.ones(n, bool), 0, []
    for step in range(steps):
        lacks = rng.random(n) < missing
        seen = np.where(lacks, seen, level)
        treated = rng.random(n) < (expit(seen) if rule is None else rule(seen))
        reward = luck - level + rng.normal(0, 0.3, n)
        part = {"episode": np.arange(n), "step": step, "site": site, "old": np.arange(n) % 2}
        part |= {"level": np.where(lacks, np.nan, level), "action": 1 * treated, "reward": reward}
        part |= {"chance": np.where(treated, expit(seen), expit(-seen)), "cost": 10.0 * treated}
        parts.append(pd.DataFrame(part | {"done": step == steps - 1})[followed])
        followed &= rng.random(n) >= dropout * expit(2 * seen + treated - 1)
        level, total = 0.9 * level - 0.5 * treated + rng.normal(0, 0.4, n), total + reward
    return pd.concat(parts, ignore_index=True), total.mean()


def true_value(rule=expit, **options):
    return visits(200_000, 99, rule=rule, **options)[1]


def read(table, **options):
    options = {"observations": ["level"], "terminated": "done", "infos": ["cost", "old"], **options}
    return gym_ope.Dataset.from_dataframe(table, **options)


def often(seen):
    return 0.15 + 0.7 * (seen > -0.5)


def as_rule(data, chance):
    def rule(rows):
        return {1: (treated := chance(rows["level"].to_numpy())), 0: 1 - treated}

    return data.policy_from_rows(rule)


def from_steps(step, first, act, horizon, seed, space=None, actions=None):
    """`step(states, actions, rng)` gives next states and rewards, and `act(states, rng)` actions
    and their propensities."""
    rng, states, rows = RNG([seed, 1]), first, []
    for _ in range(horizon):
        chosen, chances = act(states, rng)
        later, rewards = step(states, chosen, rng)
        rows.append((states, chosen, rewards, later, chances))
        states = later
    observations, chosen, rewards, later, chances = map(np.concatenate, zip(*rows, strict=True))
    return gym_ope.Dataset.from_arrays(
        episode=np.tile(np.arange(len(first)), horizon),
        observations=observations,
        actions=chosen,
        rewards=rewards,
        next_observations=later,
        terminated=np.zeros(len(rewards), bool),
        truncated=np.arange(len(rewards)) >= len(rewards) - len(first),
        propensities=chances,
        observation_space=space or Box(-np.inf, np.inf, first.shape[1:], np.float64),
        action_space=actions or Discrete(2),
        horizon=horizon,
        infos={"pushes": 1.0 * chosen.reshape(len(chosen), -1)[:, 0]},
    )


def coin(states, rng):
    return rng.integers(2, size=len(states)), np.full(len(states), 0.5)


def always(action, space=None):
    return gym_ope.as_policy(
        lambda seen: np.full(len(seen), action), space or Discrete(2), batched=True
    )


def width(found):
    return found.interval[1] - found.interval[0]
