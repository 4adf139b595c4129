import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.envs.rollouts import exact_value, first_returns

VALUES = {
    "2019": {
        "uniform": -0.7588095898,
        "never": -0.8092422435,
        "antibiotics": -0.4049606627,
        "everything": -0.1277381065,
        "optimal": 0.4483087006,
    },
    "corrected": {
        "uniform": -0.7164353690,
        "never": -0.7591130492,
        "antibiotics": -0.3940015207,
        "everything": -0.1277381065,
        "optimal": 0.5807978723,
    },
}


def values(**options):
    env = gym.make("Sepsis-v0", **options).unwrapped
    policies = env.reference_policies()
    return {name: exact_value(env.tables, policy, 20) for name, policy in policies.items()}


@pytest.mark.parametrize(
    ("options", "rule"), [({}, "corrected"), ({"glucose_rule": "2019"}, "2019")]
)
def test_exact_values(options, rule):
    ours = values(**options)
    assert {name: ours[name] for name in VALUES[rule]} == pytest.approx(VALUES[rule], abs=1e-9)


def test_hiding_diabetes_changes_only_what_is_seen():
    seen, hidden = (gym.make_vec("Sepsis-v0", 500, hide_diabetes=hide) for hide in (False, True))
    assert (seen.single_observation_space.n, hidden.single_observation_space.n) == (1440, 720)
    np.testing.assert_array_equal(seen.reset(seed=0)[0] % 720, hidden.reset(seed=0)[0])
    actions = np.arange(500) % 8
    full, partial = seen.decode(seen.step(actions)[0]), hidden.decode(hidden.step(actions)[0])
    assert full.pop("diabetic").any()
    np.testing.assert_equal(full, partial)
    assert 0.4 < values(hide_diabetes=True)["optimal"] < VALUES["corrected"]["optimal"]


def test_start_and_final_states():
    tables = gym.make("Sepsis-v0").unwrapped.tables
    np.testing.assert_allclose(tables.probabilities.sum(axis=2), 1)
    assert np.count_nonzero(tables.start) == 74
    assert tables.start[720:].sum() == pytest.approx(0.18972896)
    assert len(np.unique(tables.next_states[tables.terminated])) == 832 + 2


@given(st.integers(0, 1439))
def test_decode_inverts_the_index(observation):
    levels = gym.make("Sepsis-v0").unwrapped.decode(observation)
    places = {"diabetic": 720, "heart_rate": 240, "blood_pressure": 80, "oxygen": 40, "glucose": 8}
    places |= {"antibiotics": 4, "vasopressors": 2, "ventilation": 1}
    assert sum(levels[name] * place for name, place in places.items()) == observation


def test_the_flags_record_the_action():
    envs = gym.make_vec("Sepsis-v0", 8)
    envs.reset(seed=0)
    flags = envs.decode(envs.step(np.arange(8))[0])
    actions = 4 * flags["antibiotics"] + 2 * flags["ventilation"] + flags["vasopressors"]
    np.testing.assert_array_equal(actions, np.arange(8))


def test_the_clinician_is_a_soft_form_of_the_discounted_optimum():
    env = gym.make("Sepsis-v0").unwrapped
    clinician, best = env.reference_policies()["clinician"], np.zeros(1440)
    np.testing.assert_allclose(np.unique(clinician), [0.05 / 7, 0.95])
    for _ in range(300):
        best = env.tables.action_values(0.99 * best).max(axis=1)
    planned = exact_value(env.tables, clinician > 0.5, 300, gamma=0.99)
    assert planned == pytest.approx(env.tables.start @ best, abs=1e-4)


@pytest.mark.parametrize("name", ["uniform", "optimal"])
def test_simulated_returns_match_the_exact_values(name):
    returns = first_returns("Sepsis-v0", name, 40_000)
    assert returns.mean() == pytest.approx(VALUES["corrected"][name], abs=4 * returns.std() / 200)
