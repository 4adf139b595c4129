"""Long horizons and large spaces cost only what the log holds."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gym_ope
from gym_ope.evaluators import DR, FQE, PDIS, Auto
from gym_ope.nuisance import tabular
from tests.evaluators.logs import log_of, random_episodes
from tests.scale.logs import cut_short, grid_log, grid_policy

UNIFORM = np.full((3, 2), 0.5)


@pytest.mark.parametrize("evaluator", [FQE(), DR()])
def test_a_table_that_stops_at_its_fixed_point_is_unchanged(evaluator, monkeypatch):
    data, target = replace(cut_short(grid_log(), [0, 1], 2), horizon=1500), grid_policy(0.3)
    steps, action_values = [], tabular.TabularValues._action_values

    def counted(values, step):
        steps.append(step)
        return action_values(values, step)

    monkeypatch.setattr(tabular.TabularValues, "_action_values", counted)
    quick = evaluator.evaluate(data, target)
    assert len(steps) < 750
    monkeypatch.setattr(tabular, "_ROUNDING", -1.0)
    full = evaluator.evaluate(data, target)
    assert (quick.value, *quick.interval) == pytest.approx((full.value, *full.interval), rel=1e-10)


@pytest.mark.parametrize("evaluator", [PDIS(), DR(), Auto()])
def test_one_long_episode_pads_no_other(evaluator):
    rng = np.random.default_rng(0)
    long = [(step % 3, step % 2, 1.0, 0.5) for step in range(20_000)]
    data = log_of([*random_episodes(rng, UNIFORM, 20_000, 3), long])
    evaluator.evaluate(data[:20], UNIFORM)
    tracemalloc.start()
    evaluator.evaluate(data, UNIFORM, gamma=0.9)
    highest = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert highest < 20_000 * 20_000  # under one byte for each padded step


def test_a_table_holds_only_the_states_visited():
    data = log_of(random_episodes(np.random.default_rng(0), UNIFORM, 200, 5))
    spread = {name: getattr(data, name) * 10**14 for name in ("observations", "next_observations")}
    vast = replace(data, observation_space=spaces.Discrete(10**15), **spread)
    estimate = gym_ope.evaluate(vast, lambda state: [0.3, 0.7])
    assert estimate.interval == gym_ope.evaluate(data, lambda state: [0.3, 0.7]).interval


def test_an_absurd_horizon_is_refused():
    with pytest.raises(gym_ope.LogError, match=r"2,147,483,647 steps.*real time limit"):
        PDIS().evaluate(replace(grid_log(5), horizon=2**31 - 1), grid_policy(0.3))
