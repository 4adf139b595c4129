import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces

from gym_ope.errors import PolicyError
from gym_ope.policies import Decision, Distribution, Policy, as_policy, check_policy, replay
from gym_ope.policies.distributions import ClippedGaussian
from tests.policies.support import THREE, TORQUE, VECTOR, Noise, vectors

CLOCK = np.eye(3)[:, None].repeat(2, axis=1)  # Takes action t at step t, in both states.


def test_predict_counts_steps_until_it_is_reset():
    policy = as_policy(CLOCK)
    assert [policy.predict(0)[0] for _ in range(3)] == [0, 1, 2]
    policy.reset()
    assert policy.predict([0, 1])[0].tolist() == [0, 0]
    policy.reset(rows=[1])
    assert policy.predict([0, 1])[0].tolist() == [1, 0]
    assert policy.predict([0, 1], episode_start=np.array([True, False]))[0].tolist() == [0, 1]
    with pytest.raises(PolicyError, match="reset"):
        policy.predict(0)


def test_a_caller_who_hands_back_the_state_starts_over_with_none():
    policy, actions = as_policy(CLOCK), []
    for _ in range(2):
        state = None
        for _ in range(3):
            action, state = policy.predict(0, state)
            actions.append(action)
    assert actions == [0, 1, 2, 0, 1, 2]


def test_the_last_prediction_is_a_private_copy_of_what_was_drawn_from():
    policy = as_policy(lambda s: s[:2], TORQUE, noise=0.1, seed=0)
    policy.check_observation_space(VECTOR)
    observation = np.float32([1, 0.2, 0])
    action, state = policy.predict(observation)
    assert action in TORQUE
    assert state is None
    taken, observation[:], action[:] = action.copy(), 0, 0
    last = policy.last_prediction
    np.testing.assert_array_equal(last.observation, np.float32([[1, 0.2, 0]]))
    np.testing.assert_array_equal(last.action, [taken])
    assert last.distribution.has_density
    policy.predict(vectors(4), deterministic=True)
    assert not policy.last_prediction.distribution.has_density
    with pytest.raises(PolicyError, match=r"shape \(2,\)"):
        policy.predict(np.zeros(2))


def test_a_seed_repeats_but_does_not_share_the_stream_of_an_env():
    first, second = (as_policy([[0.5, 0.5]], seed=3).predict([0] * 64)[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert (first != (np.random.default_rng(3).random(64) >= 0.5)).any()


@dataclass
class Fixed(Distribution):
    actions: np.ndarray

    def sample(self, rng):
        return self.actions

    def log_prob(self, actions):
        return np.where(actions == self.actions, 0.0, -np.inf)

    def mode(self):
        return self.actions

    def take(self, rows):
        return Fixed(self.actions[rows])


class RunningTotal(Policy):
    action_space, uses_memory = THREE, True

    def decide(self, context):
        total = context.observations.copy()
        if context.memory is not None:
            total += context.memory * (context.steps > 0)
        return Decision(Fixed(total % 3), total)


def test_a_users_own_policy_and_distribution_replay_in_log_order():
    states = np.array([1, 2, 2, 2, 1, 1])
    played = replay(RunningTotal(), states, states, np.array([0, 1, 4, 6]))
    assert played.next_memory.tolist() == [1, 2, 4, 6, 1, 2]
    assert played.context.memory[played.context.steps > 0].tolist() == [2, 4, 1]
    assert played.distribution.mode().tolist() == [1, 2, 1, 0, 1, 2]
    picked = played.distribution.take([3, 0, 2])
    assert np.exp(picked.log_prob(np.array([0, 0, 1]))).tolist() == [1, 0, 1]


def test_check_policy_passes_a_true_account_of_a_loop_and_fails_a_false_one():
    rng = np.random.default_rng(0)

    def loop(observation):
        return rng.integers(3) if rng.random() < 0.3 else 0

    assert check_policy(lambda s: 0, Noise(), act=loop, epsilon=0.3).p_value > 1e-6
    with pytest.raises(PolicyError, match=r"took action \d in .*the policy gives it"):
        check_policy(lambda s: 0, Noise(), act=loop, epsilon=0.1)
    with pytest.raises(PolicyError, match="no chance"):
        check_policy(lambda s: 0, vectors(3), THREE, act=loop)
    with pytest.raises(PolicyError, match="component 0"):
        check_policy(lambda s: [0, 0], Noise(TORQUE), act=lambda s: [0.01, 0], n_draws=100)


def test_check_policy_finds_a_density_that_disagrees_with_its_own_draws():
    class Doubled(ClippedGaussian):
        def log_prob(self, actions):
            return super().log_prob(actions) + np.log(2)

    def rule(states):
        return Doubled(states[:, :1], 1.0, spaces.Box(-2, 2))

    with pytest.raises(PolicyError, match="times as dense"):
        check_policy(rule, "Pendulum-v1", batched=True)


def test_strings_name_functions_and_tables(tmp_path, monkeypatch):
    (tmp_path / "ward_rules.py").write_text("def cautious(state):\n    return 2\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "night_rules.py").write_text("table = [[0, 1, 0]]\n")
    np.save(tmp_path / "table.npy", [[1.0, 0, 0]])
    (tmp_path / "notes.zip").write_text("not a zip")
    monkeypatch.chdir(tmp_path)
    sources = ["table.npy", "more/night_rules.py:table", "ward_rules:cautious"]
    assert [as_policy(source, THREE).predict(0)[0] for source in sources] == [0, 1, 2]
    for source, message in {
        "missing.zip": "no saved policy",
        "notes.zip": "not a saved Stable-Baselines3 model",
        "ward_rules:bold": "has no 'bold'",
        "absent_rules:bold": "Cannot import",
    }.items():
        with pytest.raises(PolicyError, match=message):
            as_policy(source, THREE)


def test_tables_and_functions_load_no_heavy_library():
    code = (
        "import sys, gym_ope; gym_ope.as_policy([[0.5, 0.5]], epsilon=0.1).predict(0);"
        "print({'torch', 'sklearn', 'pandas', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
