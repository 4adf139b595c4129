"""Features for regression. Each set starts with a constant, the actions and the states."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb
from typing import Protocol

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled
from gym_ope.learners.cross_fitting import Examples, Inputs
from gym_ope.learners.stepwise import Terms, select_terms

MOST_FEATURES = 220
_LINEAR_PENALTY = 1e-3
_MARGIN = 0.25  # curved features stop changing this share of the logged range beyond it


class Basis(Protocol):
    """`features(inputs)` is (N, P), and `penalties` (P,) says how hard each one is shrunk."""

    penalties: Array

    def features(self, inputs: Inputs) -> Array: ...


def count_terms(examples: Examples, degree: int) -> int:
    return comb(examples.variables(examples.inputs).shape[1] + degree, degree)


def linear(examples: Examples) -> Basis:
    return _Extended(examples, None, np.zeros(0))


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
    return _Extended(examples, _Products(factors), penalties, margin)


@dataclass(eq=False)
class _Products:
    """`factors` (K, 2) gives the earlier term and the variable whose product each term is."""

    factors: Array

    def __call__(self, x: Array, out: Array) -> None:
        _products(x, self.factors, out)


def radial(examples: Examples, width: float) -> Basis:
    """Gaussian bumps centred across the examples; `width` is in units of their overall spread."""
    from sklearn.cluster import kmeans_plusplus

    sample = examples.variables(examples.inputs)[:: len(examples.groups) // 2000 + 1]
    count = min(MOST_FEATURES - 40, (len(sample) + 1) // 2)
    centres = kmeans_plusplus(sample, count, random_state=0, n_local_trials=1)[0]
    sharpness = 0.5 / (width**2 * max(sample.var(axis=0).sum(), 1e-9))
    slopes = sharpness * np.vstack([2 * centres.T, -(centres**2).sum(axis=1), -np.ones(count)])
    return _Extended(examples, _Bumps(slopes), np.full(count, 1e-2))


@dataclass(eq=False)
class _Bumps:
    """`-|x - c|^2 = 2 x.c - |c|^2 - |x|^2`, which is linear in `(x, 1, |x|^2)`."""

    slopes: Array

    def __call__(self, x: Array, out: Array) -> None:
        lifted = np.column_stack([x, np.ones(len(x)), (x**2).sum(axis=1)])
        np.exp(np.maximum(lifted @ self.slopes, -50), out=out)


def telling_terms(examples: Examples) -> Terms:
    """The products of variables and hinges that stand out from the noise."""
    variables, most = examples.inputs.joined(), min(MOST_FEATURES // 2, len(examples.groups) // 20)
    return select_terms(variables, examples.targets, variables.shape[1], most)


def stepwise(examples: Examples, terms: Terms | None = None) -> Basis:
    """The `telling_terms`, which may have been found already."""
    terms = terms or telling_terms(examples)
    return _Extended(examples._replace(n_listed=1), terms, np.full(len(terms.variables), 1e-2))


def bilinear(examples: Examples, inputs: Array, outputs: Array, fading: int | None) -> Basis:
    """Each state times each other, each action, and the averages of past actions.

    The hints hold those averages at the places `inputs`, and the states' at `outputs`. The hint at
    `fading` multiplies all of these, since a filter's gains fall as an episode shows more.
    Actions also have their squares and cubes.
    """
    width, count = examples.inputs.states.shape[1], examples.inputs.joined().shape[1]
    actions = np.arange(examples.inputs.given().shape[1], count)
    others = np.r_[:width, width + inputs, actions]
    factors = [(one, other) for one in range(width) for other in others if other >= one]
    if fading is not None:
        factors += [(width + fading, other) for other in np.r_[others, width + outputs]]
    for action in actions[: len(actions) * (examples.n_listed == 1)]:
        factors += [(action, action), (count + len(factors), action)]
    curves = _Products(np.array(factors))
    return _Extended(examples._replace(n_listed=1), curves, np.ones(len(factors)))


def additive(examples: Examples) -> Basis:
    """A curve for each variable alone: a parabola plus a linear spline."""
    sample = examples.variables(examples.inputs)
    count = max(min(MOST_FEATURES // sample.shape[1] - 2, 24), 1)
    shares = (1 - np.cos(np.linspace(0, np.pi, count + 2)[1:-1])) / 2  # closer near the ends
    knots = sample.min(axis=0)[:, None] + np.ptp(sample, axis=0)[:, None] * shares
    return _Extended(examples, _Splines(knots), np.ones(knots.size + len(knots)))


@dataclass(eq=False)
class _Splines:
    """`x^2`, then `|x - knot|` for each of the (variables, K) knots."""

    knots: Array

    def __call__(self, x: Array, out: Array) -> None:
        out[:, : x.shape[1]] = x**2
        gaps = x.repeat(self.knots.shape[1], axis=1)
        np.abs(np.subtract(gaps, self.knots.ravel(), out=gaps), out=out[:, x.shape[1] :])


def exponential(examples: Examples, scales: Array) -> Basis:
    """For states that are logarithms: e^x and 10^x, with x in units of `scales`."""
    states = examples.inputs.states[:, : len(scales)]
    rates = np.outer(scales, [1.0, np.log(10.0)])
    rates *= rates * np.ptp(states, axis=0)[:, None] < 50
    powers = _Powers(rates, states.max(axis=0)[:, None])
    return _Extended(examples, powers, np.full(rates.size, _LINEAR_PENALTY))


@dataclass(eq=False)
class _Powers:
    """`exp(rate * (x - top))` for the (variables, 2) rates."""

    rates: Array
    tops: Array

    def __call__(self, x: Array, out: Array) -> None:
        out[:] = np.exp(self.rates * (x[:, : len(self.tops), None] - self.tops)).reshape(out.shape)


def potential_change(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Basis:
    """For states (before, after, terminated): how much each curve of `make_basis` changes.

    A reward for progress, such as the distance gained on a goal, is such a change.
    """
    before, _ = _before_and_after(examples.inputs)
    curves = make_basis(examples._replace(inputs=before))
    return _PotentialChange(linear(examples), curves, 1 + before.states.shape[1])


class _PotentialChange:
    def __init__(self, plain: Basis, curves: Basis, first_curve: int) -> None:
        self._plain, self._curves, self._first_curve = plain, curves, first_curve
        self.penalties = np.r_[plain.penalties, 1e-2 * curves.penalties[first_curve:]]

    def features(self, inputs: Inputs) -> Array:
        before, after = map(self._curves.features, _before_and_after(inputs))
        return np.hstack([self._plain.features(inputs), (after - before)[:, self._first_curve :]])


def with_moves(examples: Examples, make_basis: Callable[[Examples], Basis]) -> Basis:
    """For states (before, after, terminated): also how far each moves, which wear and fees cost."""
    return _WithMoves(make_basis(examples), examples.inputs.states.shape[1] // 2)


class _WithMoves:
    def __init__(self, basis: Basis, width: int) -> None:
        self._basis, self.penalties = basis, np.r_[basis.penalties, np.ones(width)]

    def features(self, inputs: Inputs) -> Array:
        before, after = _before_and_after(inputs)
        return np.hstack([self._basis.features(inputs), np.abs(after.states - before.states)])


def _before_and_after(inputs: Inputs) -> list[Inputs]:
    width = inputs.states.shape[1] // 2
    return [
        Inputs(inputs.states[:, first : first + width], inputs.actions[:, :0], inputs.action_index)
        for first in (0, width)
    ]


class _Extended:
    """The linear features, and then those that `curves(variables, out)` writes."""

    def __init__(
        self,
        examples: Examples,
        curves: Callable[[Array, Array], None] | None,
        penalties: Array,
        margin: float = _MARGIN,
    ) -> None:
        sample = examples.variables(examples.inputs)
        padding = margin * np.ptp(sample, axis=0)
        self._low, self._high = sample.min(axis=0) - padding, sample.max(axis=0) + padding
        self._curves, self._curves_in_actions = curves, examples.n_listed <= 1
        n_linear = examples.inputs.actions.shape[1] + examples.inputs.given().shape[1]
        self.penalties = np.r_[0.0, np.full(n_linear, _LINEAR_PENALTY), penalties]

    def features(self, inputs: Inputs) -> Array:
        given, first_state = inputs.given(), 1 + inputs.actions.shape[1]
        first_curve = first_state + given.shape[1]
        out = np.empty((len(given), len(self.penalties)))
        out[:, 0], out[:, 1:first_state], out[:, first_state:first_curve] = 1, inputs.actions, given
        if self._curves is not None:
            x = inputs.joined() if self._curves_in_actions else given
            self._curves(np.minimum(np.maximum(x, self._low), self._high), out[:, first_curve:])
        return out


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
