"""Saved networks, d3rlpy algorithms and RL Zoo runs act as their own packages run them."""

import pickle
import random
import shutil
import sys
from collections import OrderedDict

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium import spaces
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from scipy import special
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from gym_ope import Dataset, collect
from gym_ope.batches import take
from gym_ope.errors import PolicyError
from gym_ope.evaluators import PDIS
from gym_ope.policies import as_policy, replay
from tests.policies.support import THREE, TORQUE, Noise, at_start, make_model, vectors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
STATES = vectors(20)


class Actor(nn.Module):
    """An SB3 network as its manual exports it: actions, values and log-probabilities."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observations):
        return self.network(observations, deterministic=True)


def save_onnx(module, inputs, path, **options):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    torch.onnx.export(module, inputs, path, dynamo=False, **options)


def export(module, path, n_rows=1):
    example = (torch.zeros(n_rows, 3),)
    if path.suffix == ".onnx":
        save_onnx(module, example, path)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(module.eval(), example), path)
    else:
        torch.jit._trace.trace(module.eval(), example).save(path)
    return path


@pytest.mark.parametrize("name", ["network.pt", "network.onnx", "network.pt2"])
@pytest.mark.parametrize("n_rows", [1, 7])
def test_a_saved_network_gives_its_logits_values_or_one_hot_states(name, n_rows, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 3))
    scores = module(torch.as_tensor(STATES)).detach().numpy()
    path = export(module, tmp_path / name, n_rows)
    policy = pickle.loads(cloudpickle.dumps(as_policy(path, THREE)))
    found = at_start(policy, STATES.astype(np.float64)).probabilities
    np.testing.assert_allclose(found, special.softmax(scores, axis=1), atol=1e-6)
    greedy = at_start(as_policy(path, THREE, outputs="values"), STATES).probabilities
    np.testing.assert_array_equal(greedy, np.eye(3)[scores.argmax(1)])
    expected = module(torch.eye(3)).softmax(1).detach()
    np.testing.assert_allclose(at_start(policy, np.arange(3)).probabilities, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["agent.pt", "agent.onnx"])
@pytest.mark.parametrize("space", [THREE, TORQUE])
def test_an_exported_agent_acts_as_the_model(name, space, tmp_path):
    model = make_model("PPO", Noise(space))
    path = export(Actor(model.policy), tmp_path / name)
    if space is TORQUE:
        with pytest.raises(PolicyError, match="3 outputs"):
            at_start(as_policy(path, space), STATES)
    outputs = "actions" if space is TORQUE else None
    found = at_start(as_policy(path, space, outputs=outputs, samples_only=False), STATES).mode()
    np.testing.assert_allclose(found, model.predict(STATES, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("limits", [{}, {"min": 3, "max": 6}])
def test_an_exported_program_takes_any_batch(limits):
    class Pair(nn.Linear):
        def forward(self, parts):
            return super().forward(parts["b"] - parts["a"]), parts["a"]

    torch.manual_seed(0)
    module, states = Pair(3, 3).double(), {"a": STATES, "b": STATES**2}
    example = {key: torch.zeros(4, 3).double() for key in "ba"}
    rows = {0: torch.export.Dim("rows", **limits)}
    program = torch.export.export(module, (example,), dynamic_shapes=({"b": rows, "a": rows},))
    expected = module({k: torch.tensor(v).double() for k, v in states.items()})[0].softmax(1)
    for source in (program, program.module()):
        policy = as_policy(source, THREE, outputs="logits")
        for each in (policy, pickle.loads(cloudpickle.dumps(policy))):
            for part in (slice(1), slice(None)):
                found = at_start(each, take(states, part)).probabilities
                np.testing.assert_allclose(found, expected[part].detach())


def test_a_broken_program_is_refused(tmp_path):
    (path := tmp_path / "network.pt2").write_text("nothing")
    with pytest.raises(PolicyError, match=r"torch\.export\.save"):
        as_policy(path, THREE)


def test_the_advice_for_d3rlpy_leaves_gymnasium_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "d3rlpy", None)
    (path := tmp_path / "agent.d3").touch()
    with pytest.raises(PolicyError, match="pip install --no-deps d3rlpy"):
        as_policy(path, THREE)


def test_onnx_inputs_are_matched_to_columns_by_name(tmp_path):
    class Exceeds(nn.Module):
        def forward(self, demand, stock):
            return (demand > stock).long()

    path, names = tmp_path / "rule.onnx", ["demand", "stock"]
    axes = {name: {0: "rows"} for name in names}
    save_onnx(Exceeds(), (torch.zeros(1),) * 2, path, input_names=names, dynamic_axes=axes)
    frame = pd.DataFrame({"episode": [0, 1], "step": 0, "action": [1, 0], "reward": 0})
    frame = frame.assign(stock=[0.5, 2.5], demand=1.5)
    data = Dataset.from_dataframe(frame, observations=["stock", "demand"])
    policy = as_policy(path, data.action_space).for_log(data)
    assert at_start(policy, data.observations).mode().tolist() == [1, 0]


@pytest.mark.parametrize(("kind", "env_id"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_a_d3rlpy_algorithm_follows_its_predict_and_scalers(kind, env_id, tmp_path):
    d3rlpy = pytest.importorskip("d3rlpy")
    d3rlpy.seed(0)
    env, scaling = gym.make(env_id), d3rlpy.preprocessing
    width = env.observation_space.shape[0]
    scalers = {
        "observation_scaler": scaling.StandardObservationScaler(np.ones(width), np.ones(width))
    }
    if kind == "SAC":
        scalers["action_scaler"] = scaling.MinMaxActionScaler(-2 * np.ones(1), 2 * np.ones(1))
    algorithm = getattr(d3rlpy.algos, f"{kind}Config")(**scalers).create()
    with pytest.raises(PolicyError, match="no networks yet"):
        as_policy(algorithm, env.action_space)
    algorithm.build_with_env(env)
    algorithm.save(tmp_path / "agent.d3")
    algorithm.save_policy(str(tmp_path / "agent.pt"))
    states = np.random.default_rng(0).normal(0, 5, (30, width)).astype(np.float32)
    assert algorithm.predict(states).std() > 0.01
    for source in (algorithm, tmp_path / "agent.d3", tmp_path / "agent.pt"):
        found = at_start(as_policy(source, env.action_space), states).mode()
        np.testing.assert_allclose(found, algorithm.predict(states), atol=1e-5)
    with pytest.raises(PolicyError, match="are not those of"):
        as_policy(algorithm, TORQUE)


def zoo_run(folder, wrappers, wrap, env_id="Pendulum-v1"):
    """A run in the layout of RL Zoo's train.py, and its model."""
    env = DummyVecEnv([lambda: wrap(gym.make("Pendulum-v1"))])
    model = make_model("PPO", VecFrameStack(VecNormalize(env), 2)).learn(16)
    (own := folder / "Pendulum-v1").mkdir()
    model.save(folder / "Pendulum-v1.zip")
    model.get_vec_normalize_env().training = False
    model.get_vec_normalize_env().save(own / "vecnormalize.pkl")
    config = OrderedDict(env_wrapper=wrappers, frame_stack=2, normalize=True)
    (own / "config.yml").write_text(yaml.dump(config))
    (own / "args.yml").write_text(yaml.dump(OrderedDict(env=env_id, env_kwargs=None)))
    return model


def test_a_zoo_run_brings_its_wrappers_statistics_and_frames(tmp_path):
    def wrap(env):
        return gym.wrappers.DelayObservation(TimeFeatureWrapper(env), 1)

    names = [
        "sb3_contrib.common.wrappers.TimeFeatureWrapper",
        {"gymnasium.wrappers.DelayObservation": {"delay": 1}},
    ]
    model = zoo_run(tmp_path, names, wrap)
    env, raw = model.get_env(), gym.make("Pendulum-v1")
    env.seed(3)
    shown, states, actions = env.reset(), [raw.reset(seed=3)[0]], []
    for _ in range(6):
        actions.append(model.predict(shown, deterministic=True)[0][0])
        shown = env.step(actions[-1][None])[0]
        states.append(raw.step(actions[-1])[0])
    twice = np.tile(states[:-1], (2, 1)), np.tile(actions, (2, 1)), np.array([0, 6, 12])
    np.testing.assert_allclose(
        replay(as_policy(tmp_path), *twice).distribution.mode(), twice[1], atol=1e-4
    )
    with pytest.raises(PolicyError, match="wrapped=True"):
        collect(wrap(gym.make("Pendulum-v1")), tmp_path, 1)
    logs = [
        collect(gym.Wrapper(raw), as_policy(tmp_path), 1, seed=0, horizon=6),
        collect(
            wrap(gym.make("Pendulum-v1")), as_policy(tmp_path, wrapped=True), 1, seed=0, horizon=6
        ),
    ]
    np.testing.assert_allclose(logs[0].actions, logs[1].actions, atol=1e-5)


def test_a_zoo_wrapper_that_repeats_actions_cannot_be_played_back(tmp_path):
    names = {"gymnasium.wrappers.MaxAndSkipObservation": {"skip": 2}}
    zoo_run(tmp_path, names, lambda env: gym.wrappers.MaxAndSkipObservation(env, 2))
    with pytest.raises(PolicyError, match="change or repeat actions"):
        collect("Pendulum-v1", tmp_path, 1)


class Adding(gym.Wrapper):
    """Adds what `extra` makes of a step's reward and info to the observation."""

    def __init__(self, env, extra):
        super().__init__(env)
        self.extra = extra

    def step(self, action):
        observation, reward, *ends, info = self.env.step(action)
        return observation + np.float32(EXTRAS[self.extra](reward, info)), reward, *ends, info


EXTRAS = {
    "reward": lambda reward, info: reward > 0,
    "info": lambda reward, info: info.get("lives", 0),
    "random": lambda reward, info: random.random(),
    "logged reward": lambda reward, info: -20 < reward < -1,
}


def adding_run(folder, extra):
    zoo_run(folder, {f"{__name__}.Adding": {"extra": extra}}, lambda env: Adding(env, extra))


@pytest.mark.parametrize("extra", ["reward", "info", "random"])
def test_a_zoo_wrapper_that_reads_more_than_the_episode_is_refused(extra, tmp_path):
    adding_run(tmp_path, extra)
    with pytest.raises(PolicyError, match=f"{extra}.*wrapped=True"):
        as_policy(tmp_path)
    as_policy(tmp_path, wrapped=True)


def test_zoo_wrappers_are_tried_on_the_logged_rewards(tmp_path):
    adding_run(tmp_path, "logged reward")
    policy = as_policy(tmp_path)
    with pytest.raises(PolicyError, match="read the reward"):
        PDIS().evaluate(collect("Pendulum-v1", policy, 3, seed=0, horizon=5), policy)


def test_a_zoo_wrapper_that_outlasts_an_episode_is_refused(tmp_path):
    zoo_run(tmp_path, "gymnasium.wrappers.NormalizeObservation", gym.wrappers.NormalizeObservation)
    with pytest.raises(PolicyError, match="from one episode to the next"):
        as_policy(tmp_path)


def test_every_path_into_a_zoo_run_brings_its_config(tmp_path, monkeypatch):
    run, hub = tmp_path / "run", tmp_path / "hub"
    run.mkdir()
    names = [
        {"gymnasium.wrappers.DelayObservation": {"delay": 1}},
        {"gymnasium.wrappers.ClipReward": {"min_reward": -1}},
    ]
    model = zoo_run(run, names, lambda env: gym.wrappers.DelayObservation(env, 1))
    shutil.copytree(run / "Pendulum-v1", hub)
    (hub / "vecnormalize.pkl").rename(hub / "vec_normalize.pkl")
    (hub / "train_eval_metrics.zip").touch()
    zips = [run / "best_model.zip", run / "rl_model_8_steps.zip", hub / "ppo-Pendulum-v1.zip"]
    for path in zips:
        model.save(path)
    data = collect("Pendulum-v1", run, 2, seed=0, horizon=4)
    monkeypatch.chdir(run / "Pendulum-v1")
    for path in [*zips, hub, run / "Pendulum-v1", f"{run}/Pendulum-v1/", "."]:
        policy = as_policy(path).for_log(data)
        played = replay(policy, data.observations, data.actions, data.offsets).distribution
        np.testing.assert_allclose(played.log_prob(data.actions), data.log_propensities, atol=1e-4)
    make_model("PPO").save(stranger := tmp_path / "best_model.zip")
    assert as_policy(stranger).description == "PPO, sampling"
    shutil.copytree(run / "Pendulum-v1", run / "Other-v0")
    for path in (run, zips[0]):
        with pytest.raises(PolicyError, match="RL Zoo run"):
            as_policy(path)


def test_a_resumed_zoo_run_is_normalised_whatever_its_config_says(tmp_path):
    zoo_run(tmp_path, None, lambda env: env)
    (tmp_path / "Pendulum-v1" / "config.yml").write_text("frame_stack: 2")
    assert "normalised observations" in as_policy(tmp_path).description
    (tmp_path / "Pendulum-v1" / "vecnormalize.pkl").unlink()
    with pytest.raises(PolicyError, match="trained under VecNormalize"):
        as_policy(tmp_path)


@pytest.mark.parametrize(("env_id", "limit"), [("ReacherBulletEnv-v0", 150), ("Ant-v3", 1000)])
def test_a_published_zoo_run_needs_no_env_for_its_time_feature(env_id, limit, tmp_path):
    def timed():
        return TimeFeatureWrapper(gym.make("Pendulum-v1", max_episode_steps=limit))

    zoo_run(tmp_path, "sb3_contrib.common.wrappers.TimeFeatureWrapper", lambda _: timed(), env_id)
    own = collect(timed(), as_policy(tmp_path, wrapped=True), 1, seed=0, horizon=20)
    found = collect("Pendulum-v1", as_policy(tmp_path), 1, seed=0, horizon=20)
    np.testing.assert_allclose(found.actions, own.actions, atol=1e-6)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_may_return_logits_or_values(batched):
    def scores(observations):
        return torch.as_tensor(observations).requires_grad_() * 2

    with pytest.raises(PolicyError, match='outputs="logits" or "values"'):
        at_start(as_policy(scores, THREE, batched=batched), STATES)
    soft = at_start(as_policy(scores, THREE, batched=batched, outputs="logits"), STATES)
    np.testing.assert_allclose(soft.probabilities, special.softmax(2 * STATES, axis=1), atol=1e-6)
    shifted = spaces.Discrete(3, start=5)
    greedy = as_policy(scores, shifted, batched=batched, outputs="values")
    np.testing.assert_array_equal(
        greedy.predict(STATES, episode_start=[1] * 20)[0], 5 + STATES.argmax(1)
    )
    with pytest.raises(PolicyError, match="no list of actions"):
        as_policy(scores, TORQUE, outputs="logits")
