"""The tree search, against a plain version of it and against brute force."""

from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gym_ope
from gym_ope.dynamics.mixture.bound import Lipschitz, StepWeights, return_bounds
from gym_ope.dynamics.mixture.experts import fit_experts
from gym_ope.dynamics.mixture.search import MISSING, BatchedUCT, NewNodes
from gym_ope.evaluators import GreedyMoE, MCTSMoE, ModelRollout
from gym_ope.evaluators.base import solve
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.evaluators.plain_mixture import every_sequence, plan_episodes


def navigation(n_episodes=10, seed=0, **options):
    env = gym.make("Navigation-v0", **options)
    data = gym_ope.collect(env, gym_ope.reference_policy(env, "behaviour"), n_episodes, seed=seed)
    return env.unwrapped, data, gym_ope.reference_policy(env, "target")


def plain(evaluator, data, policy, gamma):
    problem = Problem(FittedLog(data, gamma), policy)
    given = evaluator.experts, evaluator.metric, evaluator.true_model, evaluator.lipschitz
    return problem, fit_experts(problem.log, *given)


def assert_plans_plainly(evaluator, data, policy, gamma):
    estimate = evaluator.evaluate(data, policy, gamma=gamma)
    problem, fitted = plain(evaluator, data, policy, gamma)
    settings = evaluator.penalties(fitted), evaluator.budget, evaluator.depth
    choices, returns = plan_episodes(problem, fitted, range(len(data)), *settings)
    assert set(choices) == set(range(len(evaluator.experts)))
    assert estimate.experts.tolist() == choices
    assert estimate.diagnostics["model_value"] == pytest.approx(np.mean(returns))
    return estimate


def wavy(env, phase, ends_at=np.inf):
    """A model whose errors rise and fall across the plane, so that plans are far from obvious."""

    def model(states, actions):
        after, rewards, _ = env.transition(states, actions)
        wobble = np.sin(states @ [[1.7, 0.6], [2.3, 3.1]] + phase)
        return after + 0.3 * wobble**3, rewards + wobble[:, 0], after.sum(axis=1) > ends_at

    return model


@pytest.mark.parametrize(("budget", "depth"), [(1, 3), (4, 4), (9, 5), (40, 3)])
def test_three_experts_are_chosen_as_one_tree_at_a_time_would(budget, depth):
    env, data, target = navigation(6, start_variation=0.4)
    experts = [wavy(env, phase, ends_at=15) for phase in (0, 1, 2)]
    settings = {"true_model": wavy(env, 4, ends_at=15), "budget": budget, "depth": depth}
    estimate = assert_plans_plainly(MCTSMoE(experts=experts, **settings), data, target, 0.9)
    assert estimate.trajectories.terminated.any()


@pytest.mark.parametrize("switch_penalty", [1, 4])
def test_estimated_errors_and_a_policy_with_memory_give_the_plain_choices(switch_penalty):
    env, data, _ = navigation(8, start_variation=0.4)

    def zigzag(state, history):
        return int(state[0] > 11 or sum(step.action for step in history[-5:]) == 0)

    class Unguarded(MCTSMoE):
        safeguarded = GreedyMoE.safeguarded

    evaluator = Unguarded(
        experts=[env.crude_model, "nearest"], switch_penalty=switch_penalty, budget=8
    )
    assert_plans_plainly(evaluator, data, zigzag, 1.0)


@pytest.mark.parametrize("gamma", [1.0, 0.8])
@pytest.mark.parametrize("is_wavy", [False, True])
def test_the_plan_is_the_best_of_all_sequences(gamma, is_wavy):
    env, data, target = navigation(4, start_variation=0.1, max_episode_steps=8, turn=6)
    experts = [wavy(env, 0), wavy(env, 2)] if is_wavy else [env.crude_model, "nearest"]
    options = {"experts": experts, "true_model": env.transition}
    evaluator = MCTSMoE(depth=None, budget=2**8, **options)
    estimate = evaluator.evaluate(data, target, gamma=gamma)
    problem, fitted = plain(evaluator, data, target, gamma)
    for episode, chosen in enumerate(estimate.experts.reshape(4, 8)):
        bounds = every_sequence(problem, fitted, episode)
        assert bounds[tuple(chosen)] == pytest.approx(min(bounds.values()))
        assert estimate.bounds[episode] == pytest.approx(min(bounds.values()))
    assert estimate.bound < GreedyMoE(**options).evaluate(data, target, gamma=gamma).bound


@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 4))
def test_a_full_budget_finds_the_optimum_of_any_tree(seed, n_experts, depth):
    rng = np.random.default_rng(seed)
    # Node i has the children i * n_experts + 1, + 2, ...
    errors, weights = rng.exponential(size=(5, 121, n_experts, 2)), rng.random((depth, 2))

    def new_nodes(trees, nodes):
        return NewNodes((trees, nodes), errors[trees, nodes], np.zeros(len(trees), bool))

    def cost(tree, sequence):
        node, total = 0, 0.0
        for level, expert in enumerate(sequence):
            total += errors[tree, node, expert] @ weights[level]
            node = node * n_experts + 1 + expert
        return total

    uct = BatchedUCT(lambda at, experts: new_nodes(at[0], at[1] * n_experts + 1 + experts))
    roots = new_nodes(np.arange(5), np.zeros(5, int))
    choices = uct.search(roots, np.full(5, MISSING), weights, n_experts**depth)
    for tree, choice in enumerate(choices):
        sequences = product(range(n_experts), repeat=depth)
        assert choice == min(sequences, key=lambda sequence: cost(tree, sequence))[0]


def simulation_error(evaluator, problem):
    return abs(solve(evaluator, problem).diagnostics["model_value"] - 141)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_told", [False, True])
def test_on_navigation_planning_beats_greed_and_both_experts(seed, is_told):
    env, data, target = navigation(20, seed, start_variation=0.1, noise=0.02)
    experts = [env.crude_model, "nearest"]
    options = {"experts": experts, "true_model": env.transition if is_told else None}
    problem = Problem(FittedLog(data), target)
    others = [GreedyMoE(**options), *(ModelRollout(model=model) for model in experts)]
    least = min(simulation_error(other, problem) for other in others)
    for planner in (MCTSMoE(**options), MCTSMoE(switch_penalty=1, **options)):
        assert simulation_error(planner, problem) < 0.7 * least


def test_true_errors_and_constants_make_the_bound_exact():
    env, data, target = navigation()
    estimate = MCTSMoE(
        experts=[env.crude_model, "nearest"],
        metric=lambda a, b: np.abs(a - b).sum(axis=-1),
        true_model=env.transition,
        lipschitz=(1, 1),
    ).evaluate(data, target)
    assert estimate.experts[1:15].tolist() == [1] * 11 + [0] * 3
    assert (estimate.value, estimate.bound) == pytest.approx((123, 141 - 123))


@given(st.integers(0, 2**32), st.floats(0, 3), st.floats(0, 3), st.floats(0, 1))
def test_the_bound_and_its_weights_match_the_double_sum(seed, growth, slope, gamma):
    errors, constants = np.random.default_rng(seed).random((7, 2)), Lipschitz(growth, slope)
    expected = sum(
        gamma**t * (slope * sum(growth**k * errors[t - k - 1, 0] for k in range(t)) + errors[t, 1])
        for t in range(7)
    )
    assert return_bounds(errors, np.array([0, 7]), constants, gamma, np.inf) == pytest.approx(
        expected
    )
    weights = StepWeights(constants, gamma, 7).window(0, 7)
    assert (weights * errors).sum() / weights[0, 1] == pytest.approx(expected)


def test_nothing_overflows_on_a_long_horizon():
    constants, horizon = Lipschitz(50.0, 1e6), 5000
    bound = return_bounds(np.ones((horizon, 2)), np.array([0, horizon]), constants, 1.0, 2.0)
    assert bound == 1 + 2 * (horizon - 1)
    weights = StepWeights(constants, 1.0, horizon).window(0, 3)
    assert weights[:, 0] == pytest.approx([1, 1 / 50, 1 / 2500])


def test_the_policy_and_the_experts_are_asked_in_batches():
    env, data, _ = navigation(100, start_variation=0.1)
    asked, predicted = [], []

    def policy(states):
        asked.append(len(states))
        return env.reference_policies()["target"](states)

    def model(states, actions):
        predicted.append(len(states))
        return env.crude_model(states, actions)

    counted = gym_ope.as_policy(policy, data.action_space, batched=True)
    MCTSMoE(experts=[model, "nearest"]).evaluate(data, counted)
    assert max(len(asked), len(predicted)) < 100 * 16 / 4
