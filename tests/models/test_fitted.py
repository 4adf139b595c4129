"""The model that `fit` gives: one for each log, which can be reused, printed and played."""

import gc
import pickle
from dataclasses import replace
from types import FunctionType, ModuleType

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_for_sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import gym_ope
from gym_ope.dynamics.storage import unflatten
from gym_ope.evaluators import Auto
from gym_ope.nuisance.log import FittedLog
from gym_ope.policies import Context, decide
from gym_ope.reporting import plot_replays, plot_rollouts
from tests.coverage import covers
from tests.dynamics.dynamics_logs import spring_log
from tests.evaluators.test_checking import chance, late, markov, pushed, world_of
from tests.models.kinds import KINDS, RNG, case, model_of
from tests.questions.test_questions import chain_log

EVERY_KIND = pytest.mark.parametrize("kind", KINDS)


def returns_in(envs, policy, seed=0):
    """Of each env's first episode, by a plain loop."""
    (observations, info), rng = envs.reset(seed=seed), RNG(seed)
    totals, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    for step in range(envs.max_episode_steps):
        masks = info["action_mask"].astype(bool) if "action_mask" in info else None
        context = Context(observations, np.full(envs.num_envs, step), masks)
        actions = decide(policy, context).distribution.sample(rng)
        observations, rewards, terminated, truncated, info = envs.step(actions)
        totals += running * rewards
        running &= ~(terminated | truncated)
    assert not running.any()
    return totals


@EVERY_KIND
def test_the_mean_return_in_its_env_is_the_model_value(kind):
    data, policy, says, _ = case(kind)
    model = model_of(kind)
    assert says in repr(model)
    estimate = Auto(model=model).evaluate(data, policy)
    value = estimate.diagnostics["model_value"]
    returns = returns_in(
        model.vector_env(4000), gym_ope.as_policy(policy, data.action_space).for_log(data)
    )
    count = min(len(returns), estimate.diagnostics.get("rollouts", np.inf) * 10)
    assert returns.mean() == pytest.approx(value, abs=4 * returns.std() / np.sqrt(count))
    shown = estimate.trajectories.returns()
    assert shown.mean() == pytest.approx(value, abs=4 * shown.std() / np.sqrt(len(shown)))


@EVERY_KIND
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_its_env_passes_both_checkers(kind):
    data, env = case(kind).data, model_of(kind).env()
    check_env(env)
    check_for_sb3(env)
    assert (env.observation_space, env.action_space) == (data.observation_space, data.action_space)
    assert env.spec.max_episode_steps == data.horizon
    assert hasattr(env, "action_masks") == (data.masks is not None)


@EVERY_KIND
def test_it_holds_no_log_and_gives_the_answer_of_a_new_fit(kind, monkeypatch):
    data, policy, _, options = case(kind)
    seen, waiting = set(), [model_of(kind)]
    while waiting:
        if id(part := waiting.pop()) not in seen and not isinstance(
            part, type | FunctionType | ModuleType
        ):
            assert not isinstance(part, gym_ope.Dataset | FittedLog)
            seen.add(id(part))
            waiting += gc.get_referents(part)
    plain = Auto(**options).evaluate(data, policy, gamma=0.9)
    for fitter in ("Search", "OneStep"):
        monkeypatch.setattr(f"gym_ope.dynamics.fitting.{fitter}", pytest.fail)
    models = [model_of(kind)]
    if kind != "one step":
        models.append(unflatten(models[0].state_dict()))
    for model in models:
        again = Auto(model=model).evaluate(replace(data), policy, gamma=0.9)
        assert (again.value, again.interval) == (plain.value, plain.interval)


def test_all_policies_meet_one_model():
    targets = {str(x): chance(x) for x in (0.5, 0.52, 1.0)}
    found = gym_ope.compare(case("delay").data, targets)
    assert {each.diagnostics["method"] for each in found.values()} == {
        model_of("delay").diagnostics["method"]
    }


def test_replaying_logged_episodes_matches_stepping_through_them():
    data, model = case("delay").data[:7], model_of("delay")
    replayed, state = model.replay(data), model.start(data.observations[data.offsets[:-1]])
    for step in range(data.horizon):
        rows = data.offsets[:-1] + step
        np.testing.assert_array_equal(replayed.memory[0][rows], state.memory[0])
        state = model.step(state, data.actions[rows], RNG(0))[0]


def test_sb3_learns_and_evaluates_in_it():
    env = Monitor(model_of("delay").env())
    agent = PPO("MlpPolicy", env, n_steps=256, learning_rate=3e-3, seed=0).learn(1500)
    mean, _ = evaluate_policy(agent, env, n_eval_episodes=20)
    assert mean > 1.3 * case("delay").data.returns().mean()


def test_its_env_can_be_logged_and_scored():
    env, (data, policy, *_) = model_of("exact law").env(), case("exact law")
    value = gym_ope.evaluate(data, policy).diagnostics["model_value"]
    assert gym_ope.true_value(env, policy, n_episodes=200) == pytest.approx(value, rel=0.15)
    assert gym_ope.collect(env, policy, 3, seed=0).lengths.tolist() == [20] * 3


def test_info_says_how_far_a_step_is_from_the_log():
    def homing(states):
        return np.where(states[:, :1] < 0, [0.05, 0.95], [0.95, 0.05])

    world = world_of(lambda x, a, t, rng: (x + 0.6 * a[:, None] - 0.3, x[:, 0], False), horizon=40)
    behaviour = gym_ope.as_policy(homing, gym.spaces.Discrete(2), batched=True)
    env = gym_ope.fit(replace(world, behaviour=behaviour).log(RNG(0))).env()
    env.reset(seed=0)
    infos = [env.step(1)[4] for _ in range(40)]
    assert (infos[0]["outside_data"], infos[-1]["outside_data"]) == (0, 1)
    assert infos[0]["distance"] < 0.1 < 3 < infos[-1]["distance"]
    table, pairs = model_of("thin table").vector_env(500), case("thin table").data
    states, actions = table.reset(seed=0)[0], table.action_space.sample()
    is_logged = np.isin(4 * states + actions, 4 * pairs.observations + pairs.actions)
    assert np.array_equal(table.step(actions)[4]["outside_data"], ~is_logged)


def test_a_vector_env_resets_on_the_next_step_and_forgets():
    envs, ones = model_of("delay").vector_env(200), np.ones(200, int)
    envs.reset(seed=0)
    steps = [envs.step(ones) for _ in range(14)]
    assert [step[3].all() for step in steps] == [False] * 11 + [True, False, False]
    assert not steps[12][1].any()
    assert not steps[12][4]["_distance"].any()
    assert steps[13][1].mean() == pytest.approx(steps[0][1].mean(), abs=0.25)


def test_an_endless_task_plays_to_its_own_horizon():
    env = gym_ope.fit(chain_log(0, 2500)).env()
    env.reset(seed=0)
    assert [env.step(1)[3] for _ in range(2500)].index(True) == 2499


def test_bad_uses_are_explained():
    model, data = model_of("exact law"), case("exact law").data
    with pytest.raises(gym.error.ResetNeeded):
        model.env().step(0)
    (env := model.env()).reset()
    for action in (2, 0.5, [0, 1], np.nan):
        with pytest.raises(ValueError, match=r"Discrete\(2\)"):
            env.step(action)
    for options, message in [
        ({"model": "linear"}, "ModelRollout"),
        ({"model": model, "effort": 2}, "keeps the options"),
        ({"cache": __file__}, "not a folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            Auto(**options)
    with pytest.raises(gym_ope.LogError, match="other spaces"):
        Auto(model=model_of("delay")).evaluate(data, chance(1))


def grown(step, seed=1):
    parts = world_of(markov).log(RNG(0)), world_of(step, n_episodes=100).log(RNG(seed))
    return gym_ope.fit(parts[0]), gym_ope.Dataset.concatenate(parts)


def test_new_episodes_check_the_model_and_narrow_the_interval(monkeypatch):
    model, data = grown(markov)
    before = Auto(model=model).evaluate(data[:200], chance(0.9))
    monkeypatch.setattr("gym_ope.dynamics.fitting.Search", pytest.fail)
    after = Auto(model=model).evaluate(data, chance(0.9))
    assert (after.verdict, after.checks[-1].name) == ("reliable", "new episodes")
    assert covers(after, world_of(markov).returns(chance(0.9), 9).mean(), np.ptp(before.interval))
    for seed in range(2, 22):
        fresh = FittedLog(world_of(markov, n_episodes=1 + 10 * (seed % 3)).log(RNG(seed)))
        assert model.checks_on(fresh)[0].finding is None


@pytest.mark.parametrize(
    "step",
    [
        lambda x, a, t, rng: ((level := pushed(x, 1 - a, rng))[:, None], level, False),
        lambda x, a, t, rng: ((level := pushed(x, a, rng))[:, None], level + 0.2, False),
        lambda x, a, t, rng: ((level := pushed(x, a, rng))[:, None], level, level > 1.5),
    ],
    ids=["actions", "rewards", "endings"],
)
def test_a_model_that_new_episodes_refute_is_not_used(step):
    model, data = grown(step)
    found = Auto(model=model).evaluate(data, chance(0.9))
    assert any("new episodes refute the model" in warning for warning in found.warnings)
    assert found.value == gym_ope.evaluate(data, chance(0.9)).value


def test_printing_gives_each_columns_error_in_its_own_units():
    (one, ahead, spread), text = (
        model_of("delay").replays.errors["observation_0"],
        repr(model_of("delay")),
    )
    assert one == pytest.approx(0.3, rel=0.1)
    assert ahead == pytest.approx(0.3 / np.sqrt(1 - 0.7**2), rel=0.2)
    assert f"observation_0   {one:.3g}" in text
    assert spread > ahead
    assert "remembers: the last 2 actions" in text
    assert "remembers: no history" in repr(model_of("exact law"))


def test_plots_take_the_model_and_autos_estimates():
    data = spring_log()
    lines = plot_replays(gym_ope.fit(data), "observation_1", n_episodes=0).lines
    real, replayed = (line.get_ydata() for line in lines)
    np.testing.assert_allclose(real, data.next_observations[:, 1].reshape(40, 20).mean(axis=0))
    np.testing.assert_allclose(replayed, real, atol=1e-4)
    assert plot_rollouts(gym_ope.evaluate(data, chance(0.7)), data).lines


def test_trajectories_are_of_the_policy_as_it_was():
    data, chances = case("thin table").data, [1.0, 0, 0, 0]
    estimate = gym_ope.evaluate(data, lambda _: chances)
    chances.reverse()
    assert not estimate.trajectories.actions.any()
    assert not pickle.loads(pickle.dumps(estimate)).trajectories.actions.any()


def test_memory_is_found_without_a_target_and_not_invented():
    for seed in range(4):
        assert "no history" in repr(gym_ope.fit(world_of(markov).log(RNG(seed))))
        assert "actions" in repr(gym_ope.fit(world_of(late, 2).log(RNG(seed))))
