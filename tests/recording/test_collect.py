import os
import threading
from functools import partial

import gymnasium as gym
import joblib
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import RecordTrajectories, as_policy, collect, true_value
from gym_ope.recording import collection
from tests.recording.support import (
    SLANTED,
    UNIFORM,
    Counter,
    MaskedCounter,
    allowed,
    assert_by_step,
    assert_counts,
    assert_same,
    by_step,
    limited,
)


class Locked(Counter):
    """Cannot be pickled."""

    def __init__(self, **options):
        super().__init__(**options)
        self.lock = threading.Lock()


def vectors(make):
    kinds = {m.name: partial(SyncVectorEnv, [make] * 3, autoreset_mode=m) for m in AutoresetMode}
    return kinds | {"async": partial(AsyncVectorEnv, [make] * 2), "copies": lambda: make}


SOURCES = vectors(limited) | {"itself": partial(limited, Locked)}


def coin(observations):
    return np.full((len(observations), 2), 0.5)


COIN = as_policy(coin, gym.spaces.Discrete(2), batched=True)


@given(st.sampled_from(sorted(set(SOURCES) - {"async"})), st.integers(1, 70))
def test_the_log_has_exactly_the_episodes_asked_for(source, n_episodes):
    data = collect(SOURCES[source](), by_step, n_episodes, seed=0, info_keys=["count"])
    assert len(data) == n_episodes
    assert data.finished.all()
    assert data.reference_log_propensities is None
    np.testing.assert_array_equal(data.infos["count"], data.steps + 1)
    assert_counts(data)
    assert_by_step(data)


@pytest.mark.parametrize("source", ["copies", "vector"])
def test_short_episodes_are_not_favoured(source):
    make = partial(limited, limit=20, lengths=[1, 20])
    env = make if source == "copies" else SyncVectorEnv([make] * 200)
    data = collect(env, lambda _: [1, 0, 0], 400, seed=0)
    assert (data.lengths == 20).mean() == pytest.approx(0.5, abs=0.1)  # four standard errors


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "DenseGrid-v0"])
def test_returns_agree_with_the_exact_value(env_id):
    table = SLANTED[: gym.make(env_id).observation_space.n]
    returns = collect(env_id, table, 3000, seed=0).returns(0.95)
    error = returns.std() / np.sqrt(len(returns))
    assert returns.mean() == pytest.approx(true_value(env_id, table, gamma=0.95), abs=4 * error)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "SparseGrid-v0"])
@pytest.mark.parametrize(("is_factory", "n_episodes"), [(True, 99), (False, 2100)])
def test_the_log_depends_on_the_seed_and_not_on_the_workers(env_id, is_factory, n_episodes):
    env = (lambda: gym.Wrapper(gym.make(env_id))) if is_factory else gym.make(env_id)
    table = SLANTED[: gym.make(env_id).observation_space.n]
    data = collect(env, table, n_episodes, seed=3)
    assert_same(data, collect(env, table, n_episodes, seed=3, n_jobs=2))
    assert data.lengths.tolist() != collect(env, table, n_episodes, seed=4).lengths.tolist()


@pytest.mark.parametrize(
    ("config", "n_jobs", "is_shared"),
    [
        ({}, None, False),
        ({"n_jobs": 2}, None, True),
        ({"n_jobs": 2}, 1, False),
        ({"n_jobs": 2, "backend": "threading"}, None, False),
    ],
)
def test_workers_follow_joblibs_configuration(config, n_jobs, is_shared):
    def place(_):
        return hash((os.getpid(), threading.get_ident())) % 2**32

    def env():
        return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), place)

    with joblib.parallel_config(**config):
        places = set(collect(env, UNIFORM, 64, n_jobs=n_jobs).rewards)
    assert (places != {place(0)}) == is_shared


def test_the_policy_and_the_env_draw_from_separate_streams():
    class Echo(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return int(self.np_random.random() > 0.5), {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    logs = [collect(Echo(), np.full((2, 2), 0.5), 1, seed=seed) for seed in range(40)]
    assert 8 < sum(data.observations[0] == data.actions[0] for data in logs) < 32


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_sampling_function_gives_fresh_draws_and_no_propensities(n_jobs):
    rng = np.random.default_rng(0)
    data = collect(limited(lengths=[5]), lambda _: rng.integers(3), 64, n_jobs=n_jobs)
    assert data.log_propensities is None
    assert data[:32].actions.tolist() != data[32:].actions.tolist()


def test_global_generators_are_seeded_and_then_restored():
    def sample(_):
        return np.random.randint(3)  # noqa: NPY002

    before = np.random.get_state()  # noqa: NPY002
    assert_same(collect(limited(), sample, 9, seed=0), collect(limited(), sample, 9, seed=0))
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


def test_wrappers_options_and_edits_are_honoured():
    doubled = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward)
    assert set(collect(doubled, COIN, 5).rewards) == {2}
    short = collect(gym.make("CartPole-v1", max_episode_steps=4, sutton_barto_reward=True), COIN, 5)
    assert (short.horizon, short.lengths.tolist(), set(short.rewards)) == (4, [4] * 5, {0})
    edited = gym.make("CartPole-v1")
    edited.unwrapped.theta_threshold_radians = 0
    assert collect(edited, COIN, 5).lengths.tolist() == [1] * 5


def test_the_native_vector_form_is_used_and_follows_the_single_env(monkeypatch):
    copied = collect(lambda: gym.Wrapper(gym.make("CartPole-v1")), COIN, 500, seed=0)
    monkeypatch.delattr(type(gym.make("CartPole-v1").unwrapped), "step")
    native = collect("CartPole-v1", COIN, 2000, seed=0)
    error = copied.lengths.std() * np.sqrt(1 / 500 + 1 / 2000)
    assert native.lengths.mean() == pytest.approx(copied.lengths.mean(), abs=4 * error)
    assert (native.env_id, native.horizon) == ("CartPole-v1", 500)


def test_a_wrapper_that_closes_over_its_env_reads_that_env():
    inner = limited()
    env = gym.wrappers.TransformReward(inner, lambda _: float(inner.unwrapped.buffer[0]))
    data = collect(env, by_step, 10)
    np.testing.assert_array_equal(data.rewards, data.steps + 1)


class Rota(Counter):
    """Goes through its lengths in turn, whatever the seed."""

    def reset(self, *, seed=None, options=None):
        self.lengths = np.roll(self.lengths, 1)
        self.buffer[:] = 0, self.lengths[0]
        return self.observe(), {}


class RarelyLucky(Counter):
    """Draws from a generator that `reset` does not seed."""

    def __init__(self):
        super().__init__(lengths=[5])
        self.rng = np.random.default_rng(0)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.5 + (self.rng.random() < 0.02), *rest


class Rebuilt(Counter, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)


def test_envs_that_copies_would_misrepresent_are_run_themselves():
    assert np.bincount(collect(limited(Rota), by_step, 30).lengths).tolist() == [
        0,
        0,
        10,
        10,
        0,
        10,
    ]
    lucky = np.random.default_rng(0).random(500) < 0.02
    np.testing.assert_array_equal(collect(limited(RarelyLucky), by_step, 100).rewards, lucky + 0.5)
    edited = limited(Rebuilt)
    edited.unwrapped.lengths = [4]
    assert set(collect(edited, by_step, 9).lengths) == {4}


class Lottery(Counter):
    """Pays only at its 40th step, by a generator of its own."""

    def __init__(self, seed=None):
        super().__init__(lengths=[40])
        self.rng, self.n_resets = np.random.default_rng(seed), 0

    def reset(self, **options):
        self.n_resets += 1
        return super().reset(**options)

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        return observation, 0.5 + (ended and self.rng.random() < 0.5), ended, *rest


@pytest.mark.parametrize("given", ["env", "id", "equal seeds", "the same env"])
def test_a_private_generator_is_never_shared(given, monkeypatch):
    env = limited(Lottery, 40, seed=0)
    spec = gym.envs.registration.EnvSpec("Lottery-v0", Lottery, kwargs={"seed": 0})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    source = {
        "env": env,
        "id": spec.id,
        "equal seeds": partial(limited, Lottery, 40, seed=0),
        "the same env": lambda: env,
    }[given]
    wins = collect(source, by_step, 20, seed=0).returns() - 20
    np.testing.assert_array_equal(wins, np.random.default_rng(0).random(20) < 0.5)


def test_a_factorys_envs_play_side_by_side_within_the_horizon():
    made = []

    def factory():
        made.append(Lottery(seed=len(made)))
        return made[-1]

    assert collect(factory, by_step, 64, horizon=3).lengths.tolist() == [3] * 64
    assert max(env.n_resets for env in made) == 2


def test_a_recorder_inside_the_env_sees_every_episode():
    env = RecordTrajectories(limited(), by_step)
    assert_same(collect(env, by_step, 7), env.dataset)


def test_an_env_that_is_copied_is_left_as_it_was():
    for env, policy in ((gym.make("CartPole-v1"), COIN), (gym.make("FrozenLake-v1"), UNIFORM)):
        env.reset(seed=5)
        collect(env, policy, 3)
        twin = gym.make(env.spec)
        twin.reset(seed=5)
        np.testing.assert_equal(env.step(1), twin.step(1))


@pytest.mark.parametrize("source", vectors(None))
def test_masks_are_obeyed_and_logged(source):
    env = vectors(partial(limited, MaskedCounter))[source]()
    data = collect(env, allowed, 10, seed=0)
    getattr(env, "close", dict)()
    np.testing.assert_array_equal(data.masks, np.arange(3) != data.steps[:, None] % 3)
    np.testing.assert_allclose(np.exp(data.log_propensities), 0.5)


@pytest.mark.parametrize("source", sorted(set(SOURCES) - {"async"}))
def test_policies_see_their_own_history_and_never_a_final_observation(source):
    def rule(observation, step, history):
        assert step == len(history) == observation[0] < min(observation[1], 5)
        return (history[-1].action + 1) % 3 if history else int(observation[1]) % 3

    data = collect(SOURCES[source](), as_policy(rule, Counter.action_space, samples_only=False), 20)
    np.testing.assert_array_equal(data.actions, data.observations.sum(axis=1) % 3)


def test_a_horizon_cuts_episodes_and_an_endless_one_is_refused(monkeypatch):
    upwards = np.eye(4)[np.zeros(48, int)]
    assert collect("CliffWalking-v1", upwards, 3, horizon=7).lengths.tolist() == [7] * 3
    monkeypatch.setattr(collection, "LONGEST_EPISODE", 100)
    with pytest.raises(ValueError, match="Pass horizon"):
        collect("CliffWalking-v1", upwards, 1000)


def test_an_env_that_truncates_itself_early_still_gives_whole_episodes():
    class Impatient(Counter):
        def step(self, action):
            observation, reward, terminated, _, info = super().step(action)
            return observation, reward, terminated, observation[0] == 4, info

    data = collect(limited(Impatient, 50), by_step, 30, seed=0)
    assert data.horizon == 4
    assert data.finished.all()


def test_bad_arguments_are_refused():
    for count in (0, -1, 2.5):
        with pytest.raises(ValueError, match="n_episodes"):
            collect("FrozenLake-v1", UNIFORM, count)
    with pytest.raises(TypeError, match="not an env"):
        collect(UNIFORM, "FrozenLake-v1", 1)
    with pytest.raises(TypeError, match="not an env"):
        collect(lambda: None, UNIFORM, 1)
    with pytest.raises(ValueError, match="single env"):
        collect(SyncVectorEnv([limited]), by_step, 1, horizon=3)
