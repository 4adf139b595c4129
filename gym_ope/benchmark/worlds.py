"""Seeded generators of worlds, each kind with a trait that can mislead an evaluator.

A draw fixes the world's sizes, its effects, its logger and two targets, so no two logs share one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy.special import expit, softmax

from gym_ope.batches import Array, Space
from gym_ope.data import Dataset
from gym_ope.policies import Context, Policy, as_policy, decide

type Rng = np.random.Generator
type Step = Callable[[Array, Array, int, Rng], tuple[Array, Any, Any]]
_TWO, _DIAL = Discrete(2), Box(-10.0, 10.0, (1,), np.float64)
_TRUTH_EPISODES, _TRUTH_STEPS = 200_000, 1_500_000
_UNKNOWN_PROPENSITIES = 0.3  # the share of draws that do not record them


@dataclass(frozen=True)
class World:
    """`step(states, actions, t, rng)` gives the next states, the rewards and the endings.

    The log shows the first `visible` columns of the state, or the first as one of `n_states`.
    A world is not `answerable` if nothing in its log or its declared range bounds the answer.
    """

    start: Callable[[Rng, int], Array]
    step: Step
    horizon: int
    n_episodes: int
    behaviour: Policy
    targets: tuple[Policy, Policy]
    visible: int | None = None
    n_states: int | None = None
    reward_range: tuple[float, float] | None = None
    has_propensities: bool = True
    answerable: bool = True

    def log(self, rng: Rng) -> Dataset:
        steps = list(self._play(self.behaviour, self.n_episodes, rng))
        columns: dict[str, Any] = {
            name: np.concatenate([step[name] for step in steps]) for name in steps[0]
        }
        shape = columns["observations"].shape[1:]
        space: Space = (
            Discrete(self.n_states) if self.n_states else Box(-np.inf, np.inf, shape, np.float64)
        )
        if self.has_propensities:
            context = Context(columns["observations"], np.zeros(len(columns["rewards"]), int))
            logged = decide(self.behaviour, context).distribution
            columns["log_propensities"] = logged.log_prob(columns["actions"])
        return Dataset.from_arrays(
            **columns,
            observation_space=space,
            action_space=self.behaviour.action_space,
            horizon=self.horizon,
            reward_range=self.reward_range,
        )

    def returns(self, policy: Policy, seed: int) -> Array:
        """Those of enough fresh episodes for their mean to count as the true value."""
        count = min(_TRUTH_EPISODES, _TRUTH_STEPS // self.horizon)
        totals = np.zeros(count)
        for step in self._play(policy, count, np.random.default_rng(seed)):
            totals[step["episode"]] += step["rewards"]
        return totals

    def _play(self, policy: Policy, count: int, rng: Rng) -> Any:
        acting, episodes, states = rng.spawn(1)[0], np.arange(count), self.start(rng, count)
        for t in range(self.horizon):
            seen = self._observe(states)
            actions = decide(policy, Context(seen, np.full(len(seen), t))).distribution.sample(
                acting
            )
            states, rewards, ended = self.step(states, actions.reshape(len(seen)), t, rng)
            ended = np.broadcast_to(ended, len(seen))
            yield {
                "episode": episodes,
                "observations": seen,
                "actions": actions,
                "rewards": 1.0 * rewards,
                "next_observations": self._observe(states),
                "terminated": ended,
                "truncated": ~ended & (t == self.horizon - 1),
            }
            if ended.all():
                return
            episodes, states = episodes[~ended], states[~ended]

    def _observe(self, states: Array) -> Array:
        return states[:, 0].astype(int) if self.n_states else states[:, : self.visible]


def draw(kind: str, seed: int) -> World:
    """A fresh world of one of the `KINDS`."""
    if kind not in KINDS:
        raise ValueError(f"There is no kind of world {kind!r}. Choose among {list(KINDS)}.")
    rng = np.random.default_rng([seed, *kind.encode()])
    world = KINDS[kind](rng)
    is_recorded = world.has_propensities and rng.random() > _UNKNOWN_PROPENSITIES
    return replace(world, has_propensities=is_recorded)


def _choosing(chances: Callable[[Array], Array], space: Discrete[Any] = _TWO) -> Policy:
    """From all actions' chances, or from that of action 1 of two."""

    def probabilities(observations: Array) -> Array:
        found = chances(observations)
        return found if found.ndim == 2 else np.column_stack([1 - found, found])

    return as_policy(probabilities, space, batched=True)


def _leaning(chance: float, slope: float = 0.0) -> Policy:
    """Takes action 1 with about this chance, and more often as the first column rises."""
    level = np.log(chance / (1 - chance))
    return _choosing(lambda seen: expit(level + slope * seen.reshape(len(seen), -1)[:, 0]))


def _dialling(level: float, slope: float, noise: float = 0.0) -> Policy:
    def rule(seen: Array) -> Array:
        return np.asarray(level + slope * seen[:, :1]).clip(_DIAL.low, _DIAL.high)

    return as_policy(rule, _DIAL, batched=True, noise=noise)


def _normal(width: int, deviation: float = 1.0, zeros: int = 0) -> Callable[[Rng, int], Array]:
    return lambda rng, n: np.c_[rng.normal(0, deviation, (n, width)), np.zeros((n, zeros))]


def _among(count: int, zeros: int = 0) -> Callable[[Rng, int], Array]:
    return lambda rng, n: np.c_[rng.integers(count, size=n), np.zeros((n, zeros))]


def _size(rng: Rng, least: int, most: int) -> int:
    return round(float(np.exp(rng.uniform(np.log(least), np.log(most)))))


def _signed(rng: Rng, least: float, most: float) -> float:
    return float(rng.choice([-1, 1]) * rng.uniform(least, most))


def _episodic(rng: Rng, start: Any, step: Step, **settings: Any) -> World:
    """Two actions, a logger near a coin, and targets that lean further either way."""
    behaviour = _leaning(rng.uniform(0.4, 0.6), rng.uniform(-0.2, 0.2))
    targets = [
        _leaning(rng.uniform(*span), rng.uniform(-0.2, 0.2)) for span in ((0.7, 0.9), (0.25, 0.65))
    ]
    sizes: dict[str, Any] = {"horizon": _size(rng, 8, 30), "n_episodes": _size(rng, 120, 400)}
    return World(
        start, step, behaviour=behaviour, targets=(targets[0], targets[1]), **sizes | settings
    )


def _drift(rng: Rng) -> Callable[[Array, Array, Rng], Array]:
    """A level that forgets, is pushed by -1 or 1, and is shaken."""
    keep, push, noise = rng.uniform(0.5, 0.85), rng.uniform(0.15, 0.35), rng.uniform(0.15, 0.3)
    return lambda level, sign, rng: keep * level + push * sign + rng.normal(0, noise, len(level))


def _one_step(
    rng: Rng, reward: Callable[[Array, Array, Rng], Any], width: int, **settings: Any
) -> World:
    targets = _choosing(lambda x: np.ones(len(x))), _choosing(lambda x: np.zeros(len(x)))
    policies = {"behaviour": _leaning(0.5), "targets": targets}
    chosen: dict[str, Any] = {"n_episodes": _size(rng, 300, 3000), **policies, **settings}
    return World(_normal(width), lambda x, a, t, rng: (x, reward(x, a, rng), True), 1, **chosen)


def _trial(rng: Rng) -> World:
    width, level, effect = _size(rng, 3, 12), rng.uniform(-1, 1), rng.uniform(0, 0.5)
    slopes, is_binary = rng.normal(0, 0.5, width) * (rng.random(width) < 0.3), rng.random() < 0.5

    def outcome(x: Array, a: Array, rng: Rng) -> Any:
        score = level + x @ slopes + effect * a
        return rng.random(len(x)) < expit(score) if is_binary else rng.normal(score)

    return _one_step(rng, outcome, width)


def _observational(rng: Rng) -> World:
    slopes, bend, effect = rng.normal(0, 0.7, 5), rng.uniform(-0.5, 0.5), rng.uniform(0, 0.6)

    def outcome(x: Array, a: Array, rng: Rng) -> Any:
        return rng.normal(x @ slopes + bend * x[:, 1] ** 2 + a * (effect + 0.3 * x[:, 2]))

    behaviour = _leaning(rng.uniform(0.3, 0.7), _signed(rng, 0.4, 1.0))
    return _one_step(rng, outcome, 5, behaviour=behaviour, has_propensities=False)


def _bandit(rng: Rng) -> World:
    space = Discrete(_size(rng, 4, 20))
    tastes, hunches = rng.normal(0, 0.6, (2, 4, int(space.n)))
    behaviour = _choosing(lambda x: 0.8 * softmax(x @ hunches, axis=1) + 0.2 / space.n, space)
    targets = (
        _choosing(lambda x: softmax(5 * x @ (tastes + hunches), axis=1), space),
        _choosing(lambda x: softmax(x @ (tastes + hunches), axis=1), space),
    )

    def click(x: Array, a: Array, rng: Rng) -> Any:
        return rng.random(len(x)) < expit(np.einsum("nd,dn->n", x, tastes[:, a]) - 1.5)

    return _one_step(
        rng, click, 4, behaviour=behaviour, targets=targets, n_episodes=_size(rng, 1500, 5000)
    )


def _rare_segment(rng: Rng) -> World:
    edge, lift, usual = rng.uniform(1.2, 1.7), rng.uniform(0.15, 0.4), rng.uniform(0.01, 0.05)
    targets = _choosing(lambda x: 1.0 * (x[:, 0] > edge)), _choosing(lambda x: 0.0 * x[:, 0])

    def click(x: Array, a: Array, rng: Rng) -> Any:
        return rng.random(len(x)) < usual + lift * a * (x[:, 0] > edge)

    behaviour = _leaning(rng.uniform(0.1, 0.3))
    return _one_step(
        rng, click, 5, behaviour=behaviour, targets=targets, n_episodes=_size(rng, 1500, 4000)
    )


def _table(rng: Rng) -> World:
    count = _size(rng, 4, 40)
    moves = rng.dirichlet(np.full(count, 2 / count), (count, 2)).cumsum(axis=2)
    pays, hazards = rng.normal(size=(count, 2)), rng.uniform(0, 0.1, (count, 2))

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        s = x[:, 0].astype(int)
        after = (moves[s, a, :-1] < rng.random((len(s), 1))).sum(axis=1, keepdims=True)
        return after, rng.normal(pays[s, a], 0.5), rng.random(len(s)) < hazards[s, a]

    tables = [0.2 + 0.6 * rng.random(count), rng.random(count), 1.0 * (rng.random(count) < 0.5)]
    behaviour, *targets = (_choosing(table.take) for table in tables)
    return replace(
        _episodic(rng, _among(count), step, n_states=count),
        behaviour=behaviour,
        targets=(targets[0], targets[1]),
    )


def _smooth(rng: Rng) -> World:
    drift, twist, goal = _drift(rng), rng.uniform(0.2, 0.6), rng.uniform(-0.5, 0.5)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        other = 0.7 * x[:, 1] + twist * np.sin(2 * x[:, 0]) + rng.normal(0, 0.2, len(x))
        rewards = rng.normal(other - np.abs(x[:, 0] - goal), 0.3)
        return np.c_[drift(x[:, 0], 2 * a - 1, rng), other], rewards, False

    return _episodic(rng, _normal(2, 0.4), step)


def _long(rng: Rng) -> World:
    drift = _drift(rng)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level = drift(x[:, 0], 2 * a - 1, rng)
        return level[:, None], rng.normal(np.tanh(level) - 0.2 * a, 0.5), False

    return _episodic(
        rng, _normal(1, 0.3), step, horizon=_size(rng, 80, 200), n_episodes=_size(rng, 40, 100)
    )


def _irrelevant(rng: Rng) -> World:
    drift, goal = _drift(rng), rng.uniform(0.2, 0.8)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        after = rng.normal(0.5 * x, 0.3)
        after[:, 0] = drift(x[:, 0], 2 * a - 1, rng)
        return after, -((after[:, 0] - goal) ** 2), False

    return _episodic(rng, _normal(_size(rng, 6, 20), 0.3), step)


def _continuous_actions(rng: Rng) -> World:
    keep, gain, cost = rng.uniform(0.5, 0.9), rng.uniform(0, 0.3), rng.uniform(0.3, 1)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        rewards = rng.normal(a * (2 + x[:, 0]) - cost * a**2, 0.5)
        return rng.normal(keep * x[:, 0] + gain * (1 - a), 0.3)[:, None], rewards, False

    slope, noise = rng.uniform(0, 0.5), rng.uniform(0.3, 0.6)
    targets = [_dialling(1 + _signed(rng, 0.2, 1) * noise, slope) for _ in range(2)]
    horizon = _size(rng, 1, 30)
    return World(
        _normal(1, 0.5),
        step,
        horizon,
        6000 // (horizon + 9),
        _dialling(1, slope, noise),
        (targets[0], targets[1]),
    )


def _deterministic_logger(rng: Rng) -> World:
    world, slope = _continuous_actions(rng), rng.uniform(0.2, 0.5)
    targets = _dialling(1 + _signed(rng, 0.02, 0.3), slope), _dialling(1, slope)
    return replace(
        world, behaviour=targets[1], targets=targets, has_propensities=False, answerable=False
    )


def _delayed(rng: Rng) -> World:
    drift, delay = _drift(rng), int(rng.integers(1, 6))

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level = drift(x[:, 0], x[:, -1], rng)
        return np.c_[level, 2 * a - 1, x[:, 1:-1]], level, False

    return _episodic(rng, _normal(1, 0.3, delay), step, visible=1)


def _cumulative(rng: Rng) -> World:
    """A hidden load builds up with each dose, and costs at every step or at the last."""
    drift, horizon, cost = _drift(rng), _size(rng, 8, 30), rng.uniform(0.3, 2)
    keep, is_final = rng.choice([0.85, 1.0]), rng.random() < 0.5

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level, load = drift(x[:, 0], 2 * a - 1, rng), keep * x[:, 1] + a
        share = (t == horizon - 1) if is_final else 2 / horizon
        return np.c_[level, load], level - cost * share * load, False

    return _episodic(rng, _normal(1, 0.3, 1), step, visible=1, horizon=horizon)


def _cumulative_table(rng: Rng) -> World:
    count, horizon, cost = _size(rng, 2, 10), _size(rng, 8, 30), rng.uniform(0.2, 1.5)
    pays, is_final = rng.normal(0, 0.5, count), rng.random() < 0.5

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        load, share = x[:, 1] + a, (t == horizon - 1) if is_final else 2 / horizon
        rewards = rng.normal(pays[x[:, 0].astype(int)] + 0.5 * a - cost * share * load, 0.5)
        return np.c_[rng.integers(count, size=len(x)), load], rewards, False

    return _episodic(rng, _among(count, 1), step, n_states=count, horizon=horizon)


def _clock(rng: Rng) -> World:
    drift, horizon = _drift(rng), _size(rng, 8, 30)
    turn, sharpness = rng.uniform(0.3, 0.7) * horizon, rng.choice([0.2, 10])

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level = drift(x[:, 0], (2 * a - 1) * np.tanh(sharpness * (turn - t)), rng)
        return level[:, None], level, False

    return _episodic(rng, _normal(1, 0.3), step, visible=1, horizon=horizon)


def _hidden_trait(rng: Rng) -> World:
    """Some subjects are frail, and only they can die of the treatment."""
    count, frail, risk = _size(rng, 2, 6), rng.uniform(0.3, 0.6), rng.uniform(0.1, 0.35)

    def start(rng: Rng, n: int) -> Array:
        return np.column_stack([rng.integers(count, size=n), rng.random(n) < frail])

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        after = np.c_[rng.integers(count, size=len(x)), x[:, 1]]
        return after, 1 + 0.2 * a, rng.random(len(x)) < risk * a * x[:, 1]

    return replace(
        _episodic(rng, start, step, n_states=count), behaviour=_leaning(rng.uniform(0.2, 0.5))
    )


def _observation_noise(rng: Rng) -> World:
    drift, blur, goal = _drift(rng), rng.uniform(0.2, 0.6), rng.uniform(0, 0.6)

    def start(rng: Rng, n: int) -> Array:
        level = rng.normal(0, 0.3, n)
        return np.column_stack([rng.normal(level, blur), level])

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level = drift(x[:, 1], 2 * a - 1, rng)
        return np.c_[rng.normal(level, blur), level], -np.abs(level - goal), False

    return _episodic(rng, start, step, visible=1)


def _heavy_tails(rng: Rng) -> World:
    count, spread = _size(rng, 2, 6), rng.uniform(1.2, 2.3)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        return _among(count)(rng, len(x)), a * rng.lognormal(0, spread, len(x)), False

    return _episodic(rng, _among(count), step, n_states=count, horizon=_size(rng, 3, 12))


def _catastrophe(rng: Rng) -> World:
    chance, loss, is_table = _size(rng, 5, 40) * 1e-4, _size(rng, 100, 800), rng.random() < 0.5

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        hit = rng.random(len(x)) < chance * a
        rewards = np.where(hit, -loss, a + rng.uniform(-1, 1, len(x)))
        return start(rng, len(x)), rewards, hit | (rng.random(len(x)) < 0.05)

    start = _among(4) if is_table else _normal(2)
    world = _episodic(rng, start, step, n_states=4 * is_table or None, reward_range=(-loss, 2))
    return replace(world, behaviour=_leaning(rng.uniform(0.1, 0.3)))


def _cliff(rng: Rng) -> World:
    edge, loss = rng.uniform(2.0, 2.7), _size(rng, 30, 150)

    def step(x: Array, a: Array, t: int, rng: Rng) -> Any:
        level = rng.normal(0.9 * x[:, 0] + 0.3 * (2 * a - 1), 0.1)
        falls = level > edge
        rewards = np.where(falls, -loss, 1 + 0.1 * level)
        return level[:, None], rewards, falls | (rng.random(len(x)) < 0.02)

    world = _episodic(
        rng, _normal(1, 0.3), step, horizon=_size(rng, 20, 40), reward_range=(-loss, 2)
    )
    targets = _leaning(rng.uniform(0.6, 0.8)), _leaning(rng.uniform(0.4, 0.6))
    return replace(world, behaviour=_leaning(rng.uniform(0.4, 0.5)), targets=targets)


KINDS: dict[str, Callable[[Rng], World]] = {
    "trial": _trial,
    "observational": _observational,
    "bandit": _bandit,
    "rare segment": _rare_segment,
    "table": _table,
    "smooth": _smooth,
    "long": _long,
    "irrelevant features": _irrelevant,
    "continuous actions": _continuous_actions,
    "delayed": _delayed,
    "cumulative": _cumulative,
    "cumulative table": _cumulative_table,
    "clock": _clock,
    "hidden trait": _hidden_trait,
    "observation noise": _observation_noise,
    "heavy tails": _heavy_tails,
    "catastrophe": _catastrophe,
    "cliff": _cliff,
    "deterministic logger": _deterministic_logger,
}
