"""Learned rewards and endings, and the trees behind them."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from gym_ope.dynamics.payoff import Payoff
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.learners.trees import Tree
from gym_ope.nuisance.log import FittedLog
from tests.dynamics.dynamics_logs import play, starts


def test_each_member_reads_its_own_trees_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    states, queries = rng.normal(size=(2, 600, 3)).astype(np.float32)
    targets, groups = 5 + np.sin(states).sum(axis=1, keepdims=True), rng.integers(2, size=600)
    inputs = Inputs(states, np.zeros((600, 0)), np.zeros(600, np.int64))
    predictor = Tree(Examples(inputs, targets, groups, np.eye(2, dtype=bool), 1))
    predictor(inputs, np.ones(600, np.int64))  # so that members are fitted out of order
    members = rng.integers(2, size=600)
    found = predictor(inputs._replace(states=queries), members)[:, 0]
    for member in range(2):
        reference = DecisionTreeRegressor(random_state=0)
        reference.fit(states[groups == member], targets[groups == member, 0])
        expected = reference.predict(queries[members == member])
        assert found[members == member] == pytest.approx(expected)


def predictions(data, fresh):
    """The mean reward and the chance of ending at the rows of `fresh`, as learned from `data`."""
    transitions = Transitions(FittedLog(data))
    payoff, encode = Payoff(transitions), transitions.coordinates.encode
    inputs = transitions.encoder.pairs(encode(fresh.observations), fresh.actions)
    return payoff(inputs, encode(fresh.next_observations), fresh.steps, 0 * fresh.steps, None)


def test_a_reward_for_progress_is_learned_beside_a_penalty_for_crashing():
    def step(states, actions, rng):
        after = 0.9 * states + 0.2 * rng.normal(size=states.shape)
        gain = np.abs(states - 0.1).sum(axis=1) - np.abs(after - 0.1).sum(axis=1)
        crashed = after[:, 0] < -0.6
        return after, np.where(crashed, -100.0, gain - 0.1 * actions), crashed

    data, fresh = (play(step, starts(200, 5, seed), 30, seed=seed) for seed in (0, 1))
    rewards, chances = predictions(data, fresh)
    running = (chances == 0) & ~fresh.terminated
    assert running.mean() > 0.9
    assert np.std((rewards - fresh.rewards)[running]) < 0.1 * fresh.rewards[running].std()
    assert np.median(rewards[fresh.terminated]) == pytest.approx(-100)


def test_one_episode_that_lingers_where_others_end_does_not_hide_the_rule():
    def step(states, actions, rng):
        after = np.column_stack([np.maximum(states[:, 0] - 0.2, 0), states[:, 1]])
        return after, np.zeros(len(after)), (after[:, 0] == 0) & (states[:, 1] == 0)

    first = np.column_stack([starts(100, 1)[:, 0] + 3, np.arange(100) == 0])
    data = play(step, first, 600, show=lambda states: states[:, :1])
    _, chances = predictions(data, data[1:])
    assert chances[data[1:].terminated].mean() > 20 * chances[~data[1:].terminated].mean()
