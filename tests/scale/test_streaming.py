"""A log read in pieces gives the answers of the same log in memory."""

import tracemalloc
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gym_ope
from gym_ope.data import LogWriter, parquet
from gym_ope.data.pieces import plan_pieces
from gym_ope.evaluators import DR, FQE, IS, MAGIC, MRDR, PDIS, SCOPE, Auto
from gym_ope.evaluators.base import evaluate_on
from gym_ope.evaluators.comparison import behaviour_estimate
from gym_ope.nuisance import stream as streams
from gym_ope.nuisance.log import FittedLog
from tests.coverage import covers
from tests.evaluators.logs import log_of, random_episodes
from tests.scale.logs import GAMMA, cut_short, grid_log, grid_policy, stored, stream_of

TARGET = grid_policy(0.3)
EXACT = [
    IS(),
    IS(weighted=True),
    PDIS(),
    PDIS(weighted=True),
    SCOPE(potential=lambda states: states * 3.0, weighted=True),
    FQE(),
    Auto(),
]


def assert_same(streamed, loaded):
    if any(
        each.diagnostics.get("weighted_share") or "weights" in each.evidence.rivals
        for each in (streamed, loaded)
    ):
        # DR's Q is fitted within each piece.
        assert streamed.diagnostics["model_value"] == pytest.approx(
            loaded.diagnostics["model_value"]
        )
        assert streamed.value == pytest.approx(loaded.value, abs=loaded.standard_error)
        return
    assert streamed.value == pytest.approx(loaded.value, rel=1e-9, abs=1e-9)
    assert streamed.interval == pytest.approx(loaded.interval, rel=1e-7, abs=1e-7)
    assert streamed.influence == pytest.approx(loaded.influence, rel=1e-7, abs=1e-7)
    assert streamed.effective_sample_size == pytest.approx(loaded.effective_sample_size)
    assert (streamed.limits, streamed.verdict) == (loaded.limits, loaded.verdict)


def never_the_last_action():
    behaviour = np.tile([0.3, 0.4, 0.3, 0.0], (12, 1))
    data = gym_ope.collect("DenseGrid-v0", behaviour, 400, seed=0, horizon=10)
    return replace(data, behaviour_probabilities=None)


LOGS = {
    "whole episodes": grid_log,
    "short horizon": lambda: grid_log(horizon=6),
    "cut off in one piece": lambda: cut_short(grid_log(), np.arange(60), 3),
    "longest last": lambda: (data := grid_log())[np.argsort(data.lengths)],
    "an untried action": never_the_last_action,
}


@pytest.mark.parametrize("kind", LOGS)
def test_pieces_give_the_answers_of_the_loaded_log(kind, tmp_path):
    data = LOGS[kind]()
    stream = stream_of(stored(data, tmp_path))
    for evaluator in EXACT:
        streamed = evaluate_on(evaluator, stream, TARGET)
        assert "random" not in streamed.diagnostics.get("method", "")
        assert_same(streamed, evaluator.evaluate(data, TARGET, gamma=GAMMA))
    assert_same(behaviour_estimate(stream), behaviour_estimate(FittedLog(data, GAMMA)))


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), longest=st.integers(1, 12), greedy=st.booleans())
def test_any_small_log_streams_exactly(seed, longest, greedy, tmp_path_factory):
    rng = np.random.default_rng(seed)
    behaviour, target = rng.dirichlet([4, 4], (2, 3))
    target = np.eye(2)[target.argmax(axis=1)] if greedy else target
    data = log_of(random_episodes(rng, behaviour, 40, longest), 3, cut=[1, 30])
    stream = stream_of(stored(data, tmp_path_factory.mktemp("log")), 3)
    # These episodes end more often as they go on. A model that learns so is fitted to a sample.
    remembers = "no history" not in repr(gym_ope.fit(data))
    for evaluator in (IS(), PDIS(weighted=True), FQE()):
        streamed = evaluate_on(evaluator, stream, target)
        loaded = evaluator.evaluate(data, target, gamma=GAMMA)
        if remembers and isinstance(evaluator, FQE):
            assert streamed.interval == pytest.approx(loaded.interval, abs=0.05)
        else:
            assert_same(streamed, loaded)


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "Taxi-v4"])
def test_tables_stream_tuples_and_masks(env_id, tmp_path):
    count = gym.make(env_id).action_space.n

    def uniform(_):
        return np.full(count, 1 / count)

    def allowed(_, mask):
        return mask / mask.sum()

    data = gym_ope.collect(env_id, uniform, 1500 if count == 2 else 300, seed=0, horizon=8)
    target = uniform if data.masks is None else allowed
    streamed = evaluate_on(FQE(), stream_of(stored(data, tmp_path)), target)
    assert "random" not in streamed.diagnostics["method"]
    assert_same(streamed, FQE().evaluate(data, target, gamma=GAMMA))


def test_a_sample_changes_no_value_that_is_a_sum(tmp_path):
    data = grid_log(2000)
    stream = stream_of(stored(data, tmp_path, 8), whole_sample=False)
    assert len(stream.sample.data) == pytest.approx(500, abs=4)
    for evaluator in (PDIS(), Auto()):
        streamed = evaluate_on(evaluator, stream, TARGET)
        loaded = evaluator.evaluate(data, TARGET, gamma=GAMMA)
        # The tests of the past, which may move Auto's value, see only the sample.
        sums = [each.diagnostics.get("model_value", each.value) for each in (streamed, loaded)]
        assert sums[0] == pytest.approx(sums[1], rel=1e-9)
        assert streamed.standard_error == pytest.approx(loaded.standard_error, rel=0.01)
    truth = float(gym_ope.true_value("DenseGrid-v0", TARGET, gamma=GAMMA))
    for evaluator in (DR(), MRDR(), SCOPE(weighted=True)):
        streamed = evaluate_on(evaluator, stream, TARGET)
        loaded = evaluator.evaluate(data, TARGET, gamma=GAMMA)
        assert streamed.diagnostics["episodes_used"] == 2000
        assert streamed.standard_error == pytest.approx(loaded.standard_error, rel=0.3)
        assert covers(streamed, truth)


def test_what_cannot_stream_says_that_it_used_a_sample(tmp_path):
    data = grid_log()
    unknown = replace(data, log_propensities=None, behaviour_probabilities=None)
    own = type("Own", (PDIS,), {})()
    cases = [(MAGIC(), data), (SCOPE(train_share=0.3), data), (PDIS(), unknown), (own, data)]
    for index, (evaluator, log) in enumerate(cases):
        stream = stream_of(stored(log, tmp_path / str(index)), 3, whole_sample=False)
        estimate = evaluate_on(evaluator, stream, TARGET)
        assert f"a random {len(stream.sample.data)} of the log's 600 episodes" in repr(estimate)


def test_evaluate_and_compare_take_a_path(tmp_path, monkeypatch):
    data = grid_log()
    expected = gym_ope.compare(data, {"new": TARGET}, gamma=GAMMA)
    assert_same(gym_ope.evaluate(str(stored(data, tmp_path)), TARGET, gamma=GAMMA), expected["new"])
    monkeypatch.setattr(streams, "plan_pieces", lambda path: plan_pieces(path, 2500))
    streamed = gym_ope.compare(tmp_path, {"new": TARGET}, gamma=GAMMA)
    assert streamed["new"].diagnostics["episodes_used"] == 600
    assert streamed.difference("new").value == pytest.approx(expected.difference("new").value)


def test_one_large_part_is_read_in_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 500)
    (data := grid_log()).save(tmp_path)
    pieces = plan_pieces(tmp_path, 1500)
    assert len(pieces) > 3
    joined = gym_ope.Dataset.concatenate(piece.read() for piece in pieces)
    for name in ("offsets", "episode_ids", "rewards", "behaviour_probabilities"):
        assert np.array_equal(getattr(joined, name), getattr(data, name))
    assert len(set(pq.read_table(tmp_path)["episode"].to_pylist())) == 600


def test_a_damaged_part_is_named(tmp_path):
    part = sorted(stored(grid_log(), tmp_path).glob("*.parquet"))[3]
    content = bytearray(part.read_bytes())
    content[100] ^= 1
    part.write_bytes(content)
    with pytest.raises(gym_ope.LogError, match=f"{part.name} is damaged"):
        stream_of(tmp_path)


@pytest.mark.parametrize("evaluator", [PDIS(), Auto()])
def test_memory_follows_a_piece_and_not_the_log(evaluator, tmp_path):
    uniform = np.full((48, 4), 0.25)
    part = gym_ope.collect("CliffWalking-v1", uniform, 1, seed=0, horizon=20)[[0] * 1500]

    def peak(count):
        for _ in range(count):
            LogWriter(tmp_path / str(count)).append(part)
        tracemalloc.start()
        evaluate_on(evaluator, stream_of(tmp_path / str(count), count, whole_sample=False), uniform)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    peak(2)
    assert peak(9) < 1.3 * peak(3)
