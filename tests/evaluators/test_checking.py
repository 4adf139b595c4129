"""Whatever is wrong with a model, the log corrects it or the result says that it cannot."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from sklearn.dummy import DummyRegressor

import gym_ope
from gym_ope.benchmark.worlds import World, draw
from gym_ope.evaluators import (
    DR,
    FQE,
    PDIS,
    Auto,
    DoubleRL,
    DualDICE,
    Evaluator,
    GreedyMoE,
    MCTSMoE,
    ModelRollout,
)
from gym_ope.evaluators.base import solve
from gym_ope.inference import Evidence
from gym_ope.inference.conclusion import NO_CONFOUNDING
from gym_ope.nuisance.behaviour import BehaviourFit
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.coverage import covers
from tests.evaluators.logs import log_of, one_step
from tests.evaluators.test_known_faults import each

TWO = Discrete(2)


def chance(of_one):
    return gym_ope.as_policy(
        lambda x: np.tile([1 - of_one, of_one], (len(x), 1)), TWO, batched=True
    )


def world_of(step, hidden=0, **settings):
    def start(rng, count):
        return np.c_[rng.integers(3, size=count), np.zeros((count, hidden))]

    sizes = {"horizon": 12, "n_episodes": 200, "visible": 1, **settings}
    return World(start, step, behaviour=chance(0.5), targets=(chance(0.9), chance(0.6)), **sizes)


def study(world, evaluator=None, seed=0):
    data, target = world.log(np.random.default_rng(seed)), world.targets[0]
    return (evaluator or Auto()).evaluate(data, target), world.returns(target, 99).mean()


def pushed(x, push, rng):
    return rng.normal(0.7 * x[:, 0] + 0.5 * push, 0.3)


def markov(x, a, t, rng):
    return (level := pushed(x, a, rng))[:, None], level, False


def late(x, a, t, rng):
    return np.c_[level := pushed(x, x[:, 2], rng), a, x[:, 1]], level, False


def reversing(x, a, t, rng):
    return (level := pushed(x, a if t < 6 else -a, rng))[:, None], level, False


def billed(x, a, t, rng):
    rewards = rng.normal(a - 0.2 * x[:, 1], 0.3)
    return np.c_[rng.integers(3, size=len(x)), x[:, 1] + a], rewards, False


def ageing(x, a, t, rng):
    return rng.integers(3, size=(len(x), 1)), a * (12.0 - t), a == 1


LACKING = {
    "the last 2 actions": world_of(late, 2),
    "the step": world_of(reversing),
    "running totals": world_of(billed, 1, n_states=3),
}


@pytest.mark.parametrize("trace", LACKING)
def test_a_model_is_given_what_it_lacked(trace):
    estimate, truth = study(LACKING[trace])
    assert trace in estimate.diagnostics["method"]
    assert covers(estimate, truth)
    assert np.ptp(estimate.interval) < 2.5
    assert estimate.verdict == ("reliable" if trace == "the step" else "caution")


def test_a_table_learns_a_prize_that_shrinks_with_the_clock():
    estimate, truth = study(replace(world_of(ageing, n_states=3), behaviour=chance(0.15)))
    assert estimate.value == pytest.approx(truth, abs=0.1)


def test_a_markov_model_passes_and_is_given_nothing():
    estimate, truth = study(world_of(markov))
    assert (estimate.verdict, covers(estimate, truth)) == ("reliable", True)
    assert "includes" not in estimate.diagnostics["method"]
    assert all(check.power > 0.5 and not check.finding for check in estimate.checks)


def ignoring_the_action(observations, actions):
    return 0.7 * observations + 0.25, 0.7 * observations[:, 0] + 0.25, False


@each(
    [
        FQE(regressor=DummyRegressor()),
        ModelRollout(model=DummyRegressor()),
        ModelRollout(model=ignoring_the_action),
        GreedyMoE(experts=[ignoring_the_action]),
        MCTSMoE(experts=[ignoring_the_action, DummyRegressor()]),
    ]
)
def test_a_model_that_ignores_the_action_is_corrected(evaluator):
    estimate, truth = study(world_of(markov), evaluator)
    own = estimate.diagnostics["model_value"]
    assert abs(estimate.value - truth) < abs(own - truth) / 2
    assert covers(estimate, truth, within=0.8 * np.ptp(estimate.limits))


def test_a_better_model_earns_a_narrower_interval():
    def step(x, a, t, rng):
        return (level := 0.7 * x[:, 0] + 0.5 * a)[:, None], np.sin(2 * level), False

    def model(offset=0.0, keep=0.7):
        def function(observations, actions):
            level = keep * observations[:, 0] + 0.5 * actions
            return level[:, None], np.sin(2 * level) + offset, False

        return ModelRollout(model=function)

    world = world_of(step)
    (true, truth), (shifted, _), (wrong, _) = (
        study(world, m) for m in (model(), model(0.01), model(keep=0.5))
    )
    assert shifted.interval == pytest.approx(true.interval, abs=0.1)
    assert shifted.value == pytest.approx(true.value, abs=1e-3)
    assert np.ptp(wrong.interval) > 2 * np.ptp(true.interval)
    for estimate in (true, shifted, wrong):
        assert estimate.confidence_interval(0.99)[0] < truth < estimate.confidence_interval(0.99)[1]


def test_a_check_with_no_power_is_not_a_pass():
    world = replace(
        world_of(markov, horizon=150, n_episodes=35),
        behaviour=chance(0.2),
        targets=(chance(0.2),) * 2,
    )
    assert study(world)[0].verdict == "reliable"

    def noisy(x, a, t, rng):
        return rng.integers(3, size=(len(x), 1)), rng.normal(size=len(x)), False

    world = world_of(noisy, horizon=150, n_episodes=200, n_states=3)
    estimate, truth = study(replace(world, behaviour=chance(0.25)))
    assert any("No test of the model has power" in warning for warning in estimate.warnings)
    assert covers(estimate, truth)


def trial(seed, size=500):
    rng = np.random.default_rng(seed)
    contexts, actions = rng.normal(size=(size, 6)), rng.integers(2, size=size)
    rewards = rng.normal(0.3 * contexts[:, 0] + 0.15 * actions)
    return one_step(contexts, actions, rewards, TWO, propensities=np.full(size, 0.5))


def test_a_trial_gives_what_the_arms_means_do_whatever_the_seed():
    data = trial(0)
    arms = [data.rewards[data.actions == action] for action in (1, 0)]
    error = np.sqrt(sum(arm.var() / len(arm) for arm in arms))
    found = [
        gym_ope.compare(data, {"new": chance(1), "old": chance(0)}, seed=seed).difference(
            "new", "old", simultaneous=False
        )
        for seed in range(3)
    ]
    assert found[0].value == pytest.approx(arms[0].mean() - arms[1].mean(), abs=error / 2)
    assert np.ptp(found[0].interval) < 1.05 * 3.92 * error
    assert np.ptp([each.value for each in found]) < error / 4


@each([Auto(), FQE(), DR(), ModelRollout(model="linear"), MCTSMoE()])
def test_twins_differ_by_exactly_nothing(evaluator):
    data = world_of(markov, n_episodes=60).log(np.random.default_rng(0))
    found = gym_ope.compare(data, {"one": chance(0.9), "twin": chance(0.9)}, evaluator=evaluator)
    gap = found.difference("one", "twin")
    assert (gap.value, gap.interval, gap.verdict) == (0, (0, 0), "reliable")
    assert found.probability_best == {"one": 0.5, "twin": 0.5} or found.best is None


@each([Auto(), FQE()])
def test_a_clear_gain_is_reported_where_both_values_are_vague(evaluator):
    """Both policies take an untried action in state 0, and differ only in state 1."""
    rng = np.random.default_rng(0)
    states = (rng.random(4000) < 0.1).astype(int)
    actions = rng.integers(2, size=4000) * states
    episodes = [
        [(s, a, rng.random() / 2 + a / 2, 0.5 if s else 1.0)]
        for s, a in zip(states, actions, strict=True)
    ]
    policies = {"new": [[0.7, 0.3], [0, 1]], "old": [[0.7, 0.3], [1, 0]]}
    found = gym_ope.compare(log_of(episodes, reward_range=(0, 1)), policies, evaluator=evaluator)
    assert (found["new"].verdict, found.best) == ("unsupported", None)
    gap = found.difference("new", "old")
    assert 0 < gap.interval[0] < states.mean() / 2 < gap.interval[1] < 0.07
    assert gap.verdict == "reliable"
    assert "new beats old" in found.conclusion


def test_an_unsupported_policy_is_never_the_best():
    episodes = [[(0, i % 2, 1.0 + i % 2 + i % 3 / 10, 0.5)] for i in range(300)]
    policies = {"untried": [[0, 0.5, 0.5]], "known": [[0.8, 0.2, 0]]}
    found = gym_ope.compare(log_of(episodes, 1, 3, reward_range=(0, 5)), policies)
    assert (found.ranking[0], found.best) == ("untried", "known")
    assert found.probability_best == {"untried": 0, "known": 1}
    assert found.conclusion.startswith("Best that the log supports: known")


def test_a_deterministic_logger_shows_its_own_value_and_no_other():
    world = draw("deterministic logger", 0)
    found = gym_ope.compare(
        world.log(np.random.default_rng(0)),
        dict(zip(("moved", "same"), world.targets, strict=True)),
    )
    assert (found["moved"].verdict, found["same"].concerns) == ("unsupported", (NO_CONFOUNDING,))
    assert "cannot show its effect" in found["moved"].reason


def steady(count, **settings):
    rewards = np.random.default_rng(0).normal(5, 0.01, count)
    return log_of([[(0, 0, reward, 1.0)] for reward in rewards], 1, 1, **settings)


@each([PDIS(), Auto()])
def test_one_more_episode_is_no_cliff_and_a_declared_range_counts(evaluator):
    logs = (steady(count, reward_range=(0, 100)) for count in range(4, 40))
    widths = np.array([np.ptp(evaluator.evaluate(data, [[1.0]]).interval) for data in logs])
    assert (widths[1:] / widths[:-1] > 0.75).all()
    assert (widths[1:] < widths[:-1]).all()
    assert np.ptp(evaluator.evaluate(steady(39), [[1.0]]).interval) < widths[-1] / 100


def test_a_lower_bound_needs_a_declared_range():
    assert PDIS().evaluate(steady(100), [[1.0]]).lower_bound() == -np.inf
    bound = PDIS().evaluate(steady(100, reward_range=(-1000, 6)), [[1.0]]).lower_bound()
    assert -1000 < bound < 5 - 1000 * 0.02  # A loss of 1,000 in 50 episodes could have been missed.


def test_a_rollout_that_leaves_the_log_does_not_run_away():
    """On this draw, large radial weights cancel only among the logged states."""
    world = draw("clock", 10058)
    data = world.log(np.random.default_rng(10058))
    found = gym_ope.evaluate(data, world.targets[0], seed=10058)
    assert "radial" in found.diagnostics["method"]
    assert np.abs(found.trajectories.observations).max() < 2 * np.abs(data.observations).max()
    assert covers(found, world.returns(world.targets[0], 0).mean(), within=10)


def test_a_heavy_tail_reaches_the_verdict():
    rewards = np.random.default_rng(0).lognormal(0, 3, 300)
    estimate = gym_ope.evaluate(
        log_of([[(0, 0, reward, 1.0)] for reward in rewards], 1, 1), [[1.0]]
    )
    assert "tail is too heavy" in estimate.reason


@pytest.mark.parametrize(("evaluator", "horizon", "count"), [(PDIS(), 3, 40), (Auto(), 12, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_advice_about_more_episodes_comes_true(evaluator, horizon, count, seed):
    world = world_of(markov, horizon=horizon, n_episodes=count)
    advice = re.search(r"about ([\d,]+) more", " ".join(study(world, evaluator, seed)[0].warnings))
    more = replace(world, n_episodes=count + int(advice[1].replace(",", "")))
    assert study(more, evaluator, seed + 10)[0].effective_sample_size >= 30


def test_the_marginal_evaluators_are_the_means_of_their_scores():
    world = world_of(markov, horizon=4)
    problem = Problem(FittedLog(data := world.log(np.random.default_rng(0)), 0.9), world.targets[0])
    values = problem.held_out_values()
    ratio, q, _, next_v = values.occupancy
    assert solve(DualDICE(), problem).value == pytest.approx(ratio @ data.rewards / 200)
    correction = (ratio * data.rewards + next_v - q).sum() / 200
    start = values.control.v[data.steps == 0].mean()
    assert solve(DoubleRL(), problem).value == pytest.approx(start + correction)


def test_marginal_ratios_are_the_adjoint_of_fitted_q():
    """Ratios that solve the flow equations give the rewards the value that Q gives the starts."""
    world = world_of(markov, horizon=4)
    problem = Problem(FittedLog(data := world.log(np.random.default_rng(0)), 0.9), world.targets[0])
    start = problem.values.control.v[data.steps == 0].mean()
    assert problem.values.occupancy.ratio @ data.rewards / 200 == pytest.approx(start, rel=1e-3)


@each([DualDICE(), DoubleRL()])
@pytest.mark.parametrize("seed", [0, 2])
def test_a_flow_that_runs_away_is_solved_again(evaluator, seed):
    def balance(states):
        return (states @ [0.1, 0.3, 3, 1] > 0).astype(int)

    behaviour, target = (gym_ope.as_policy(balance, TWO, batched=True, epsilon=e) for e in (0.5, 0))
    estimate = evaluator.evaluate(gym_ope.collect("CartPole-v1", behaviour, 30, seed=seed), target)
    assert 0 < estimate.value < 1000


def test_a_fitted_part_can_be_injected():
    data = trial(0)
    problem, halves = (
        Problem(FittedLog(replace(data, log_propensities=None)), chance(1)),
        data.log_propensities,
    )
    problem.log.behaviour = BehaviourFit("a protocol", halves, halves)
    estimate = solve(PDIS(), problem)
    assert estimate.value == pytest.approx(PDIS().evaluate(data, chance(1)).value)
    assert estimate.diagnostics["behaviour_model"] == "a protocol"


def test_an_evaluator_may_return_evidence():
    class MeanReturn(Evaluator):
        def estimate(self, problem):
            returns = problem.data.returns()
            return Evidence(
                value=returns.mean(), influence=returns - returns.mean(), size=len(returns)
            )

    data = trial(0, 20)
    estimate = MeanReturn().evaluate(data, chance(0.5))
    assert estimate.standard_error == pytest.approx(data.rewards.std(ddof=1) / 20**0.5)
    assert (estimate.evaluator, estimate.verdict) == ("MeanReturn", "caution")
