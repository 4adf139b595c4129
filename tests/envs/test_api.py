import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as sb3_check_env

from tests.envs.rollouts import probabilities

LIMITS = {
    "SparseGrid-v0": 100,
    "DenseGrid-v0": 100,
    "Cancer-v0": 30,
    "HIV-v0": 200,
    "Sepsis-v0": 20,
    "Navigation-v0": 16,
}
VARIANTS = [(env_id, {}) for env_id in LIMITS] + [
    ("DenseGrid-v0", {"size": (5, 7), "pits": [(2, 2)], "slip": 0.5, "reward_density": 0.3}),
    ("Cancer-v0", {"dose_penalty": 2.0, "start_variation": 1.0}),
    ("Cancer-v0", {"dynamics": "ode", "start_variation": 1.0}),
    ("Cancer-v0", {"noise": 1.0}),
    ("Cancer-v0", {"dynamics": "ode", "noise": 1.0}),
    ("HIV-v0", {"start_variation": 0.5, "patient": {"k1": 1e-6}}),
    ("Sepsis-v0", {"glucose_rule": "2019", "hide_diabetes": True}),
    ("Navigation-v0", {"start_variation": 0.2, "noise": 0.1, "max_episode_steps": 150}),
]
every_variant = pytest.mark.parametrize(("env_id", "options"), VARIANTS)
every_env = pytest.mark.parametrize("env_id", LIMITS)


@every_variant
@pytest.mark.filterwarnings("error")
def test_both_checkers_pass_without_a_warning(env_id, options):
    check_env(gym.make(env_id, **options).unwrapped)
    sb3_check_env(gym.make(env_id, render_mode="rgb_array", **options), skip_render_check=False)


@every_env
def test_sb3_trains_and_its_actions_are_accepted(env_id):
    model = PPO("MlpPolicy", env_id, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(64)
    env = gym.make(env_id)
    action, _ = model.predict(env.reset(seed=0)[0])
    assert env.step(action)[0] in env.observation_space
    assert all(weights.isfinite().all() for weights in model.policy.parameters())


@every_variant
def test_a_vector_of_one_repeats_the_single_env(env_id, options):
    env, envs = gym.make(env_id, **options), gym.make_vec(env_id, 1, **options)
    np.testing.assert_array_equal(env.reset(seed=3)[0], envs.reset(seed=3)[0][0])
    for action in np.random.default_rng(0).integers(env.action_space.n, size=200):
        single, batched = env.step(action)[:4], envs.step([action])[:4]
        for value, values in zip(single, batched, strict=True):
            np.testing.assert_allclose(value, values[0], rtol=1e-12, atol=1e-12)
        if single[2] or single[3]:
            break
    assert single[2] or single[3]


@every_variant
def test_steps_stay_within_the_declared_bounds(env_id, options):
    envs, rng = gym.make_vec(env_id, 100, **options), np.random.default_rng(0)
    low, high = getattr(envs, "reward_range", (-1e300, 1e300))
    leaning = np.linspace(0, 1, 100)
    envs.reset(seed=0)
    for _ in range(200):
        actions = rng.binomial(envs.single_action_space.n - 1, leaning)
        observations, rewards, *_ = envs.step(actions)
        assert observations in envs.observation_space
        assert low <= rewards.min() <= rewards.max() <= high


@every_variant
def test_reference_policies_give_probabilities_and_can_be_sent_to_workers(env_id, options):
    envs = gym.make_vec(env_id, 5, **options)
    observations, _ = envs.reset(seed=0)
    for policy in pickle.loads(pickle.dumps(envs.reference_policies())).values():
        chances = probabilities(policy, observations, 3)
        assert chances.shape == (5, envs.single_action_space.n)
        assert chances.min() >= 0
        np.testing.assert_allclose(chances.sum(axis=1), 1)


@every_env
@pytest.mark.parametrize("mode", ["ansi", "rgb_array"])
def test_frames_follow_the_state(env_id, mode):
    env, envs = gym.make(env_id, render_mode=mode), gym.make_vec(env_id, 2, render_mode=mode)
    env.reset(seed=0)
    first = env.render()
    env.unwrapped.state = env.unwrapped.state * 0 + 2
    assert np.shape(env.render()) == np.shape(first)
    assert not np.array_equal(env.render(), first)
    envs.reset(seed=0)
    assert [np.shape(frame) for frame in envs.render()] == [np.shape(first)] * 2


@every_env
def test_time_limits(env_id):
    assert gym.make(env_id).spec.max_episode_steps == LIMITS[env_id]
    assert gym.make_vec(env_id).max_episode_steps == LIMITS[env_id]
    assert gym.make_vec(env_id, max_episode_steps=None).max_episode_steps == LIMITS[env_id]
    assert gym.make_vec(env_id, max_episode_steps=-1).max_episode_steps is None


def test_autoreset_and_truncation_match_sync_vector_env():
    options = {"size": (2, 3), "slip": 0.0, "reward_density": 1.0, "max_episode_steps": 4}
    native, sync = (gym.make_vec("DenseGrid-v0", 20, mode, **options) for mode in (None, "sync"))
    assert native.metadata["autoreset_mode"] == sync.metadata["autoreset_mode"]
    native.reset(seed=0)
    sync.reset(seed=0)
    endings = set()
    for step, actions in enumerate(np.random.default_rng(0).integers(4, size=(60, 20))):
        ours, theirs = native.step(actions)[:4], sync.step(actions)[:4]
        np.testing.assert_array_equal(ours, theirs)
        endings |= set(zip(*ours[2:], strict=True))
        if step % 7 == 0:
            ours, theirs = (e.reset(options={"reset_mask": actions < 2})[0] for e in (native, sync))
            np.testing.assert_array_equal(ours, theirs)
    assert len(endings) == 4


@every_env
def test_a_caller_may_overwrite_what_the_vector_env_returns(env_id):
    kept, spoiled = gym.make_vec(env_id, 3), gym.make_vec(env_id, 3)
    kept.reset(seed=0)
    spoiled.reset(seed=0)[0][:] = 1
    for _ in range(3):
        for expected, array in zip(kept.step([1] * 3)[:4], spoiled.step([1] * 3)[:4], strict=True):
            np.testing.assert_array_equal(array, expected)
            array[:] = 1


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
@pytest.mark.parametrize(
    ("env_id", "name", "value"),
    [
        ("SparseGrid-v0", "size", 4),
        ("SparseGrid-v0", "size", (3, 1)),
        ("SparseGrid-v0", "size", (3.5, 4)),
        ("SparseGrid-v0", "size", (10**6, 10**6)),
        ("SparseGrid-v0", "pits", 2),
        ("SparseGrid-v0", "pits", (1, 1)),
        ("SparseGrid-v0", "pits", [(0, 4)]),
        ("SparseGrid-v0", "pits", [(2, 3)]),
        ("SparseGrid-v0", "slip", 1.1),
        ("DenseGrid-v0", "reward_density", "high"),
        ("DenseGrid-v0", "pit_reward", -np.inf),
        ("Cancer-v0", "dynamics", "euler"),
        ("Cancer-v0", "noise", np.nan),
        ("Cancer-v0", "dose_penalty", -1),
        ("HIV-v0", "start_variation", 5),
        ("HIV-v0", "patient", 20),
        ("HIV-v0", "patient", {"k3": 1.0}),
        ("HIV-v0", "patient", {"k1": -1e-7}),
        ("Sepsis-v0", "glucose_rule", "new"),
        ("Sepsis-v0", "hide_diabetes", "no"),
        ("Navigation-v0", "turn", 2.5),
    ],
)
def test_a_bad_option_is_named(make, env_id, name, value):
    with pytest.raises(ValueError, match=name):
        make(env_id, **{name: value})


@pytest.mark.parametrize("name", ["num_envs", "max_episode_steps", "render_mode"])
def test_a_bad_vector_option_is_named(name):
    with pytest.raises(ValueError, match=name):
        gym.make_vec("SparseGrid-v0", **{name: 0})


@every_env
@pytest.mark.parametrize("action", [-1, 8, 0.5, [0, 1]])
def test_bad_actions_are_refused(env_id, action):
    for env, given in (gym.make(env_id), action), (gym.make_vec(env_id, 2), [action, action]):
        env.reset(seed=0)
        with pytest.raises(ValueError, match="Action"):
            env.step(given)


def test_stepping_before_reset_is_refused():
    with pytest.raises(gym.error.ResetNeeded):
        gym.make_vec("SparseGrid-v0").step([0])


@pytest.mark.parametrize("env_id", ["Cancer-v0", "HIV-v0", "Navigation-v0"])
def test_transition_predicts_the_step_and_changes_nothing(env_id):
    envs = gym.make_vec(env_id, 6, start_variation=0.3)
    observations, _ = envs.reset(seed=0)
    before, actions = observations.copy(), np.arange(6) % envs.single_action_space.n
    predicted = envs.transition(observations, actions)
    np.testing.assert_array_equal(observations, before)
    for ours, real in zip(predicted, envs.step(actions)[:3], strict=True):
        np.testing.assert_allclose(ours, real, rtol=1e-9)
    assert envs.transition(observations[:0], actions[:0])[0].shape == before[:0].shape
    for wrong in observations[0], observations * np.nan:
        with pytest.raises(ValueError, match="Observations must"):
            envs.transition(wrong, actions)


def test_registration_and_the_finite_envs_need_no_heavy_library():
    script = (
        "import sys, gymnasium as gym\n"
        "for name in 'SparseGrid', 'Sepsis':\n"
        "    env = gym.make(f'gym_ope:{name}-v0', render_mode='rgb_array')\n"
        "    env.reset(), env.render()\n"
        "print({'numba', 'scipy', 'matplotlib', 'pygame'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
