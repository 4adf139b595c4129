import gymnasium as gym
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from tests.envs.rollouts import first_returns

UNHEALTHY = (163572.752, 4.99542353, 11944.9431, 45.5990142, 63918.5958, 23.5439779)
HEALTHY = (967838.671, 620.518258, 76.0120976, 6.0917816, 415.375649, 353108.035)
EARLY_INFECTION = (1e6, 3198, 1e-4, 1e-4, 1, 10)
LOG_RANGES = (4, 6), (0, 3.5), (-6, 5.5), (-6, 3.5), (-5, 6.3), (1, 5.7)


def radau(state, action, k1=8e-7, b_e=0.3):
    u1, u2 = 0.7 * (action % 2), 0.3 * (action // 2)

    def rates(_, y):
        t1, t2, i1, i2, v, e = y
        new1, new2, i = (1 - u1) * k1 * t1 * v, (1 - 0.34 * u1) * 1e-4 * t2 * v, i1 + i2
        return [
            1e4 - 0.01 * t1 - new1,
            31.98 - 0.01 * t2 - new2,
            new1 - 0.7 * i1 - 1e-5 * e * i1,
            new2 - 0.7 * i2 - 1e-5 * e * i2,
            (1 - u2) * 70 * i - 13 * v - new1 - new2,
            1 + e * (b_e * i / (i + 100) - 0.25 * i / (i + 500) - 0.1),
        ]

    return solve_ivp(rates, (0, 5), state, "Radau", rtol=1e-7, atol=1e-30).y[:, -1]


def step(state, action, **options):
    env = gym.make("HIV-v0", **options).unwrapped
    observations, rewards, _ = env.transition(np.log10([state]), [action])
    return 10 ** observations[0], rewards[0]


@given(st.tuples(*(st.floats(*r).map(lambda x: 10**x) for r in LOG_RANGES)), st.integers(0, 3))
@example(EARLY_INFECTION, 0)
@example(EARLY_INFECTION, 3)
@example(HEALTHY, 1)
@example(UNHEALTHY, 2)
def test_one_step_matches_radau(state, action):
    np.testing.assert_allclose(step(state, action)[0], radau(state, action), rtol=2e-5)


def test_the_viral_spike_after_long_treatment_matches_radau():
    env = gym.make("HIV-v0")
    env.reset(seed=0)
    states = [10 ** env.step(action)[0] for action in [3] * 100 + [0] * 4][99:]
    assert max(state[4] for state in states) > 10 * UNHEALTHY[4]
    np.testing.assert_allclose(states[1:], [radau(state, 0) for state in states[:-1]], rtol=2e-5)


@pytest.mark.parametrize("state", [UNHEALTHY, HEALTHY])
def test_steady_states_hold(state):
    np.testing.assert_allclose(step(state, 0)[0], state, rtol=1e-5)


def test_an_uninfected_patient_has_a_finite_observation():
    env = gym.make("HIV-v0").unwrapped
    env.state = np.array([1e6, 3198, 0, 0, 0, 10])
    np.testing.assert_allclose(env.step(0)[0], [6, np.log10(3198), -20, -20, -20, 1])


def test_patient_parameters_and_drug_costs():
    state, reward = step(UNHEALTHY, 3, patient={"b_E": 0.4, "k1": 1e-6}, r2=20_000)
    np.testing.assert_allclose(state, radau(UNHEALTHY, 3, k1=1e-6, b_e=0.4), rtol=2e-5)
    assert reward == pytest.approx(1000 * state[5] - 0.1 * state[4] - 9800 - 1800)


@pytest.mark.parametrize(("name", "expected"), [("always", 7021980.1), ("cycle", 849261.66)])
def test_returns_of_fixed_schedules(name, expected):
    assert first_returns("HIV-v0", name) == pytest.approx(expected, rel=1e-5)


def test_feedback_far_outdoes_constant_treatment_from_varied_starts():
    returns = first_returns("HIV-v0", "feedback", 50, start_variation=0.05)
    assert len(set(returns)) == 50
    assert np.median(returns) > 500 * first_returns("HIV-v0", "always")


def test_an_absurd_state_is_refused():
    with pytest.raises(ValueError, match="too stiff"):
        step([1e18] * 6, 0)
