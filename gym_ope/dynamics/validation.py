"""How a model does on stretches of logged episodes that it has not seen."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import take
from gym_ope.dynamics.base import Dynamics
from gym_ope.dynamics.gaps import GapColumns
from gym_ope.dynamics.transitions import Transitions

_STRETCHES = 400
_STEPS = 20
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
        return max(self.error, self.reward_error, self.wrong_endings) < 1e-3


class Windows:
    """Stretches of logged episodes: their `rows` at each step, with those still running first."""

    def __init__(self, transitions: Transitions) -> None:
        data = transitions.log.data
        firsts = transitions.some(transitions.has_successor, _STRETCHES)
        ends = data.offsets[data.episodes[firsts] + 1]
        ends = ends - ~transitions.has_successor[ends - 1]
        order = np.argsort(firsts - ends, kind="stable")
        self.firsts, lengths = firsts[order], (ends - firsts)[order]
        steps = range(min(_STEPS, lengths.max(initial=0)))
        self.rows = [self.firsts[lengths > step] + step for step in steps]
        self.members = transitions.held_out_members[self.firsts]


def multi_step_error(model: Dynamics) -> MultiStepError:
    """Start from logged states and take the logged actions, feeding predictions back in."""
    return model.shared(_multi_step_error)


def _multi_step_error(model: Dynamics) -> MultiStepError:
    transitions, encode = model.transitions, model.coordinates.encode
    data, windows = transitions.log.data, Windows(transitions)
    if not windows.rows:
        return MultiStepError(0.0, 0.0, 0.0)
    observations = take(data.observations, windows.firsts)
    first, shares, reward_errors, wrong = encode(observations), [], [], 0
    for rows in windows.rows:
        running = slice(len(rows))
        query = model.held_out(rows)._replace(observations=take(observations, running))
        observations, rewards, chances = model.predict(query)
        actual = transitions.after(rows)
        errors = np.abs(encode(observations) - actual).mean(axis=0)
        naive = np.abs(first[running] - actual).mean(axis=0)
        moves = naive > 1e-9 if naive.max() > 1e-9 else slice(None)
        share = errors / np.maximum(naive, 0.01 * naive.max() + 1e-9)
        shares.append(np.minimum(share[moves], _WORST_SHARE).mean())
        reward_errors.append(rewards - data.rewards[rows])
        wrong += int(np.sum(np.abs(chances - data.terminated[rows]) == 1))
    misses = np.concatenate(reward_errors)
    error = np.average(shares, weights=[len(part) for part in reward_errors])
    size = np.abs(misses - misses.mean()).mean() / (data.rewards.std() or 1.0)
    return MultiStepError(float(error), float(size), wrong / len(misses))


def step_error(model: Dynamics) -> float:
    """The held-out error of one step, as a share of its usual size: a geometric mean.

    It is the fairer test under noise, which the logged actions reacted to but a replay leaves out.
    """
    transitions, errors, changes = model.transitions, [], []
    for rows in transitions.in_chunks(transitions.some(transitions.has_successor, _SINGLE_STEPS)):
        after = transitions.after(rows)
        errors.append(after - model.mean_states(model.held_out(rows)))
        if transitions.log.gaps:
            columns = GapColumns(transitions)
            errors[-1][:, columns.values] *= columns.measured(rows)
        changes.append(after - transitions.before(rows).states)
    shares = np.concatenate(errors) / np.maximum(np.concatenate(changes).std(axis=0), 1e-6)
    sizes = np.array([np.abs(shares).mean(axis=0), np.sqrt((shares**2).mean(axis=0))])
    return float(np.exp(np.log(sizes + _SMALL_ERROR).mean()))
