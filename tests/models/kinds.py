"""A small log for each kind of model, with a target and the options that lead to that kind."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import gym_ope
from tests.dynamics.dynamics_logs import TWO, play, spring_log, starts, towards_half
from tests.dynamics.test_neural import physics
from tests.evaluators.test_checking import billed, chance, late, trial, world_of
from tests.questions.test_questions import market_log
from tests.questions.worlds import as_rule, often, read, visits

RNG = np.random.default_rng


class Case(NamedTuple):
    """`says` is in the printed model."""

    data: gym_ope.Dataset
    policy: Any
    says: str
    options: dict = {}  # noqa: RUF012


def thin_table():
    def safe(epsilon):
        return gym_ope.reference_policy("DenseGrid-v0", "safe", epsilon=epsilon)

    return Case(gym_ope.collect("DenseGrid-v0", safe(0.3), 10, seed=0), safe(0.7), "a table")


def masked():
    data = spring_log(choose=lambda s, rng: rng.integers(2, size=len(s)) * (s[:, 0] < 0.3))
    data = replace(data, masks=np.c_[np.ones(data.n_steps, bool), data.observations[:, 0] < 0.3])
    return Case(data, gym_ope.as_policy(lambda state, mask: int(mask[1]), TWO), "polynomial")


def records():
    data = read(visits(600, 0, steps=6, missing=0.5)[0])
    return Case(data, as_rule(data, often), "gaps in the measurements")


def dial():
    def step(states, actions, rng):
        after = np.sin(9 * states[:, ::-1]) / 2 + actions / 4
        return after, states[:, 0], after[:, 1] > 0.6

    def show(states):
        return {"place": states[:, :1].astype("f"), "pace": states[:, 1:].astype("f")}

    number, box = spaces.Box(-2, 2, (1,)), spaces.Box(0, 1, (1,))
    space, choose = spaces.Dict(place=number, pace=number), lambda s, rng: rng.random((len(s), 1))
    data = play(step, starts(150), 10, choose, show=show, space=space, action_space=box)
    policy = gym_ope.as_policy(lambda s: 0.4 + 0 * s["pace"], box, batched=True)
    return Case(data, policy, "kriging")


_MAKERS = {
    "thin table": thin_table,
    "table with memory": lambda: Case(
        world_of(billed, 1, n_states=3).log(RNG(0)), chance(0.8), "running totals"
    ),
    "one step": lambda: Case(trial(0), chance(1), "ridge"),
    "exact law": lambda: Case(
        spring_log(), gym_ope.as_policy(towards_half, TWO, batched=True), "degree 3"
    ),
    "masks": masked,
    "kriging": dial,
    "delay": lambda: Case(world_of(late, 2).log(RNG(0)), chance(0.9), "the last 2 actions"),
    "networks": lambda: Case(physics(), chance(0.9), "networks"),
    "records": records,
    "exogenous": lambda: Case(market_log(0), chance(0.9), "replayed", {"exogenous": [0]}),
}
KINDS = list(_MAKERS)


@cache
def case(kind):
    return _MAKERS[kind]()


@cache
def model_of(kind):
    return gym_ope.fit(case(kind).data, **case(kind).options)
