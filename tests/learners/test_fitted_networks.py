"""The networks that learn Q-functions and potentials."""

import numpy as np
import pytest

from gym_ope.evaluators import DR, SCOPE
from gym_ope.learners.designs import Design
from gym_ope.nuisance import neural_q, shaping
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from tests.dynamics.dynamics_logs import play, starts
from tests.learners.test_networks import CALLERS_SETTINGS


def dosed(states, actions, rng=None):
    return 0.5 * states, states[:, 0] + actions, False


def test_neural_q_values_any_action_at_logged_rows():
    data = play(dosed, starts(300, 1), 3)
    problem = Problem(FittedLog(data), lambda _: 1)
    fit, rows = neural_q.NeuralQ(problem, problem.log.folds(2)), np.arange(data.n_steps)[::-2]
    logged = fit.action_values(rows, data.actions[rows])
    np.testing.assert_allclose(logged, fit.control.q[rows], atol=1e-5)
    idle, treated = (fit.action_values(rows, np.full(len(rows), action)) for action in (0, 1))
    np.testing.assert_allclose(treated, fit.control.v[rows], atol=1e-5)
    assert np.abs(treated - idle - 1).mean() < 0.1


@pytest.mark.parametrize("evaluator", [DR(regressor="neural"), SCOPE(potential="neural")])
def test_the_callers_torch_settings_change_no_estimate(evaluator, monkeypatch):
    brief = Design("brief", 16, 2, 32, 21, 1e-2, 0.0)
    monkeypatch.setattr(neural_q, "value_design", lambda *_: brief)
    monkeypatch.setattr(shaping, "POTENTIAL", brief)

    def value():
        return evaluator.evaluate(play(dosed, starts(60, 1), 3), lambda _: [0.3, 0.7]).value

    expected = value()
    for setting in CALLERS_SETTINGS:
        with setting():
            assert value() == expected
