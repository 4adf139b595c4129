import gymnasium as gym
import numpy as np
import pytest
from scipy.spatial import KDTree

from tests.envs.rollouts import first_returns


def behaviour_log(envs):
    behaviour, rng = envs.reference_policies()["behaviour"], np.random.default_rng(1)
    (observations, _), steps = envs.reset(seed=0), []
    for _ in range(16):
        actions = rng.binomial(1, behaviour(observations)[:, 1])
        after, rewards, *_ = envs.step(actions)
        steps.append((observations, actions, after, rewards))
        observations = after
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


def every_sequence_of_experts(envs, log):
    """The return and error bound of all 2**16 sequences, and the index of the greedy one.

    Bit t of a sequence's index is 1 if step t uses the nearest transition. Errors are exact.
    """
    logged, logged_actions, logged_after, logged_rewards = log
    tree = KDTree(np.column_stack([logged, 1000 * logged_actions]))
    states, greedy = logged[:1], 0
    returns = drift = bounds = np.zeros(1)
    for step in range(16):
        actions = envs.reference_policies()["target"](states).argmax(axis=1)
        rows = tree.query(np.column_stack([states, 1000 * actions]))[1]
        true_after, true_rewards, _ = envs.transition(states, actions)
        crude_after, crude_rewards, _ = envs.crude_model(states, actions)
        after = np.stack([crude_after, logged_after[rows]])
        rewards = np.stack([crude_rewards, logged_rewards[rows]])
        errors = np.linalg.norm(after - true_after, axis=2)
        greedy += errors[:, greedy].argmin() << step
        bounds = (bounds + np.sqrt(2) * drift + abs(rewards - true_rewards)).ravel()
        drift, returns = (drift + errors).ravel(), (returns + rewards).ravel()
        states = after.reshape(-1, 2)
    return returns, bounds, greedy


@pytest.mark.parametrize("options", [{}, {"start_variation": 0.1, "noise": 0.02}])
def test_planning_halves_the_error_of_greedy_and_of_both_experts(options):
    envs = gym.make_vec("Navigation-v0", 20, **options)
    log = behaviour_log(envs)
    returns, bounds, greedy = every_sequence_of_experts(envs, log)
    errors = abs(returns - (141 + 16 * log[0][0].sum()))
    assert 2 * errors[bounds.argmin()] < errors[[0, -1, greedy]].min()


def test_returns_of_each_way_to_choose_experts():
    envs = gym.make_vec("Navigation-v0", 20)
    returns, bounds, greedy = every_sequence_of_experts(envs, behaviour_log(envs))
    assert returns[[0, -1, greedy, bounds.argmin()]].tolist() == [180, 102, 187.5, 123]


def test_returns_of_the_reference_policies():
    assert first_returns("Navigation-v0", "target") == 141
    assert (
        first_returns("Navigation-v0", "target", turn=3, max_episode_steps=5) == 0 + 2 + 3 + 4 + 6
    )
    assert set(first_returns("Navigation-v0", "behaviour", 40)) == {120, 240}


def test_noise_and_start_variation():
    envs = gym.make_vec("Navigation-v0", 5000, noise=0.1, start_variation=0.3)
    starts, _ = envs.reset(seed=0)
    moves = envs.step(np.ones(5000, int))[0] - starts
    assert abs(starts).max() == pytest.approx(0.3, abs=0.005)
    np.testing.assert_allclose([moves.mean(axis=0), moves.std(axis=0)], [[1, 1], [0.1, 0.1]], 0.05)
