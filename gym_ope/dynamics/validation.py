"""How a model does on logged episodes that it has not seen."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.model import Generator, Outcome, State
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Predictor

_STRETCHES, _STEPS = 400, 20
_SINGLE_STEPS = 6000
_SMALL_ERROR = 0.01  # keeps a coordinate that all models get right from deciding
_WORST_SHARE = 5.0


class MultiStepError(NamedTuple):
    """`error` is the mean error of the states, as a share of that of assuming no change.

    Each step and coordinate counts alike. `reward_error` is the mean size of the error of a step's
    reward, apart from a constant, as a share of the rewards' own deviation.
    """

    error: float
    reward_error: float
    # The share of steps on which the model is sure about termination, and wrong.
    wrong_endings: float

    @property
    def is_exact(self) -> bool:
        return max(self) < 1e-3


def stretches(
    transitions: Transitions, firsts: Array | None = None, n_steps: int = _STEPS
) -> list[Array]:
    """For each step of some stretches of episodes, the rows of those that are still running.

    The longest come first. By default they start at random rows that have a next observation, or
    at any if none has.
    """
    log, data = transitions.log, transitions.log.data
    usable = log.has_successor | ~log.has_successor.any()
    firsts = transitions.some(usable, _STRETCHES) if firsts is None else firsts[usable[firsts]]
    ends = data.offsets[data.episodes[firsts] + 1]
    ends = ends - ~usable[ends - 1]
    order = np.argsort(firsts - ends, kind="stable")
    firsts, lengths = firsts[order], (ends - firsts)[order]
    return [firsts[lengths > step] + step for step in range(min(n_steps, lengths.max(initial=0)))]


def open_loop(
    transitions: Transitions, by_step: list[Array], rng: Generator = None
) -> Iterator[tuple[Array, State, Outcome]]:
    """Take the logged actions along `stretches`, feeding the model's own states back in."""
    state = None
    for rows in by_step:
        state, outcome = transitions.step(rows, rng, state and state.take(slice(len(rows))))
        yield rows, state, outcome


def multi_step_error(transitions: Transitions) -> MultiStepError:
    return transitions.shared(_multi_step_error)


def _multi_step_error(transitions: Transitions) -> MultiStepError:
    log, data, by_step = transitions.log, transitions.log.data, stretches(transitions)
    first, shares, reward_errors, wrong = transitions.before(by_step[0]), [], [], 0
    for rows, state, outcome in open_loop(transitions, by_step):
        actual = transitions.after(rows)
        errors = np.abs(_encoded(transitions, state) - actual).mean(axis=0)
        naive = np.abs(first[: len(rows)] - actual).mean(axis=0)
        moves = naive > 1e-9 if naive.max() > 1e-9 else slice(None)
        share = errors / np.maximum(naive, 0.01 * naive.max() + 1e-9)
        shares.append(np.minimum(share[moves], _WORST_SHARE).mean() * log.has_successor.any())
        reward_errors.append(outcome.rewards - data.rewards[rows])
        wrong += int(np.sum(np.abs(1.0 * outcome.terminated - data.terminated[rows]) == 1))
    misses = np.concatenate(reward_errors)
    error = np.average(shares, weights=list(map(len, by_step)))
    size = np.abs(misses - misses.mean()).mean() / (data.rewards.std() or 1.0)
    return MultiStepError(float(error), float(size), wrong / len(misses))


def step_error(transitions: Transitions, mean_states: Predictor | None = None) -> float:
    """The held-out error of one step, as a share of its usual size: a geometric mean.

    It is the fairer test under noise, which the logged actions reacted to but a replay leaves out.
    `mean_states` predicts encoded states, where those are finer than the model's observations.
    """
    errors, changes = [], []
    for rows in transitions.in_chunks(
        transitions.some(transitions.log.has_successor, _SINGLE_STEPS)
    ):
        inputs, after = transitions.inputs(rows), transitions.after(rows)
        if mean_states is None:
            guesses = _encoded(transitions, transitions.step(rows, None)[0])
        else:
            guesses = mean_states(inputs, transitions.members[rows])
        errors.append((after - guesses) * ~transitions.unmeasured(rows))
        changes.append(after - inputs.states)
    shares = np.concatenate(errors) / np.maximum(np.concatenate(changes).std(axis=0), 1e-6)
    sizes = np.array([np.abs(shares).mean(axis=0), np.sqrt((shares**2).mean(axis=0))])
    return float(np.exp(np.log(sizes + _SMALL_ERROR).mean()))


def step_residuals(transitions: Transitions, rows: Array) -> Array:
    """(rows, D + 2) logged less predicted: of the encoded next state, the reward and
    termination. A coordinate that the log does not show has 0."""
    log, parts = transitions.log, []
    for own in transitions.in_chunks(rows):
        (state, guess), logged = transitions.step(own, None), transitions.outcomes(own)
        is_known = log.has_successor[own, None] & ~transitions.unmeasured(own)
        states = (transitions.after(own) - _encoded(transitions, state)) * is_known
        payoffs = np.subtract(logged[1:], guess[1:], dtype=float)
        parts.append(np.column_stack([states, payoffs.T]))
    return np.concatenate(parts)


def _encoded(transitions: Transitions, state: State) -> Array:
    return transitions.coordinates.encode(transitions.model.view(state).observations)
