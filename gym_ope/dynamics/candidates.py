"""What a rule for the reward or the ending learns from: the state, action and next state."""

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Examples, Inputs

_RARE_ROWS = 1000


def views(transitions: Transitions) -> dict[str, Array]:
    """The sets of columns that a rule may read, by name. The last is the widest."""
    width = transitions.coordinates.width
    before = {"the state": np.arange(width)}
    if not transitions.has_successor.all():
        return before
    return {
        "the next state": width + np.arange(width),
        **before,
        "both states": np.arange(2 * width),
    }


def sample_rows(
    transitions: Transitions, teachers: Array, rare: list[Array], usual: int
) -> tuple[Array, Array]:
    """Rows that favour the rare kinds, and how many rows each one stands for."""
    samples, weights, left = [], [], teachers
    quotas = [(kind, max(_RARE_ROWS, int(usual * kind.mean()))) for kind in rare]
    for kind, most in [*quotas, (left, usual)]:
        rows = transitions.some(left & kind, most)
        samples.append(rows)
        weights.append(np.full(len(rows), (left & kind).sum() / max(len(rows), 1)))
        left = left & ~kind
    return np.concatenate(samples), np.concatenate(weights)


def examples_at(transitions: Transitions, rows: Array, weights: Array, values: Array) -> Examples:
    ended = transitions.log.data.terminated[rows]
    inputs = widened(transitions.hinted(rows), transitions.after(rows), ended)
    examples = transitions.examples(rows, inputs, values[rows].reshape(len(rows), -1).astype(float))
    return examples._replace(weights=weights / weights.mean())


def widened(inputs: Inputs, after: Array, ended: Array | float) -> Inputs:
    states = np.empty((len(after), 2 * after.shape[1] + 1))
    states[:, : after.shape[1]], states[:, after.shape[1] : -1] = inputs.states, after
    states[:, -1] = ended
    return inputs._replace(states=states)
