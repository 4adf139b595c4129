"""Features for ridge regression. Each set starts with a constant, the actions and the states."""

from collections.abc import Callable
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.learners.ridge import Basis

MOST_FEATURES = 220
_LINEAR_PENALTY = 1e-3
_MARGIN = 0.25  # curved features stop changing this share of the logged range beyond it


def count_terms(examples: Examples, degree: int) -> int:
    return comb(examples.variables(examples.inputs).shape[1] + degree, degree)


def linear(examples: Examples) -> Basis:
    return _extended(examples, lambda variables, out: None, np.zeros(0))


def polynomial(examples: Examples, degree: int, margin: float = _MARGIN) -> Basis:
    """Every product of up to `degree` variables."""
    width = examples.variables(examples.inputs).shape[1]
    terms = [
        term
        for power in range(1, degree + 1)
        for term in combinations_with_replacement(range(width), power)
    ]
    places = {term: place for place, term in enumerate(terms)}
    factors = np.array([(places[term[:-1]], term[-1]) for term in terms[width:]])
    penalties = np.array([4.0 ** (len(term) - 2) for term in terms[width:]])
    return _extended(examples, lambda x, out: _products(x, factors, out), penalties, margin)


def radial(examples: Examples, width: float) -> Basis:
    """Gaussian bumps centred across the examples; `width` is in units of their overall spread."""
    from sklearn.cluster import kmeans_plusplus

    sample = examples.variables(examples.inputs)[:: len(examples.groups) // 2000 + 1]
    count = min(MOST_FEATURES - 40, (len(sample) + 1) // 2)
    centres = kmeans_plusplus(sample, count, random_state=0, n_local_trials=1)[0]
    sharpness = 0.5 / (width**2 * max(sample.var(axis=0).sum(), 1e-9))
    slopes = sharpness * np.vstack([2 * centres.T, -(centres**2).sum(axis=1), -np.ones(count)])

    def bumps(x: Array, out: Array) -> None:
        lifted = np.column_stack([x, np.ones(len(x)), (x**2).sum(axis=1)])
        np.exp(np.maximum(lifted @ slopes, -50), out=out)

    return _extended(examples, bumps, np.full(count, 1e-2))


def additive(examples: Examples) -> Basis:
    """A curve for each variable alone: a parabola plus a broken line."""
    sample = examples.variables(examples.inputs)
    count = max(min(MOST_FEATURES // sample.shape[1] - 2, 24), 1)
    shares = (1 - np.cos(np.linspace(0, np.pi, count + 2)[1:-1])) / 2  # closer near the ends
    knots = sample.min(axis=0)[:, None] + np.ptp(sample, axis=0)[:, None] * shares

    def curves(x: Array, out: Array) -> None:
        out[:, : x.shape[1]] = x**2
        gaps = x.repeat(count, axis=1)
        np.abs(np.subtract(gaps, knots.ravel(), out=gaps), out=out[:, x.shape[1] :])

    return _extended(examples, curves, np.ones(knots.size + len(knots)))


def exponential(examples: Examples, scales: Array) -> Basis:
    """For states that are logarithms: e^x and 10^x, with x in units of `scales`."""
    states = examples.inputs.states[:, : len(scales)]
    rates = np.outer(scales, [1.0, np.log(10.0)])
    rates *= rates * np.ptp(states, axis=0)[:, None] < 50
    tops = states.max(axis=0)[:, None]

    def powers(x: Array, out: Array) -> None:
        out[:] = np.exp(rates * (x[:, : len(scales), None] - tops)).reshape(len(x), -1)

    return _extended(examples, powers, np.full(rates.size, _LINEAR_PENALTY))


def potential_change(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Basis:
    """For states (before, after, terminated): how much each curve of `make_basis` changes.

    A reward for progress, such as the distance gained on a goal, is such a change.
    """
    width = examples.inputs.states.shape[1] // 2

    def half(inputs: Inputs, first: int) -> Inputs:
        return Inputs(
            inputs.states[:, first : first + width], inputs.actions[:, :0], inputs.action_index
        )

    plain, curves = linear(examples), make_basis(examples._replace(inputs=half(examples.inputs, 0)))

    def features(inputs: Inputs) -> Array:
        changes = curves.features(half(inputs, width)) - curves.features(half(inputs, 0))
        return np.hstack([plain.features(inputs), changes[:, 1 + width :]])

    return Basis(features, np.r_[plain.penalties, 1e-2 * curves.penalties[1 + width :]])


def with_moves(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Basis:
    """For states (before, after, terminated): also how far each moves, which wear and fees cost."""
    basis, width = make_basis(examples), examples.inputs.states.shape[1] // 2

    def features(inputs: Inputs) -> Array:
        moves = np.abs(inputs.states[:, width:-1] - inputs.states[:, :width])
        return np.hstack([basis.features(inputs), moves])

    return Basis(features, np.r_[basis.penalties, np.ones(width)])


def _extended(
    examples: Examples,
    fill: Callable[[Array, Array], None],
    penalties: Array,
    margin: float = _MARGIN,
) -> Basis:
    sample = examples.variables(examples.inputs)
    room = margin * np.ptp(sample, axis=0)
    low, high = sample.min(axis=0) - room, sample.max(axis=0) + room
    first_state = 1 + examples.inputs.actions.shape[1]
    n_plain = first_state + examples.inputs.given().shape[1]

    def features(inputs: Inputs) -> Array:
        out = np.empty((len(inputs.action_index), n_plain + len(penalties)))
        out[:, 0], out[:, 1:first_state] = 1, inputs.actions
        out[:, first_state:n_plain] = inputs.given()
        fill(np.minimum(np.maximum(examples.variables(inputs), low), high), out[:, n_plain:])
        return out

    return Basis(features, np.r_[0.0, np.full(n_plain - 1, _LINEAR_PENALTY), penalties])


@compiled
def _products(variables: Array, factors: Array, out: Array) -> None:
    """Each term is an earlier term times one variable."""
    width = variables.shape[1]
    terms = np.empty(width + len(factors))
    for row in range(len(variables)):
        for term in range(width):  # A slice would take a second to compile.
            terms[term] = variables[row, term]
        for term in range(len(factors)):
            value = terms[factors[term, 0]] * terms[factors[term, 1]]
            terms[width + term] = out[row, term] = value
