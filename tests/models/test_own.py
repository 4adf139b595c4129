"""A user's own `Model`, with a memory; and faults that fits once had in common."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Lasso, Ridge

import gym_ope
from gym_ope import Model, Outcome, State
from gym_ope.evaluators import Auto, GreedyMoE, MCTSMoE, ModelRollout
from gym_ope.evaluators.long_run import in_blocks
from gym_ope.learners.designs import Training
from gym_ope.nuisance.log import FittedLog
from tests.coverage import covers
from tests.dynamics.dynamics_logs import spring_log
from tests.evaluators.logs import one_step
from tests.evaluators.test_checking import chance, late, world_of
from tests.models.kinds import RNG, case, model_of
from tests.questions.test_questions import chain_log

WORLD = world_of(late, 2)


class Delayed(Model):
    """The truth of `WORLD`, where `gain` is 0.5. It updates its memory in place."""

    def __init__(self, gain=0.5, beyond=np.inf):
        self.gain, self.beyond = gain, beyond

    def start(self, observations):
        count = len(observations)
        return State(observations, np.zeros(count, int), {"pending": np.zeros((count, 2))})

    def step(self, state, actions, rng, member=0):
        level, pending = state.observations[:, 0], state.memory["pending"]
        level = rng.normal(0.7 * level + self.gain * pending[:, 1] + 3 * (level > self.beyond), 0.3)
        pending[:] = np.c_[actions, pending[:, 0]]
        after = level[:, None]
        return State(after, state.steps + 1, state.memory), Outcome(after, level, False)


@pytest.fixture(scope="module")
def truth():
    return WORLD.returns(chance(0.9), 9).mean()


def test_a_right_model_with_memory_passes_and_a_wrong_one_is_corrected(truth):
    data = case("delay").data
    right, wrong = (ModelRollout(model=Delayed(x)).evaluate(data, chance(0.9)) for x in (0.5, 0.3))
    assert right.diagnostics["model_value"] == pytest.approx(truth, abs=0.4)
    assert not any(check.finding for check in right.checks)
    assert covers(right, truth, within=2.3)
    assert abs(wrong.value - truth) < abs(wrong.diagnostics["model_value"] - truth) / 3


@pytest.mark.parametrize("mixture", [GreedyMoE, MCTSMoE])
def test_an_expert_keeps_its_memory_while_another_is_followed(mixture, truth):
    experts = [Delayed(beyond=1.0), "linear"]
    found = mixture(experts=experts, n_rollouts=400).evaluate(case("delay").data, chance(0.9))
    assert min(found.diagnostics["expert_shares"]) > 0.02
    assert found.diagnostics["model_value"] == pytest.approx(truth, abs=1)
    assert covers(found, truth, within=4)


class Drift(Model):
    """A velocity that no observation shows, and no noise."""

    def __init__(self, gain):
        self.gain = gain

    def start(self, observations):
        return State(observations, np.zeros(len(observations), int), np.zeros(len(observations)))

    def step(self, state, actions, rng, member=0):
        speed = 0.7 * state.memory + self.gain * (actions - 0.5)
        after = 0.9 * state.observations + speed[:, None]
        return State(after, state.steps + 1, speed), Outcome(after, after[:, 0], False)


def test_a_copy_is_not_trusted_for_being_near_where_the_state_is_hidden():
    rng, real, steps = RNG(0), Drift(1.0), []
    state = real.start(rng.normal(size=(300, 1)))
    for _ in range(8):
        before, actions = state.observations, rng.integers(2, size=300)
        state, outcome = real.step(state, actions, rng)
        steps.append((np.arange(300), before, actions, outcome.rewards, outcome.observations))
    names = "episode", "observations", "actions", "rewards", "next_observations"
    columns = (np.stack(x, 1).reshape(2400, *x[0].shape[1:]) for x in zip(*steps, strict=True))
    data = gym_ope.Dataset.from_arrays(
        **dict(zip(names, columns, strict=True)),
        terminated=np.zeros(2400, bool),
        truncated=np.arange(2400) % 8 == 7,
        observation_space=Box(-np.inf, np.inf, (1,), np.float64),
        action_space=Discrete(2),
    )
    found = GreedyMoE(experts=[Drift(1.03), "nearest"]).evaluate(data, chance(0.7))
    assert found.diagnostics["expert_shares"][0] > 0.8


def test_a_fitted_model_serves_as_an_expert():
    found = GreedyMoE(experts=[model_of("delay")]).evaluate(case("delay").data, chance(0.9))
    assert found.value == pytest.approx(gym_ope.evaluate(*case("delay")[:2]).value, abs=0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, outcome: outcome, "a State and an Outcome"),
        (lambda state, outcome: (state._replace(memory=None), outcome), "form of its memory"),
        (lambda state, outcome: (state._replace(memory=np.zeros(3)), outcome), "a row for each"),
        (lambda state, outcome: (state, outcome._replace(rewards=np.nan)), "NaN"),
    ],
)
def test_a_faulty_model_is_explained(change, message):
    class Faulty(Delayed):
        def step(self, *arguments):
            return change(*super().step(*arguments))

    with pytest.raises(ValueError, match=message):
        ModelRollout(model=Faulty()).evaluate(case("delay").data, chance(0.9))


def test_a_model_is_not_called_exact_untested():
    rng, many = RNG(0), Discrete(140)
    data = one_step(
        rng.normal(size=(600, 2)), rng.integers(140, size=600), rng.normal(size=600), many
    )
    data = replace(
        data, final_observations_known=False, log_propensities=np.full(600, -np.log(140))
    )
    found = gym_ope.evaluate(data, lambda _: 3)
    assert "exact" not in found.diagnostics["method"]
    assert found.diagnostics["held_out_error"] > 0.5


def test_a_changed_metric_or_column_is_not_answered_from_old_fits():
    def metric(first, second):
        return np.linalg.norm((first - second) * weights, axis=-1)

    data, weights, mixture = spring_log(), np.ones(2), GreedyMoE(experts=["nearest"], metric=metric)

    def simulated(log):
        return mixture.evaluate(log, chance(1)).diagnostics["model_value"]

    before, weights[0] = simulated(data), 0.01
    assert before != simulated(data) == simulated(replace(data))
    data.infos["cost"], values = data.rewards.copy(), []
    for _ in range(2):
        values.append(gym_ope.evaluate(data, chance(1), reward="cost").value)
        data.infos["cost"] *= 100
    assert values[1] == pytest.approx(100 * values[0], rel=1e-3)


def test_blocks_stay_endless_whatever_the_effort():
    assert in_blocks(FittedLog(chain_log(0, 2500)), False).informed(Training(2)).is_endless


def test_a_learner_is_neither_dropped_nor_seeded_alike(monkeypatch):
    with pytest.raises(ValueError, match="two regressors"):
        Auto(learner=[Ridge(), Lasso()])
    seeds, fit = [], ExtraTreesRegressor.fit
    monkeypatch.setattr(
        ExtraTreesRegressor, "fit", lambda own, *x: seeds.append(own.random_state) or fit(own, *x)
    )
    gym_ope.fit(data := spring_log(10), learner=ExtraTreesRegressor(2), seed=3)
    assert set(seeds) == {FittedLog(data, seed=3).seed}
