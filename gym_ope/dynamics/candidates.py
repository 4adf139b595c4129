"""Choose a regression for a reward or an ending, from the state, the action and the next state."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.motion import Learner, held_out
from gym_ope.dynamics.neighbours import Predictor
from gym_ope.dynamics.transitions import Examples, Inputs, Transitions

_RARE_ROWS = 1000


class Candidate(NamedTuple):
    """A family, and which of the columns (before, after, terminated) it reads."""

    name: str
    columns: Array
    learner: Learner


class Chosen(NamedTuple):
    """A fit, with its held-out residuals and their loss."""

    name: str
    columns: Array
    predictor: Predictor
    residuals: Array
    loss: float

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return self.predictor(_reading(inputs, self.columns), members)[:, 0]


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
    inputs = widened(transitions.before(rows), transitions.after(rows), ended)
    examples = transitions.examples(rows, inputs, values[rows, None].astype(float))
    return examples._replace(weights=weights / weights.mean())


def best(
    examples: Examples,
    candidates: Iterable[Candidate],
    good_enough: float,
    total: Callable[[Array], float] = np.sum,
) -> Chosen:
    """The first candidate is the constant, whose loss the others are measured against.

    Candidates come simplest first, and a later one must win by more than chance. `total` adds up
    the rows' weighted squared errors.
    """
    fits: list[Chosen] = []
    for name, columns, learner in candidates:
        own = viewed(examples, columns)
        predictor = learner(own)
        residuals = own.targets - held_out(predictor, own)
        loss = total(examples.weights * residuals[:, 0] ** 2) / len(residuals)
        if not fits or loss * (1 + 0.5 / len(residuals) ** 0.5) < fits[-1].loss:
            fits.append(Chosen(name, columns, predictor, residuals, loss))
        if loss <= good_enough * fits[0].loss:
            break
    return fits[-1]


def widened(inputs: Inputs, after: Array, ended: Array | float) -> Inputs:
    states = np.empty((len(after), 2 * after.shape[1] + 1))
    states[:, : after.shape[1]], states[:, after.shape[1] : -1] = inputs.states, after
    states[:, -1] = ended
    return Inputs(states, inputs.actions, inputs.cells)


def viewed(examples: Examples, columns: Array) -> Examples:
    return examples._replace(inputs=_reading(examples.inputs, columns))


def _reading(inputs: Inputs, columns: Array) -> Inputs:
    return Inputs(inputs.states[:, columns], inputs.actions, inputs.cells)
