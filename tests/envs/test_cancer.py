import gymnasium as gym
import numpy as np
import pytest

from tests.envs.rollouts import first_returns


@pytest.mark.parametrize(
    ("name", "discrete_return", "ode_diameter"),
    [
        ("never", -16.948044, 65.1805),
        ("first_10", 24.587641, 33.4677),
        ("first_16", 26.090147, 31.9978),
        ("every_third", 19.500012, 33.0498),
        ("always", 27.262964, 30.7976),
    ],
)
def test_schedules(name, discrete_return, ode_diameter):
    assert first_returns("Cancer-v0", name) == pytest.approx(discrete_return, abs=1e-6)
    shrinkage = first_returns("Cancer-v0", name, dynamics="ode")
    assert 48.33 - shrinkage == pytest.approx(ode_diameter, abs=1e-4)


def test_the_dose_penalty_is_charged_on_the_new_drug_level():
    levels = np.cumsum(0.76 ** np.arange(1, 31))
    penalised = first_returns("Cancer-v0", "always", dose_penalty=0.5)
    assert penalised == pytest.approx(27.262964 - 0.5 * levels.sum(), abs=1e-6)


def test_noise_scales_each_variable_apart_and_spares_the_reward():
    envs, doses = gym.make_vec("Cancer-v0", 10_000, noise=0.1), np.ones(10_000, int)
    observations, _ = envs.reset(seed=0)
    for _ in range(2):
        calm, calm_rewards, _ = envs.transition(observations, doses)
        observations, rewards, *_ = envs.step(doses)
        np.testing.assert_allclose(rewards, calm_rewards)
        shocks = (observations / calm - 1) / 0.1
        np.testing.assert_allclose(shocks.T @ shocks / len(shocks), np.eye(4), atol=0.06)
    assert not hasattr(envs, "reward_range")


def test_start_variation():
    starts, _ = gym.make_vec("Cancer-v0", 2000, start_variation=0.2).reset(seed=0)
    scales = starts[:, 1:3] / (7.13, 41.2)
    np.testing.assert_allclose([scales.min(), scales.max()], [0.8, 1.2], atol=0.005)
    assert abs(np.corrcoef(scales.T)[0, 1]) < 0.1
    assert not starts[:, [0, 3]].any()
