"""Every kind of observation, action and policy goes through the same evaluators."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import gym_ope
from gym_ope.evaluators import DR, FQE, PDIS, SCOPE, Auto
from tests.coverage import admits
from tests.evaluators.test_known_faults import DIRECT, WEIGHTED, each

BOX = spaces.Box(-2, 2, (1,), np.float64)


class Drift(gym.Env):
    """A point on a line is pushed three times, and paid for where it lands."""

    def __init__(self, action_space, show=None, observation_space=None):
        self.action_space, self.show = action_space, show or (lambda x: np.array([x]))
        self.observation_space = observation_space or spaces.Box(-50, 50, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal()
        return self.show(self.x), {}

    def step(self, action):
        self.x = 0.5 * self.x + float(np.sum(action)) + 0.2 * self.np_random.normal()
        return self.show(self.x), self.x, False, False, {}


def study(env, behaviour, target, size=500):
    env = gym.wrappers.TimeLimit(env, 3)
    truth = gym_ope.true_value(env, target, n_episodes=4000)
    return gym_ope.collect(env, behaviour, size, seed=0), target, truth


def push(space, amount, **options):
    return gym_ope.as_policy(lambda _: amount, space, **options)


def close(evaluator, data, target, truth, within=0.6):
    estimate = evaluator.evaluate(data, target)
    low, high = estimate.interval
    assert low - 3 * truth.standard_error <= truth <= high + 3 * truth.standard_error
    assert abs(estimate.value - truth) < max(within, 3 * estimate.standard_error)
    return estimate


@pytest.fixture(
    scope="module",
    params=[
        (BOX, np.array([0.3])),
        (spaces.Discrete(3, start=-1), 1),
        (spaces.MultiDiscrete([2, 3]), np.array([1, 2])),
        (spaces.MultiBinary(2), np.array([1, 0], np.int8)),
    ],
    ids=["Box", "Discrete", "MultiDiscrete", "MultiBinary"],
)
def acting(request):
    space, action = request.param
    wide, narrow = ({"noise": 1.0}, {"noise": 0.7})
    if space is not BOX:
        wide, narrow = {"epsilon": 0.8}, {"epsilon": 0.4}
    return study(Drift(space), push(space, action, **wide), push(space, action, **narrow))


@each(WEIGHTED + DIRECT)
def test_every_action_space(evaluator, acting):
    close(evaluator, *acting)


@each([PDIS(weighted=True), DR(), SCOPE(), FQE(), Auto()])
def test_without_propensities(evaluator, acting):
    data, target, truth = acting
    bare = replace(data, log_propensities=None, behaviour_probabilities=None)
    estimate = close(evaluator, bare, target, truth)
    assert "no hidden confounding" in estimate.warnings[-1]
    assert estimate.lower_bound() == -np.inf


@pytest.fixture(scope="module")
def point_target():
    return study(Drift(BOX), push(BOX, np.array([0.0]), noise=0.8), push(BOX, np.array([0.5])))


@each(WEIGHTED + DIRECT)
def test_a_deterministic_continuous_target(evaluator, point_target):
    estimate = close(evaluator, *point_target)
    assert evaluator in DIRECT or "bandwidth" in estimate.diagnostics


def picture(x):
    return (255 * np.exp(-((np.linspace(-4, 6, 144) - x) ** 2))).astype(np.uint8).reshape(12, 12, 1)


@pytest.mark.parametrize(
    ("show", "space"),
    [
        (picture, spaces.Box(0, 255, (12, 12, 1), np.uint8)),
        (
            lambda x: {"x": np.array([1e9 * x, 7.0]), "sign": int(x > 0)},
            spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,), np.float64), sign=spaces.Discrete(2)),
        ),
    ],
    ids=["image", "Dict with a huge and a constant feature"],
)
def test_every_observation_space(show, space):
    actions = spaces.Discrete(2)
    wide, narrow = push(actions, 1, epsilon=1.0), push(actions, 1, epsilon=0.4)
    case = study(Drift(actions, show, space), wide, narrow, 300)
    for evaluator in (DR(), SCOPE(), FQE(), Auto()):
        close(evaluator, *case)


@pytest.mark.parametrize(
    "rule",
    [
        lambda state, step: [0.1, 0.9] if step == 0 else [0.8, 0.2],
        lambda state, history: [0.2, 0.8] if history and history[-1].action else [0.6, 0.4],
    ],
    ids=["step", "history"],
)
def test_targets_that_see_more_than_the_observation(rule):
    actions = spaces.Discrete(2)
    case = study(Drift(actions), push(actions, 1, epsilon=1.0), gym_ope.as_policy(rule, actions))
    for evaluator in (DR(), SCOPE(), FQE(), Auto()):
        close(evaluator, *case, within=0.25)


def test_a_log_may_mix_behaviours_of_which_some_are_unknown():
    grid = "SparseGrid-v0"
    near, far, target = (gym_ope.reference_policy(grid, "safe", epsilon=e) for e in (0.2, 0.6, 0.1))
    known, unknown = (gym_ope.collect(grid, p, 400, seed=i) for i, p in enumerate((near, far)))
    bare = replace(unknown, log_propensities=None, behaviour_probabilities=None)
    truth = gym_ope.true_value(grid, target, gamma=0.98)
    for other in (unknown, bare):
        data = gym_ope.Dataset.concatenate([known, other])
        for evaluator in (PDIS(weighted=True), DR(), FQE()):
            estimate = evaluator.evaluate(data, target, gamma=0.98)
            assert admits(estimate, truth)
            assert evaluator == PDIS(weighted=True) or abs(estimate.value - truth) < 0.3
