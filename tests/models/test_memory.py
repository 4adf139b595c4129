"""What a model remembers, and the rules that a user gives it."""

from dataclasses import replace

import numpy as np
import pytest

import gym_ope
from benchmarks.corpus.figures import study
from benchmarks.corpus.generated import plant
from gym_ope.dynamics.history import History
from gym_ope.evaluators import Auto
from gym_ope.learners.stepwise import select_terms
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.traces import Series, Trace
from tests.coverage import covers
from tests.dynamics.dynamics_logs import play
from tests.evaluators.test_checking import chance

RNG = np.random.default_rng


def test_forward_selection_finds_the_true_terms_and_no_others():
    rng = RNG(0)
    x, noise = rng.normal(size=(5000, 12)), rng.standard_t(3, (5000, 2))
    assert not len(select_terms(x, noise + x[:, :2], 4, 20).variables)
    signal = x[:, 0] * x[:, 7] + np.maximum(x[:, 1], 0) + 0.5 * x[:, 9]
    terms = select_terms(x, signal[:, None] + 0.3 * noise, 4, 20)
    assert terms.is_complete
    assert set(terms.variables[terms.variables >= 4]) == {7, 9}
    terms(x, values := np.empty((5000, len(terms.variables))))
    design = np.c_[np.ones(5000), x[:, :4], values]
    assert np.std(signal - design @ np.linalg.lstsq(design, signal)[0]) < 0.03


def test_traces_are_those_of_a_plain_loop():
    data = plant("drift", 1).log(0, 300)
    log = FittedLog(data)
    wanted = [
        Trace("observations", 1, "lag", 3),
        Trace("observations", 0, "average", 8),
        Trace("changes", 0, "lag", 1),
        Trace("actions", 0, "lag", 5),
        Trace("actions", 0, "first"),
        Trace("squared actions", 0, "total"),
        Trace("steps", 0, "total"),
    ]
    assert set(wanted) <= set(log.shared(Series).traces(data.horizon))
    model, episode = History(log, wanted), data[1:2]
    found = model.view(model.replay(episode)).covariates
    seen, doses = log.encoder.encode(episode.observations), episode.actions[:, 0]
    doses, average = doses / data.actions.std(), seen[0, 0]
    for t in range(episode.n_steps):
        change, late = seen[t, 0] - seen[max(t - 1, 0), 0], doses[t - 5] * (t >= 5)
        plain = seen[max(t - 3, 0), 1], average, change, late, doses[0] * (t > 0)
        np.testing.assert_allclose(found[t], [*plain, doses[:t] @ doses[:t], t], atol=1e-5)
        average += (seen[t, 0] - average) / 8


@pytest.mark.parametrize(("trait", "n_exogenous"), [("dead-time", 0), ("seasons", 2)])
def test_a_generated_plants_policies_are_ranked(trait, n_exogenous):
    system = replace(plant(trait, 7), true_episodes=60)
    (width,) = system.make().observation_space.shape
    found = study(system, 0, Auto(exogenous=list(range(width - n_exogenous, width))), steps=8000)
    assert found["gain error"] < 0.2
    assert found["covered"] >= 0.8
    assert found["wrong"] == 0


def cliff():
    def step(states, actions, rng):
        after = 0.9 * states + 0.4 * actions[:, None] - 0.2 + rng.normal(0, 0.1, states.shape)
        return after, jagged(states, actions, after), falls(states, actions, after)

    return step, play(step, RNG(0).normal(0, 0.3, (150, 1)), 10)


def jagged(observations, actions, after):
    return np.sin(60 * after[:, 0] ** 2) + actions


def falls(observations, actions, after):
    return after[:, 0] > 0.8


def test_history_is_a_floor_and_a_key_of_the_cache(tmp_path):
    data = cliff()[1]
    assert "no history" in repr(gym_ope.fit(data, cache=tmp_path))
    model = gym_ope.fit(data, history=3, cache=tmp_path)
    assert "the last 3 actions and the last 3 observations" in repr(model)
    with pytest.raises(ValueError, match="from 0 to 100"):
        Auto(history=-1)


def test_known_rules_are_applied_to_the_rollouts():
    step, data = cliff()
    auto = Auto(reward_function=jagged, termination_function=falls)
    found = auto.evaluate(data, chance(0.8))
    rows = found.trajectories
    moves = rows.observations, rows.actions, rows.next_observations
    np.testing.assert_allclose(rows.rewards, jagged(*moves))
    np.testing.assert_array_equal(rows.terminated, falls(*moves))
    starts = data.observations[data.steps == 0].repeat(50, axis=0)
    real = play(step, starts, 10, lambda states, rng: 1 * (rng.random(len(states)) < 0.8))
    assert covers(found, real.returns().mean(), within=2)
    doses = gym_ope.compare(
        data, [chance(0.8)], evaluator=auto, metrics={"x": lambda r: r["action"]}
    )
    assert doses["policy 0"].value == found.value


@pytest.mark.parametrize(
    "wrong",
    [
        {"reward_function": lambda *step: jagged(*step) + 0.05},
        {"reward_function": lambda *step: -jagged(*step) + 1},
        {"termination_function": lambda observations, actions, after: after[:, 0] > 0.7},
    ],
)
def test_a_rule_that_the_log_refutes_is_not_used(wrong):
    data = cliff()[1]
    found = Auto(**wrong).evaluate(data, chance(0.8))
    assert found.value == gym_ope.evaluate(data, chance(0.8)).value
    assert any(f"refutes {next(iter(wrong))}" in warning for warning in found.warnings)


def test_a_rule_of_one_row_is_explained():
    with pytest.raises(ValueError, match="takes batches"):
        Auto(reward_function=lambda *_: 1.0).evaluate(cliff()[1], chance(0.8))
