"""Small logs from processes whose rules are written out here."""

import numpy as np
from gymnasium import spaces

from gym_ope import Dataset
from gym_ope.batches import concatenate, take
from gym_ope.dynamics.fitting import models_of
from gym_ope.nuisance.log import FittedLog

NAMES = (
    "episode",
    "observations",
    "actions",
    "rewards",
    "next_observations",
    "terminated",
    "truncated",
)
TWO = spaces.Discrete(2)


def coin(observations, rng):
    return rng.integers(2, size=len(observations))


def play(step, starts, horizon, choose=coin, seed=0, *, show=None, space=None, **columns):
    """`step(states, actions, rng)` from these starts; the log holds `show(states)`."""
    rng, states, running, rows = np.random.default_rng(seed), starts, np.arange(len(starts)), []
    show = show or (lambda states: states)
    for t in range(horizon):
        actions = choose(states, rng)
        after, rewards, ended = step(states, actions, rng)
        ended = np.broadcast_to(ended, len(states))
        cut = ~ended & (t == horizon - 1)
        rows.append((running, show(states), actions, rewards, show(after), ended, cut))
        states, running = take((after, running), ~ended)
        if not len(running):
            break
    logged = dict(zip(NAMES, concatenate(rows), strict=True))
    space = space or spaces.Box(-np.inf, np.inf, logged["observations"].shape[1:], np.float64)
    columns = {"action_space": TWO, **columns}
    return Dataset.from_arrays(**logged, observation_space=space, horizon=horizon, **columns)


def fitted(data, model="auto"):
    return models_of(data if isinstance(data, FittedLog) else FittedLog(data)).fit(model).model


def answer(model, states, action=1, step=0, rng=None, member=0):
    """The outcome of one action in each of these states. With no `rng`, its mean."""
    state = model.start(states)._replace(steps=np.full(len(states), step))
    return model.step(state, np.full(len(states), action), rng, member)[1]


def spring(states, actions, rng=None):
    """A damped mass with a cubic spring, pushed left or right. It pays for being near 0.5."""
    x, v = states.T
    v = 0.9 * v - 0.2 * x - 0.1 * x**3 + 0.1 * (2 * actions - 1)
    return np.column_stack([x + 0.3 * v, v]), -((x - 0.5) ** 2), np.zeros(len(x), bool)


def starts(count, width=2, seed=0):
    return np.random.default_rng([seed, 1]).uniform(-1, 1, (count, width))


def spring_log(count=40, seed=0, **options):
    return play(spring, starts(count, seed=seed), 20, seed=seed, **options)


def towards_half(observations):
    return (observations[:, 0] < 0.5).astype(int)
