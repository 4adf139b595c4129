import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gym_ope
from gym_ope.errors import PolicyError, UnknownProbabilitiesError
from gym_ope.policies import ClippedGaussian, Context, as_policy, decide, replay
from gym_ope.policies.batching import ROWS_AT_ONCE
from tests.policies.support import THREE, TORQUE, at_start, vectors

TWO = spaces.Discrete(2)


def test_probabilities_are_asked_for_once_in_each_distinct_state():
    calls = []

    def rule(state):
        calls.append(state)
        return [0.25, 0.75] if state[0] else [1, 0]

    cards = np.random.default_rng(0).integers(2, size=(2, 500))
    found = at_start(as_policy(rule, TWO), tuple(cards)).probabilities
    assert sorted(calls) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    np.testing.assert_array_equal(found[:, 1], 0.75 * cards[0])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("finite", [True, False])
@pytest.mark.parametrize("everywhere", [True, False])
def test_rare_randomness_is_detected(seed, finite, everywhere):
    rng = np.random.default_rng(seed)
    states = rng.integers(12, size=3000) if finite else rng.uniform(0, 12, (3000, 1))

    def rule(state):
        explores = (everywhere or 7 <= np.sum(state) < 8) and rng.random() < 0.05
        return rng.integers(2) if explores else 0

    policy = as_policy(rule, TWO, epsilon=0.1)
    distribution = at_start(policy, states)
    assert policy.samples_only
    assert not distribution.has_density
    with pytest.raises(UnknownProbabilitiesError, match="randomly sampled actions"):
        distribution.log_prob(np.zeros(3000, int))


@pytest.mark.parametrize("seed", range(5))
def test_one_coin_for_a_whole_batch_is_detected(seed):
    rng = np.random.default_rng(seed)
    policy = as_policy(lambda s: np.full(len(s), rng.random() < 0.05), TWO, batched=True)
    assert not at_start(policy, vectors(20_000)).has_density


def test_randomness_that_starts_in_a_later_chunk_or_step_covers_every_row():
    rng = np.random.default_rng(0)
    late = np.arange(ROWS_AT_ONCE + 100.0)[:, None]
    chunked = as_policy(lambda s: (s[:, 0] > ROWS_AT_ONCE) * rng.integers(2), TWO, batched=True)
    assert not at_start(chunked, late).take([0]).has_density
    stepped = as_policy(lambda s, history: rng.integers(2) if history else 0, TWO)
    played = replay(stepped, np.zeros(2, int), np.zeros(2, int), np.array([0, 2]))
    assert not played.distribution.take([0]).has_density


def test_a_sampling_function_draws_afresh_for_each_visit_to_a_state():
    rng = np.random.default_rng(0)
    distribution = at_start(as_policy(lambda s: rng.random() < 0.3, TWO), np.zeros(5000, int))
    assert distribution.sample(rng).mean() == pytest.approx(0.3, abs=0.03)
    with pytest.raises(UnknownProbabilitiesError, match="cannot be made deterministic"):
        distribution.mode()


def test_checking_a_deterministic_function_costs_a_bounded_number_of_calls():
    calls = []
    policy = as_policy(lambda state: calls.append(state) or state % 2, TWO)
    states = np.arange(100_000) % 3
    assert at_start(policy, states).probabilities[:3, 1].tolist() == [0, 1, 0]
    at_start(policy, states)
    assert len(calls) == 3 * 402
    assert policy.description == "function <lambda>, deterministic"


def test_declaring_whether_a_function_samples_skips_the_repeats():
    calls = []
    at_start(as_policy(lambda s: calls.append(s) or 0, TWO, samples_only=False), np.arange(4))
    assert calls == [0, 1, 2, 3]
    assert not at_start(as_policy(abs, TWO, samples_only=True), np.arange(2)).has_density


def test_a_function_that_changes_is_followed():
    values = np.array([[1.0, 0.0]])
    policy = as_policy(lambda state: values[state].argmax(), TWO)
    assert policy.predict(0)[0] == 0
    values[0, 1] = 2
    assert policy.predict(0)[0] == 1
    assert not policy.samples_only


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.booleans())
def test_history_step_and_mask_match_a_plain_loop(lengths, batched):
    def rule(state, step, mask, history):
        assert len(history) == step
        score = state + sum(o * (t + 1) + a for t, (o, a) in enumerate(history))
        weights = mask * np.array([1, score + 1, step + 2])
        return weights / weights.sum()

    def batched_rule(states, step, mask, history):
        return list(map(rule, states, step, mask, history, strict=True))

    rng, offsets = np.random.default_rng(0), np.cumsum([0, *lengths])
    states, actions, banned = rng.integers(3, size=(3, offsets[-1]))
    masks = np.arange(3) != banned[:, None]
    policy = as_policy(batched_rule if batched else rule, THREE, batched=batched)
    expected = [
        rule(
            states[i],
            i - first,
            masks[i],
            list(zip(states[first:i], actions[first:i], strict=True)),
        )
        for first, length in zip(offsets, lengths, strict=False)
        for i in range(first, first + length)
    ]
    played = replay(policy, states, actions, offsets, masks)
    np.testing.assert_allclose(played.distribution.probabilities, expected)
    # The returned context reproduces each decision, in any order.
    again = decide(policy, played.context.take(slice(None, None, -1))).distribution
    np.testing.assert_allclose(again.probabilities, expected[::-1])


def test_states_are_told_apart_by_step_and_mask():
    policy = as_policy(lambda s, step, mask: np.flatnonzero(mask)[step], THREE, epsilon=0.2)
    masks = np.array([[1, 1, 0], [1, 1, 0], [0, 1, 1]], bool)
    found = decide(policy, Context(np.zeros(3, int), np.array([0, 1, 1]), masks)).distribution
    np.testing.assert_allclose(found.probabilities, [[0.9, 0.1, 0], [0.1, 0.9, 0], [0, 0.1, 0.9]])


def test_a_schedule_needs_no_observation():
    played = replay(as_policy(lambda step: step % 3, THREE), vectors(4), np.zeros(4), [0, 4])
    assert played.distribution.mode().tolist() == [0, 1, 2, 0]


def test_rows_may_mix_actions_with_probabilities_and_reuse_buffers():
    buffer = np.zeros(2)

    def rule(observation):
        observation["x"] += 1
        buffer[:] = observation["x"][0] / 4, 1 - observation["x"][0] / 4
        return 1 if observation["urgent"] else buffer

    observations = {"x": np.array([[0.0], [1.0], [2.0]]), "urgent": np.array([0, 0, 1])}
    found = at_start(as_policy(rule, TWO), observations).probabilities
    assert found[:, 0].tolist() == [0.25, 0.5, 0]
    assert observations["x"].ravel().tolist() == [0, 1, 2]


def test_noise_on_a_box_function_is_a_clipped_gaussian_around_the_clipped_action():
    policy = as_policy(lambda s: [9.0, 0.25], TORQUE, noise=[0.5, 0.1])
    found = at_start(policy, vectors(1)).log_prob(np.array([[2.0, 0.3]]))
    assert found == pytest.approx(np.log(0.5) + stats.norm.logpdf(0.3, 0.25, 0.1))
    assert policy.description == "function <lambda>, deterministic, noise 0.5 0.1"


def test_a_batched_function_may_return_a_distribution():
    policy = as_policy(lambda s: ClippedGaussian(s[:, :2], 0.1, TORQUE), TORQUE, batched=True)
    states = vectors(ROWS_AT_ONCE + 1)
    np.testing.assert_array_equal(at_start(policy, states).mean, states[:, :2])


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
def test_epsilon_replaces_a_whole_factored_action(space):
    distribution = at_start(as_policy(lambda s: [1, 0], space, epsilon=0.6), vectors(2))
    each = 0.6 / (6 if isinstance(space, spaces.MultiDiscrete) else 4)
    found = np.exp(distribution.log_prob(np.array([[1, 0], [1, 1]])))
    np.testing.assert_allclose(found, [0.4 + each, each])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0.5, 0.2, 0.2], "sum to 0.9"),
        ([0.5, 0.5, np.nan], "NaN"),
        ([0.5, 0.5], r"shape \(2,\)"),
        (3, r"not in Discrete\(3\)"),
        (0.5, r"not in Discrete\(3\)"),
        (np.nan, "NaN"),
        (None, "returned None"),
        ((1, None), "pass the model itself"),
    ],
)
@pytest.mark.parametrize("finite", [True, False])
def test_bad_answers_name_the_episode_and_step(bad, message, finite):
    states = np.array([0, 1, 1, 0, 9, 1], int if finite else float)
    policy = as_policy(lambda state: bad if state == 9 else [1, 0, 0], THREE)
    with pytest.raises(PolicyError, match=f"Episode 1, step 2: .*{message}"):
        replay(policy, states, np.zeros(6, int), np.array([0, 2, 6]))


def test_misdeclared_functions_are_refused():
    with pytest.raises(PolicyError, match=r"env\.action_space"):
        as_policy(lambda state: 0)
    with pytest.raises(PolicyError, match="step, mask and history"):
        as_policy(lambda state, time: 0, TWO)
    with pytest.raises(PolicyError, match="one row for each"):
        at_start(as_policy(lambda states: 0, TWO, batched=True), vectors(3))
    with pytest.raises(PolicyError, match="finite bounds"):
        as_policy(abs, spaces.Box(-np.inf, np.inf), epsilon=0.1)
    with pytest.raises(PolicyError, match="standard deviation"):
        as_policy(abs, TORQUE, noise=-1)
    with pytest.raises(PolicyError, match="without its memory"):
        as_policy(lambda s, history: 0, TWO).decide(Context(np.zeros(1), np.ones(1, int)))
    with pytest.raises(PolicyError, match="observation alone"):
        as_policy(lambda s: 0, TWO).predict(gym.make("CartPole-v1").reset(seed=0))


def test_annotations_that_name_nothing_at_run_time_do_no_harm():
    def rule(observation: OnlyForTypeCheckers, step: int):  # noqa: F821
        return step % 2

    def model(observation: OnlyForTypeCheckers, action):  # noqa: F821
        return observation

    data = gym_ope.collect("CartPole-v1", rule, 3, seed=0)
    assert (data.actions == data.steps % 2).all()
    found = gym_ope.evaluators.ModelRollout(model=model).evaluate(data, rule)
    assert found.trajectories.observations[1] == pytest.approx(found.trajectories.observations[0])
