"""The weighted evaluators against plain loops and exact values."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_ope.evaluators import DR, FQE, IS, MRDR, PDIS, SCOPE
from gym_ope.evaluators.base import solve
from gym_ope.evaluators.weighted import scorer
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.evaluators.logs import log_of, plain_estimate, random_episodes


@settings(max_examples=40, deadline=None)
@given(st.integers(0, 2**31), st.floats(0, 1), st.booleans())
def test_agrees_with_a_plain_loop(seed, gamma, weighted):
    rng = np.random.default_rng(seed)
    behaviour, target = rng.dirichlet([3, 3, 3], (2, 4))
    episodes, phi = random_episodes(rng, behaviour, rng.integers(1, 9), 6), rng.normal(size=4)
    data = log_of(episodes, 4, 3)
    for evaluator, options in [
        (IS(weighted=weighted), {"whole": True}),
        (PDIS(weighted=weighted), {}),
        (SCOPE(weighted=weighted, potential=phi), {"potential": phi}),
    ]:
        expected = plain_estimate(episodes, target, gamma, weighted=weighted, **options)
        assert evaluator.evaluate(data, target, gamma=gamma).value == pytest.approx(expected)


def test_doubly_robust_agrees_with_its_recursion():
    rng = np.random.default_rng(0)
    behaviour, target = rng.dirichlet([3, 3], (2, 3))
    episodes = random_episodes(rng, behaviour, 30, 5)
    problem = Problem(FittedLog(log_of(episodes, 3), 0.9), target)
    q, v, _ = problem.held_out_values().control
    total, row = 0.0, len(q)
    for episode in reversed(episodes):
        later = 0.0
        for state, action, reward, chance in reversed(episode):
            row -= 1
            later = v[row] + target[state, action] / chance * (reward + 0.9 * later - q[row])
        total += later
    assert solve(DR(), problem).value == pytest.approx(total / 30)


def test_self_normalised_influence_is_the_derivative_in_an_episode():
    rng = np.random.default_rng(1)
    behaviour, target = rng.dirichlet([5, 5], (2, 3))
    episodes = random_episodes(rng, behaviour, 6, 5)
    value, influence = scorer(Problem(FittedLog(log_of(episodes, 3), 0.9), target)).normalised(None)
    for episode, expected in zip(episodes, influence, strict=True):
        nudged = plain_estimate([*episodes * 500, episode], target, 0.9, weighted=True)
        assert (nudged - value) * 3001 == pytest.approx(expected, rel=0.01, abs=1e-3)


BEHAVIOUR, TARGET = np.array([[0.5, 0.5], [0.3, 0.7]]), np.array([[0.2, 0.8], [0.9, 0.1]])
# (chance, next state or None for the end, reward) for each state and action.
MOVES = {
    (0, 0): [(1.0, 1, 1.0)],
    (0, 1): [(0.6, 0, -1.0), (0.4, None, 4.0)],
    (1, 0): [(1.0, None, 2.0)],
    (1, 1): [(1.0, 0, 0.5)],
}


def every_episode(policy, state=0, steps=2):
    for action in range(2):
        for chance, following, reward in MOVES[state, action]:
            first, mass = (state, action, reward, BEHAVIOUR[state, action]), policy[state, action]
            if following is None or steps == 1:
                yield mass * chance, [first]
                continue
            for later, rest in every_episode(policy, following, steps - 1):
                yield mass * chance * later, [first, *rest]


@pytest.mark.parametrize(
    "evaluator", [IS(), PDIS(), DR(), MRDR(), SCOPE(), SCOPE(potential=[3.0, -7.0])], ids=repr
)
def test_unbiased_over_every_log_of_two_episodes(evaluator):
    truth = sum(
        mass * sum(0.9**t * step[2] for t, step in enumerate(episode))
        for mass, episode in every_episode(TARGET)
    )
    mean = sum(
        first * second * evaluator.evaluate(log_of(pair, 2, horizon=2), TARGET, gamma=0.9).value
        for (first, one), (second, other) in product(list(every_episode(BEHAVIOUR)), repeat=2)
        for pair in [[one, other]]
    )
    assert mean == pytest.approx(truth, abs=1e-12)


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 2**31), st.floats(0, 1), st.booleans())
def test_a_table_solves_the_empirical_mdp(seed, gamma, by_step):
    rng = np.random.default_rng(seed)
    data = log_of(random_episodes(rng, np.full((2, 2), 0.5), 60, 4), 2, horizon=6)
    target = np.broadcast_to(rng.dirichlet([1, 1], (6 if by_step else 1, 2)), (6, 2, 2))
    values = np.zeros(2)
    for step in reversed(range(6)):
        backed_up = data.rewards + gamma * values[data.next_observations] * ~data.terminated
        q = [
            [backed_up[(data.observations == s) & (data.actions == a)].mean() for a in range(2)]
            for s in range(2)
        ]
        values = (target[step] * q).sum(axis=1)
    expected = values[data.observations[data.offsets[:-1]]].mean()
    estimate = FQE().evaluate(data, target if by_step else target[0], gamma=gamma)
    assert estimate.diagnostics["model_value"] == pytest.approx(expected)
