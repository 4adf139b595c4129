import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from gym_ope.batches import stack
from gym_ope.errors import PolicyError
from gym_ope.policies import as_policy, replay
from tests.policies.support import VECTOR, Noise, at_start, make_model, vectors

WIDE = spaces.Box(-1000, 1000, (2,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
CHANNELS_FIRST = spaces.Box(0, 255, (1, 36, 40), np.uint8)
MIXED = spaces.Dict(position=VECTOR, camera=IMAGE)
TINY_CNN = {"net_arch": [], "features_extractor_kwargs": {"features_dim": 8}}


def frames(env):
    return VecFrameStack(env, 3)


CASES = {
    "discrete": (spaces.Discrete(5), lambda env: env),
    "multi-discrete": (spaces.MultiDiscrete([2, 4]), lambda env: env),
    "image": (IMAGE, lambda env: env),
    "dict": (spaces.Dict(z=spaces.Discrete(4), position=VECTOR, camera=IMAGE), lambda env: env),
    "normalised": (VECTOR, lambda env: VecNormalize(env, clip_obs=1.2)),
    "rewards only": (VECTOR, lambda env: VecNormalize(env, norm_obs=False)),
    "stacked": (VECTOR, frames),
    "stacked matrix": (spaces.Box(-1, 1, (3, 2)), frames),
    "stacked image": (IMAGE, frames),
    "stacked channels first": (CHANNELS_FIRST, frames),
    "normalised then stacked": (VECTOR, lambda env: frames(VecNormalize(env))),
    "stacked then normalised": (VECTOR, lambda env: VecNormalize(frames(env))),
    "dict, all": (MIXED, lambda env: frames(VecNormalize(env, norm_obs_keys=["position"]))),
}


def model_for(env, space):
    if isinstance(space, spaces.Dict):
        return make_model("PPO", env, "MultiInputPolicy")
    if space.dtype == np.uint8:
        return make_model("PPO", env, "CnnPolicy", policy_kwargs=TINY_CNN)
    return make_model("PPO", env)


def play(model):
    """The agent's greedy actions over two episodes of its own wrapped env."""
    env, actions = model.get_env(), []
    observation = env.reset()
    for _ in range(10):
        actions.append(model.predict(observation, deterministic=True)[0])
        observation = env.step(actions[-1])[0]
    return np.concatenate(actions)


def assert_reproduces(policy, raw, space, expected):
    policy.check_observation_space(space)
    played = replay(policy, stack(raw, space), expected, np.array([0, 5, 10]))
    np.testing.assert_allclose(played.distribution.mode(), expected, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
def test_raw_observations_give_the_actions_of_the_wrapped_agent(case, tmp_path):
    space, wrap = CASES[case]
    bare = Noise(WIDE, space)
    model = model_for(wrap(DummyVecEnv([lambda: bare])), space)
    play(model)
    options = {"frame_stack": 3 if "stacked" in case or "all" in case else 1}
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.training = False
        statistics.save(options.setdefault("vec_normalize", tmp_path / "statistics.pkl"))
    bare.seen.clear()
    expected, raw = play(model), bare.seen[:10]
    assert expected.std(axis=0).min() > 1e-2
    assert_reproduces(as_policy(model), raw, space, expected)

    model.save(tmp_path / "agent")
    saved = as_policy(tmp_path / "agent.zip", deterministic=True, **options)
    np.testing.assert_allclose([saved.predict(o)[0] for o in raw[:5]], expected[:5], atol=1e-3)
    assert_reproduces(saved, raw, space, expected)


def test_gymnasiums_stack_repeats_the_first_frame_on_a_new_axis():
    bare = Noise(WIDE)
    model = make_model("PPO", FrameStackObservation(bare, 4))
    expected = play(model)
    with pytest.raises(PolicyError, match="frame_stack=4"):
        as_policy(model).check_observation_space(VECTOR)
    assert_reproduces(as_policy(model, frame_stack=4), bare.seen[:10], VECTOR, expected)


def test_statistics_are_frozen_and_may_not_go_missing(tmp_path):
    env = VecNormalize(DummyVecEnv([Noise]))
    model = make_model("PPO", env).learn(8)
    policy, states = as_policy(model), vectors(6)
    before = at_start(policy, states).probabilities
    env.obs_rms.update(states + 50)
    np.testing.assert_array_equal(at_start(policy, states).probabilities, before)
    assert policy.description == "PPO, normalised observations, sampling"

    model.save(tmp_path / "agent")
    with pytest.raises(PolicyError, match="trained under VecNormalize"):
        as_policy(tmp_path / "agent.zip")
    without = as_policy(tmp_path / "agent.zip", vec_normalize=False)
    assert np.abs(at_start(without, states).probabilities - before).max() > 0.01


def test_foreign_statistics_and_bad_frame_counts_are_refused(tmp_path):
    model = make_model("PPO")
    other = VecNormalize(DummyVecEnv([lambda: Noise(observation_space=WIDE)]))
    with pytest.raises(PolicyError, match="saved with this model"):
        at_start(as_policy(model, vec_normalize=other), vectors(2))
    with pytest.raises(PolicyError, match="Cannot read VecNormalize"):
        as_policy(model, vec_normalize=tmp_path / "missing.pkl")
    with pytest.raises(PolicyError, match="not a count"):
        as_policy(model, frame_stack=0)
    with pytest.raises(PolicyError, match="frame_stack=1"):
        as_policy(model, frame_stack=3).check_observation_space(VECTOR)
