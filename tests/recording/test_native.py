"""`collect` steps arrays wherever that is sure to be the same env, and nowhere else."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.monitor import Monitor, load_results

from gym_ope import as_policy, collect
from gym_ope.recording.native import native_form, stock_factory
from tests.recording.support import UNIFORM

TOY_TEXT = [
    ("FrozenLake-v1", {}),
    ("FrozenLake-v1", {"desc": ["SFH", "SFG"], "is_slippery": False}),
    ("CliffWalkingSlippery-v1", {}),
    ("Taxi-v4", {"is_rainy": True}),
]


def uniform(env):
    n = env.action_space.n
    return as_policy(lambda o: np.full((len(o), n), 1 / n), env.action_space, batched=True)


@pytest.mark.parametrize(("env_id", "options"), TOY_TEXT)
def test_toy_text_envs_run_from_their_tables_by_the_same_law(env_id, options, monkeypatch):
    env = gym.make(env_id, max_episode_steps=12, **options)
    stepped = collect(lambda: gym.Wrapper(gym.make(env.spec)), uniform(env), 400, seed=0)
    monkeypatch.delattr(type(env.unwrapped), "step")
    data = collect(env, uniform(env), 2000, seed=0)

    assert (data.env_id, data.horizon, data.finished.all()) == (env_id, 12, True)
    assert env.unwrapped.initial_state_distrib[data.observations[data.steps == 0]].all()
    rows = data.observations, data.actions, data.next_observations, data.rewards, data.terminated
    for state, action, *outcome in set(zip(*rows, strict=True)):
        assert any(p > 0 and rest == outcome for p, *rest in env.unwrapped.P[state][action])
    for measure in (lambda log: log.returns(), lambda log: log.next_observations[log.steps == 1]):
        ours, theirs = measure(data), measure(stepped)
        error = ours.std() * np.sqrt(1 / len(ours) + 1 / len(theirs))
        assert ours.mean() == pytest.approx(theirs.mean(), abs=4 * error)
    if stepped.masks is None:
        assert data.masks is None
    else:
        expected = [env.unwrapped.action_mask(state) for state in data.observations[:500]]
        np.testing.assert_array_equal(data.masks[:500], expected)


def test_edited_tables_are_honoured():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.P[0] = {action: [(1.0, 3, 0.5, True)] for action in range(4)}
    assert collect(env, UNIFORM, 5).rewards.tolist() == [0.5] * 5
    # Gymnasium gives the first outcome whatever probability is left over.
    env.unwrapped.P[0] = {action: [(0, 3, 0.5, True), (0.5, 3, 1, True)] for action in range(4)}
    assert set(collect(env, UNIFORM, 50, seed=0).rewards) == {0.5, 1}


def test_infos_come_from_the_env_itself():
    data = collect("FrozenLake-v1", UNIFORM, 5, info_keys=["prob"])
    np.testing.assert_allclose(data.infos["prob"], 1 / 3)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "SparseGrid-v0"])
@pytest.mark.parametrize("wrap", [lambda env: env, Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_an_instance_that_has_been_used_or_only_counted_still_runs_as_arrays(env_id, wrap):
    env = wrap(gym.make(env_id))
    env.reset(seed=1)
    env.step(0)
    assert native_form(env, 10)(3).num_envs == 3


def test_a_monitor_with_a_file_sees_every_episode(tmp_path):
    env = Monitor(gym.make("FrozenLake-v1"), str(tmp_path))
    data = collect(env, UNIFORM, 6, seed=0)
    env.close()
    assert sorted(load_results(tmp_path)["l"]) == sorted(data.lengths)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("layer", [lambda env: env, lambda env: env.unwrapped])
@pytest.mark.parametrize("method", ["step", "reset", "action_masks"])
def test_a_method_set_on_any_layer_rules_arrays_out(env_id, layer, method):
    env = gym.make(env_id)
    setattr(layer(env), method, getattr(layer(env), method, np.ones))
    assert native_form(env, 10) is None


def test_what_tables_or_arguments_do_not_show_rules_arrays_out():
    heavy = gym.make("CartPole-v1")
    heavy.unwrapped.gravity = 20.0
    assert native_form(heavy, 10) is None
    assert native_form(gym.make("Taxi-v4", fickle_passenger=True), 10) is None


def edit(name, value):
    return lambda core: setattr(core, name, value)


@pytest.mark.parametrize(
    ("env_id", "package", "change"),
    [
        ("Pendulum-v1", "gymnasium", edit("g", 1.0)),
        ("Acrobot-v1", "gymnasium", edit("LINK_MASS_2", 3.0)),
        ("Acrobot-v1", "gymnasium", edit("_terminal", lambda: False)),
        ("Blackjack-v1", "gymnasium", edit("sab", False)),
        ("Ant-v5", "mujoco", edit("_terminate_when_unhealthy", False)),
        ("Hopper-v5", "mujoco", lambda core: core.model.body_mass.fill(9)),
        ("LunarLander-v3", "Box2D", edit("gravity", -3.0)),
        ("BipedalWalker-v3", "Box2D", lambda core: setattr(core.world, "gravity", (0, -3))),
    ],
)
@pytest.mark.filterwarnings("ignore:builtin type:DeprecationWarning")
def test_a_stock_env_is_rebuilt_until_it_is_edited(env_id, package, change):
    pytest.importorskip(package)
    env = gym.make(env_id)
    env.reset(seed=1)
    env.step(env.action_space.sample())
    rebuilt = stock_factory(env, 10)()
    np.testing.assert_equal(rebuilt.reset(seed=2)[0], env.reset(seed=2)[0])
    change(env.unwrapped)
    assert stock_factory(env, 10) is None


def test_a_subclass_or_a_patched_class_runs_itself(monkeypatch):
    class Doubled(CartPoleEnv):
        def step(self, action):
            observation, reward, *rest = stock_step(self, action)
            return observation, 2 * reward, *rest

    stock_step = CartPoleEnv.step
    env = gym.make(replace(gym.spec("CartPole-v1"), entry_point=Doubled))
    assert set(collect(env, uniform(env), 3).rewards) == {2}
    monkeypatch.setattr(CartPoleEnv, "step", Doubled.step)
    assert set(collect("CartPole-v1", uniform(env), 3).rewards) == {2}
