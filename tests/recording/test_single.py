import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import LogError, PolicyError, RecordTrajectories, as_policy
from tests.recording.support import (
    SLANTED,
    UNIFORM,
    Counter,
    Keyed,
    MaskedCounter,
    allowed,
    assert_by_step,
    assert_counts,
    by_step,
    limited,
    run,
)


def predicting(policy, **options):
    return lambda observation: policy.predict(observation, **options)[0]


def test_the_wrapper_is_transparent_and_logs_what_the_loop_saw():
    def steps_in(env):
        env.action_space.seed(1)
        return run(env, lambda _: env.action_space.sample(), 20)

    env = RecordTrajectories(gym.make("FrozenLake-v1"), SLANTED)
    steps = steps_in(env)
    assert steps == steps_in(gym.make("FrozenLake-v1"))
    data = env.dataset
    logged = data.observations, data.actions, data.rewards, data.next_observations
    np.testing.assert_array_equal([*logged, data.terminated, data.truncated], np.array(steps).T)
    np.testing.assert_allclose(np.exp(data.log_propensities), SLANTED[logged[:2]])
    assert (len(data), data.env_id, data.horizon) == (20, "FrozenLake-v1", 100)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_the_wrapper_passes_the_env_checker():
    env = RecordTrajectories(gym.make("SparseGrid-v0"))
    check_env(env)
    assert env.spec == env.env.spec


def test_an_action_from_predict_costs_no_second_call_and_needs_no_reference():
    calls = []
    policy = as_policy(lambda o: calls.append(1) or by_step(o), Counter.action_space, seed=0)
    env = RecordTrajectories(limited(), policy)
    run(env, predicting(policy), 10)
    assert len(calls) == env.dataset.n_steps
    assert env.dataset.reference_log_propensities is None
    assert_by_step(env.dataset)


def test_a_prediction_for_another_observation_is_not_used():
    policy = as_policy(by_step, Counter.action_space, seed=0)
    env = RecordTrajectories(limited(), policy)
    run(env, lambda observation: policy.predict(observation + 1)[0], 10)
    assert_by_step(env.dataset)
    assert not np.isnan(env.dataset.reference_log_propensities).any()


@pytest.mark.parametrize("greedy", [False, True])
def test_references_reveal_a_loop_that_disagrees_with_the_declared_policy(greedy):
    rng, env = np.random.default_rng(0), RecordTrajectories(limited(), by_step)
    run(env, lambda o: by_step(o).argmax() if greedy else rng.choice(3, p=by_step(o)), 200)
    gaps = env.dataset.log_propensities - env.dataset.reference_log_propensities
    z_score = gaps.mean() / gaps.std() * np.sqrt(len(gaps))
    assert z_score > 10 if greedy else abs(z_score) < 4


def test_a_deterministic_prediction_is_logged_as_certain():
    policy = as_policy(SLANTED)
    env = RecordTrajectories(gym.make("FrozenLake-v1"), policy)
    run(env, predicting(policy, deterministic=True), 3)
    data = env.dataset
    np.testing.assert_array_equal(data.behaviour_probabilities, np.eye(4)[data.actions])


def test_after_one_overridden_action_every_step_has_a_reference():
    policy = as_policy(by_step, Counter.action_space, seed=0)
    env, shifts = RecordTrajectories(limited(), policy), iter([0, 0, 1] + [0] * 50)
    run(env, lambda observation: (policy.predict(observation)[0] + next(shifts)) % 3, 5)
    assert np.flatnonzero(np.isnan(env.dataset.reference_log_propensities)).tolist() == [0, 1]


def test_the_propensity_is_the_one_that_held_at_the_time():
    weights = np.array([0.8, 0.1, 0.1])
    env = RecordTrajectories(limited(lengths=[2]), lambda _: weights)
    run(env, lambda _: 0, 1)
    weights[:] = 0.2, 0.4, 0.4
    run(env, lambda _: 0, 1)
    np.testing.assert_allclose(np.exp(env.dataset.log_propensities), [0.8, 0.8, 0.2, 0.2])


@pytest.mark.parametrize("through_predict", [False, True, "alternate steps"])
def test_policies_with_step_and_history_start_afresh_in_each_episode(through_predict):
    def rule(observation, step, history):
        assert step == len(history) == observation[0]
        return by_step([history[-1].action if history else 0])

    policy, rng = as_policy(rule, Counter.action_space, seed=0), np.random.default_rng(0)

    def act(observation):
        own = through_predict is True or (through_predict and observation[0] == 0)
        return policy.predict(observation)[0] if own else rng.integers(3)

    env = RecordTrajectories(limited(), policy)
    run(env, act, 10)
    data = env.dataset
    previous = np.where(data.steps, np.roll(data.actions, 1), 0)
    np.testing.assert_allclose(data.behaviour_probabilities, [by_step([a]) for a in previous])


def test_set_propensity_serves_one_step():
    env = RecordTrajectories(limited(lengths=[3]))
    env.reset()
    for propensity in (0.25, None, np.array([0.5])):
        if propensity is not None:
            env.set_propensity(propensity)
        env.step(0)
    np.testing.assert_allclose(np.exp(env.dataset.log_propensities), [0.25, np.nan, 0.5])


@pytest.mark.parametrize("propensity", [0, -0.1, 1.5, np.nan])
def test_a_bad_propensity_names_its_episode_and_step(propensity):
    env = RecordTrajectories(limited())
    env.reset()
    env.step(0)
    with pytest.raises(LogError, match=r"episode 0, step 1.*\(0, 1\]"):
        env.set_propensity(propensity)


def test_an_impossible_action_is_named_and_costs_only_its_episode():
    env = RecordTrajectories(limited(lengths=[2]), lambda _: [0.5, 0.5, 0])
    actions = iter([0, 1, 0, 2, 1, 1])
    run(env, lambda _: next(actions), 3)
    with pytest.raises(LogError, match=r"episode 1, step 1.*could not have taken.*left out"):
        _ = env.dataset
    assert env.dataset.episode_ids.tolist() == [0, 2]


def test_behaviours_without_a_density_give_no_propensities():
    rng = np.random.default_rng(0)
    sampled = RecordTrajectories(limited(), lambda _: rng.integers(3))
    run(sampled, lambda _: 1, 3)
    certain = RecordTrajectories(gym.make("Pendulum-v1", max_episode_steps=4), lambda _: [0.5])
    run(certain, lambda _: np.array([0.5]), 1)
    assert sampled.dataset.log_propensities is None
    assert certain.dataset.log_propensities is None


def test_a_function_that_starts_to_sample_loses_its_earlier_propensities():
    rng, is_random = np.random.default_rng(0), []
    env = RecordTrajectories(limited(), lambda _: rng.integers(1000) % 3 if is_random else 1)
    run(env, lambda _: 1, 2)
    assert env.dataset.log_propensities is not None
    is_random.append(True)
    run(env, lambda _: 1, 2)
    assert env.dataset.log_propensities is None


def test_asking_a_sampling_function_leaves_the_global_generator_alone():
    env = RecordTrajectories(limited(), lambda _: np.random.randint(3))  # noqa: NPY002
    before = np.random.get_state()  # noqa: NPY002
    run(env, lambda _: 0, 2)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


def test_box_actions_get_their_density_and_are_copied():
    env = gym.make("Pendulum-v1", max_episode_steps=3)
    env = RecordTrajectories(env, as_policy(lambda _: [0.0], env.action_space, noise=0.5))
    action = np.zeros(1, np.float32)
    run(env, lambda _: np.add(action, 0.25, out=action), 1)
    taken = np.array([0.25, 0.5, 0.75])
    np.testing.assert_array_equal(env.dataset.actions[:, 0], taken)
    density = np.exp(-2 * taken**2) / np.sqrt(np.pi / 2)
    np.testing.assert_allclose(np.exp(env.dataset.log_propensities), density)


@given(st.lists(st.sampled_from([0, 1, 2, "reset", "read"]), max_size=40), st.booleans())
def test_any_order_of_calls_keeps_every_step_of_every_episode(calls, reuses_buffer):
    env = RecordTrajectories(limited(reuses_buffer=reuses_buffer), by_step)
    env.reset(seed=0)
    lengths, is_over = [0], False
    for call in [0, *calls]:
        if call == "reset":
            env.reset()
            lengths, is_over = [*lengths, 0], False
        elif call == "read":
            assert env.dataset.n_steps == sum(lengths)
        else:
            lengths[-1] += not is_over  # steps after an ending belong to no episode
            is_over |= any(env.step(call)[2:4])
    assert env.dataset.lengths.tolist() == [length for length in lengths if length]
    assert_counts(env.dataset)
    assert_by_step(env.dataset)


def test_episodes_cut_off_by_a_reset_or_by_close_are_unfinished():
    env = RecordTrajectories(limited(lengths=[2]))
    for n_steps in (1, 2, 1):
        env.reset()
        for _ in range(n_steps):
            env.step(0)
    env.close()
    assert env.dataset.finished.tolist() == [False, True, False]


def test_termination_wins_when_both_flags_are_set():
    env = RecordTrajectories(limited(lengths=[5]))
    assert run(env, lambda _: 0, 1)[-1][4:] == (True, True)
    assert (env.dataset.terminated[-1], env.dataset.truncated[-1]) == (True, False)


def test_an_autoreset_wrapper_starts_episodes():
    env = RecordTrajectories(gym.wrappers.Autoreset(limited(lengths=[2])))
    env.reset()
    for _ in range(8):
        env.step(1)
    assert env.dataset.lengths.tolist() == [2, 2, 2]
    assert_counts(env.dataset)


def test_dict_and_tuple_observations_are_stored_by_key_and_position():
    keyed = RecordTrajectories(Keyed(limited(lengths=[3])))
    run(keyed, lambda _: 0, 1)
    assert keyed.dataset.observations["step"].ravel().tolist() == [0, 1, 2]
    assert keyed.dataset.observations["length"].ravel().tolist() == [3, 3, 3]
    cards = RecordTrajectories(gym.make("Blackjack-v1"))
    seen = [step[0] for step in run(cards, lambda _: 1, 5)]
    assert list(zip(*cards.dataset.observations, strict=True)) == seen


def test_chosen_info_keys_are_kept_with_gaps_filled():
    env = RecordTrajectories(limited(lengths=[3]), info_keys=["count", "phase"])
    run(env, lambda _: 0, 1)
    assert env.dataset.infos["count"].tolist() == [1, 2, 3]
    assert env.dataset.infos["phase"].tolist() == ["", "even", ""]


def test_the_mask_from_before_each_step_is_logged():
    env = RecordTrajectories(limited(MaskedCounter), allowed)
    run(env, lambda observation: int(observation[0] + 1) % 3, 4)
    data = env.dataset
    np.testing.assert_array_equal(data.masks, np.arange(3) != data.steps[:, None] % 3)
    np.testing.assert_allclose(data.behaviour_probabilities, data.masks / 2)
    taxi = RecordTrajectories(gym.make("Taxi-v4", max_episode_steps=9))
    run(taxi, lambda _: 0, 1)
    expected = [taxi.unwrapped.action_mask(state) for state in taxi.dataset.observations]
    np.testing.assert_array_equal(taxi.dataset.masks, expected)


@pytest.mark.parametrize(
    ("wrap", "horizon", "reward_range"),
    [
        (lambda env: env, 5, (0.5, 2.5)),
        (Keyed, 5, (0.5, 2.5)),
        (lambda env: gym.wrappers.TimeLimit(env, 50), 5, (0.5, 2.5)),
        (lambda env: gym.wrappers.TransformReward(env, lambda reward: 10 * reward), 5, None),
        (lambda env: gym.wrappers.MaxAndSkipObservation(env, 2), 3, None),
    ],
)
def test_horizon_and_reward_range_follow_the_wrappers(wrap, horizon, reward_range):
    env = RecordTrajectories(wrap(limited(lengths=[9])))
    run(env, lambda _: 2, 1)
    assert (env.dataset.horizon, env.dataset.reward_range) == (horizon, reward_range)
    assert env.dataset.finished.all()


def test_a_stated_horizon_serves_an_env_without_one():
    env = RecordTrajectories(Counter(), horizon=20)
    run(env, lambda _: 0, 1)
    assert env.dataset.horizon == 20


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(PolicyError, match="observation space"):
        RecordTrajectories(gym.make("FrozenLake8x8-v1"), UNIFORM)
    with pytest.raises(LogError, match="empty"):
        _ = RecordTrajectories(Counter()).dataset
    with pytest.raises(ValueError, match="horizon=0"):
        RecordTrajectories(Counter(), horizon=0)
    wordy = Counter()
    wordy.observation_space = gym.spaces.Text(5)
    with pytest.raises(LogError, match="cannot hold"):
        RecordTrajectories(wordy)


@pytest.mark.parametrize("form", [int, np.int8, np.array, float, lambda action: np.array([action])])
def test_a_discrete_action_may_come_in_any_numeric_form(form):
    env = RecordTrajectories(gym.wrappers.TransformAction(limited(), np.sum, None), by_step)
    run(env, lambda observation: form(int(observation[0]) % 3), 3)
    np.testing.assert_array_equal(env.dataset.actions, env.dataset.steps % 3)


def test_sparse_columns_keep_their_rows_when_the_log_is_read_in_mid_episode():
    env = RecordTrajectories(limited(lengths=[4]), info_keys=["phase"])
    for _ in range(2):
        env.reset()
        for step in range(4):
            if step % 3 == 0:
                env.set_propensity(0.5)
            env.step(0)
            if step == 2:
                assert not env.dataset.finished[-1]
    assert_counts(env.dataset)
    np.testing.assert_allclose(np.exp(env.dataset.log_propensities), [0.5, np.nan, np.nan, 0.5] * 2)
    assert env.dataset.infos["phase"].tolist() == ["", "even"] * 4
