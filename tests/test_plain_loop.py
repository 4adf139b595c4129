"""Whatever is composed, each way in agrees with a plain `predict` and `step` loop, or refuses.

Envs start in one state and agents are greedy, so one plain episode is the whole truth.
"""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from gym_ope import PolicyError, RecordTraining, RecordTrajectories, as_policy, collect, true_value
from tests.policies.support import Mirror, make_model
from tests.recording.support import Repeat, run

pytestmark = pytest.mark.filterwarnings("ignore:The rewards that", "ignore:Logging without")
GAMMA = 0.9


class Pole(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


class Swing(PendulumEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


class Lake(FrozenLakeEnv):
    def __init__(self, **options):
        super().__init__(**options)
        self.reward_range = (-3, 20)

    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward + state, *rest


LAKE = {"is_slippery": False, "reward_schedule": (5, -3, 1)}
CORES = {
    "stock tables": lambda: gym.make("FrozenLake-v1", max_episode_steps=12, **LAKE),
    "stock arrays": lambda: gym.make("Cancer-v0", max_episode_steps=12),
    "subclass with tables": lambda: gym.wrappers.TimeLimit(Lake(**LAKE), 12),
    "subclass": lambda: gym.wrappers.TimeLimit(Pole(), 12),
    "subclass with real actions": lambda: gym.wrappers.TimeLimit(Swing(), 12),
}


class GivesUp(gym.Wrapper):
    def reset(self, **options):
        self.left = 3
        return self.env.reset(**options)

    def step(self, action):
        *outcome, truncated, info = self.env.step(action)
        self.left -= 1
        return *outcome, truncated or not self.left, info


def patched(env, layer):
    step = layer.step

    def halved(action):
        observation, reward, *rest = step(action)
        return observation, reward / 2, *rest

    layer.step = halved
    return env


WRAPPERS = [
    Monitor,
    GivesUp,
    Repeat,
    lambda env: Repeat(env, (3, 2)),
    lambda env: gym.wrappers.TimeLimit(env, 5),
    lambda env: gym.wrappers.TransformReward(env, lambda reward: reward - 2),
    gym.wrappers.FlattenObservation,
    lambda env: patched(env, env),
    lambda env: patched(env, env.unwrapped),
]
VEC_WRAPPERS = [Mirror, VecNormalize, lambda env: VecFrameStack(env, 2)]


def contrary(agent, space):
    """A `predict` that takes the opposite of the agent's action."""
    stock = type(agent).predict

    def predict(self, *arguments, **options):
        action, state = stock(self, *arguments, **options)
        return -action if isinstance(space, gym.spaces.Box) else space.n - 1 - action, state

    return predict


def compose(seed):
    """A maker of envs, a model on one of them, and whether it must be refused."""
    rng = np.random.default_rng(seed)
    core = list(CORES.values())[seed % len(CORES)]
    wrappers = rng.choice(WRAPPERS, rng.integers(4), replace=False)

    def make():
        env = core()
        for wrap in wrappers:
            env = wrap(env)
        return env

    venv = DummyVecEnv([make])
    is_real = isinstance(venv.observation_space, gym.spaces.Box)
    is_real = is_real and venv.observation_space.dtype.kind == "f"
    vec_wrappers = list(rng.choice(VEC_WRAPPERS, rng.integers(3) * is_real, replace=False))
    for wrap in vec_wrappers:
        venv = wrap(venv)
    is_box = isinstance(venv.action_space, gym.spaces.Box)
    own = ["SAC", "TD3", "TQC"] if is_box else ["DQN", "QRDQN"]
    if isinstance(venv, VecFrameStack) and VecNormalize in vec_wrappers:
        own = []  # SB3's replay buffers cannot hold this
    model = make_model(rng.choice(["PPO", "A2C", "RecurrentPPO", *own]), venv)
    predict = contrary(model, venv.action_space)
    if (change := rng.integers(4)) == 0:
        model.__class__ = type("Contrary", (type(model),), {"predict": predict})
    elif change == 1:
        model.predict = predict.__get__(model)
    return make, model, Mirror in vec_wrappers


def plain_episode(model):
    env, state, actions, rewards, done = model.get_env(), None, [], [], False
    if (normaliser := model.get_vec_normalize_env()) is not None:
        normaliser.training = normaliser.norm_reward = False
    observation = env.reset()
    while not done:
        action, state = model.predict(observation, state, deterministic=True)
        observation, reward, (done,), _ = env.step(action)
        actions.append(action[0])
        rewards.append(reward[0])
    return np.array(actions), np.array(rewards)


def assert_repeats(data, actions, rewards, n_episodes):
    assert data.finished.tolist() == [True] * n_episodes
    for episode in data:
        np.testing.assert_allclose(episode.actions, actions, atol=1e-3)
        np.testing.assert_allclose(episode.rewards, rewards, rtol=1e-3, atol=1e-3)
    assert not data.truncated.any() or data.horizon == len(rewards)


@pytest.mark.parametrize("seed", range(60))
def test_every_way_in_agrees_with_a_plain_loop_or_refuses(seed):
    make, model, is_unknowable = compose(seed)
    training = RecordTraining()
    heard = RecordTrajectories(model.get_env())
    model.set_env(heard)
    model.learn(16, callback=training)
    # Beneath a custom wrapper, the callback cannot know the observation that came before it.
    expected = heard.dataset[
        int(is_unknowable and training.dataset.n_steps < heard.dataset.n_steps) :
    ]
    for name in ("offsets", "observations", "rewards", "terminated", "finished", "horizon"):
        np.testing.assert_equal(getattr(training.dataset, name), getattr(expected, name))

    model.set_env(recorder := RecordTrajectories(heard.venv))
    actions, rewards = plain_episode(model)
    assert_repeats(recorder.dataset, actions, rewards, 1)
    if is_unknowable:
        with pytest.raises(PolicyError, match="through Mirror"):
            true_value(make(), model)
        return

    policy = as_policy(model, deterministic=True)
    vector = SyncVectorEnv([make] * 2, autoreset_mode=list(AutoresetMode)[seed % 3])
    for source in (make(), make, vector, DummyVecEnv([make] * 2)):
        assert_repeats(collect(source, policy, 3, seed=seed), actions, rewards, 3)
    single = RecordTrajectories(make(), policy)
    run(single, lambda observation: policy.predict(observation)[0], 2)
    assert_repeats(single.dataset, actions, rewards, 2)
    total = rewards @ GAMMA ** np.arange(len(rewards))
    value = true_value(make(), policy, gamma=GAMMA, n_episodes=2)
    assert value == pytest.approx(total, rel=1e-3, abs=1e-3)
