"""Forward selection among products of variables and of their hinges.

This is the forward pass of multivariate adaptive regression splines. With C a candidate's column,
less the part that the chosen terms explain, and r the residual of a target,

    z^2 = (C . r)^2 / sum(C^2 r^2)

is about chi-squared if the candidate adds nothing. The greatest of M such is about `2 log M`, so a
term is added while its z^2 is above that.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled

_KNOTS = 0.1, 0.3, 0.5, 0.7, 0.9  # quantiles
_TIMES, _JUMP = np.linspace(0, 1, 40)[1:-1], 2.0
_MOST_DEGREE, _MOST_PARENTS, _MOST_BENT = 3, 48, 32
_SHORTLIST, _ADDED_AT_ONCE = 96, 24
_MOST_DIRECTIONS = 6  # among the targets, that a shortlist looks along
_LEAST_SHARE = 0.02
_ROUNDING = 1e-3  # of a target's deviation


class Term(NamedTuple):
    """An earlier term, or 1 if `parent` is -1, times a factor of the `variable` x.

    The factor is x where `side` is 0, the flag `x > knot` where it is `_JUMP`, and otherwise
    `max(side * (x - knot), 0)`.
    """

    parent: int
    variable: int
    side: float = 0.0
    knot: float = 0.0


@dataclass(eq=False)
class Terms:
    """`table` has a row for each `Term`, of which the first `n_given` are plain variables.

    `is_complete` says that no further term stood out from the noise.
    """

    table: Array
    n_given: int
    is_complete: bool

    def __call__(self, variables: Array, out: Array) -> None:
        """Write the (N, terms) values of those that were selected."""
        _evaluate(variables, self.table, self.n_given, out)

    @property
    def variables(self) -> Array:
        """The one that each selected term brings in, in their order."""
        return np.asarray(self.table[self.n_given :, 1], np.int64)


def select_terms(
    variables: Array, targets: Array, n_given: int, most: int, is_timed: bool = False
) -> Terms:
    """At most `most` terms that predict (N, K) `targets` from (N, V) standardised `variables`.

    The first `n_given` variables are in the model already, and only they are bent by hinges. If it
    `is_timed`, the next variable is a clock, at any reading of which the rules may change.
    """
    x = variables.astype(np.float32)
    terms, degrees = [Term(-1, variable) for variable in range(n_given)], [1] * n_given
    columns, axes = list(x.T[:n_given]), _orthonormal(np.c_[np.ones(len(x)), x[:, :n_given]])
    residuals = np.asarray(targets - axes @ (axes.T @ targets), np.float32)
    telling = np.argsort(-np.abs(x[:, :n_given].T @ targets).max(axis=1), kind="stable").tolist()
    factors, values = _factors(x, telling[:_MOST_BENT], [n_given] * is_timed)
    squares, parents = values**2, [-1, *telling[: _MOST_PARENTS // 2]]
    while (room := min(most + n_given - len(terms), _ADDED_AT_ONCE)) > 0:
        sizes = np.sqrt(np.mean(residuals**2, axis=0))
        if not (left := (residuals / np.maximum(sizes, 1e-30))[:, sizes > _ROUNDING]).size:
            break
        bases = np.array([columns[p] if p >= 0 else np.ones(len(x), np.float32) for p in parents])
        rows, places = _shortlist(bases, values, squares, left)
        candidates = bases[rows].T * values[:, places]
        counts = len(factors) * left.shape[1] * np.where(rows == 0, 1, len(parents))
        apart = candidates - axes @ (axes.T @ candidates)
        apart *= np.sum(apart**2, axis=0) > 1e-6 * np.sum(candidates**2, axis=0)
        if not (picks := _greedy(apart, left, 2 * np.log(counts + 50), room)):
            break
        for pick in picks:
            parent = parents[rows[pick]]
            terms.append(factors[places[pick]]._replace(parent=parent))
            degrees.append(1 + (degrees[parent] if parent >= 0 else 0))
            columns.append(candidates[:, pick].copy())
        added = range(len(terms) - len(picks), len(terms))
        parents += [term for term in added if degrees[term] < _MOST_DEGREE]
        del parents[_MOST_PARENTS:]
        fresh = _orthonormal(apart[:, picks] - axes @ (axes.T @ apart[:, picks]))
        axes, residuals = np.hstack([axes, fresh]), residuals - fresh @ (fresh.T @ residuals)
    return Terms(np.array(terms, float).reshape(-1, len(Term._fields)), n_given, room > 0)


def needed_variables(terms: Terms, variables: Array, targets: Array) -> list[int]:
    """Those that the terms bring in, in their order, after a backward pass.

    Early picks often stand in for later ones. So the variable whose terms matter least is dropped
    again and again, while that loses only a small share of what all of them gain.
    """
    given, width = terms.n_given, len(terms.table)
    terms(variables, selected := np.empty((len(variables), width - given)))
    columns = np.c_[variables[:, :given], selected, targets]
    moments, uses = np.cov(columns.T), np.zeros((width, variables.shape[1]), bool)
    for term, (parent, variable) in enumerate(terms.table[:, :2].astype(int)):
        uses[term] = uses[parent] & (parent >= 0)
        uses[term, variable] = variable >= given

    def loss(dropped: list[int]) -> float:
        kept = np.flatnonzero(~uses[:, dropped].any(axis=1))
        cross = moments[kept, width:]
        slopes = np.linalg.solve(moments[np.ix_(kept, kept)] + 1e-9 * np.eye(len(kept)), cross)
        left = np.diag(moments)[width:] - (slopes * cross).sum(axis=0)
        return float(np.log(np.maximum(left, 0) + _ROUNDING**2).sum())

    needed = list(dict.fromkeys(terms.variables[terms.variables >= given].tolist()))
    dropped, allowed = list[int](), _LEAST_SHARE * (loss(needed) - (current := loss([])))
    while needed:
        least, place = min((loss([*dropped, each]), place) for place, each in enumerate(needed))
        if least - current > allowed:
            break
        current = least
        dropped.append(needed.pop(place))
    return needed


def _factors(x: Array, bent: list[int], clocks: list[int]) -> tuple[list[Term], Array]:
    """Each variable, the hinges of `bent` ones and the jumps of `clocks`; and (N, F) values."""
    factors = [Term(-1, variable) for variable in range(x.shape[1])]
    for variable in bent:
        sample = x[:: len(x) // 2000 + 1, variable]
        for knot in np.unique(np.quantile(sample, _KNOTS, method="nearest")):
            if sample.min() < knot < sample.max():
                factors += [Term(-1, variable, side, float(knot)) for side in (1.0, -1.0)]
    for clock in clocks:
        knots = np.unique(np.quantile(x[:, clock], _TIMES, method="nearest"))
        factors += [Term(-1, clock, _JUMP, float(knot)) for knot in knots]
    values = np.empty((len(x), len(factors)), np.float32)
    _evaluate(x, np.array(factors, float), 0, values)
    return factors, values


def _shortlist(bases: Array, values: Array, squares: Array, residuals: Array) -> tuple[Array, ...]:
    """The rows of (P, N) `bases` and the columns of (N, F) `values` whose products follow the
    residuals best, before anything is taken out of them. Half of them have the first base."""
    if residuals.shape[1] > _MOST_DIRECTIONS:
        matches = values.T @ residuals / np.sqrt(squares.sum(axis=0) + 1e-20)[:, None]
        residuals = residuals @ np.linalg.svd(matches, False)[2][:_MOST_DIRECTIONS].T
    gains = sum(((bases * residual) @ values) ** 2 for residual in residuals.T)
    spreads = (bases**2 * np.mean(residuals**2, axis=1)) @ squares
    scores = gains / (spreads + 1e-20)
    alone = np.argsort(-scores[0])[: _SHORTLIST // 2]
    products = scores.shape[1] + np.argsort(-scores[1:], axis=None)[:_SHORTLIST]
    return tuple(map(np.asarray, np.unravel_index(np.r_[alone, products], scores.shape)))


def _greedy(candidates: Array, residuals: Array, thresholds: Array, most: int) -> list[int]:
    """The columns to add, best first. Each is swept out of the others, and of the residuals."""
    gram, moments = ((candidates.T @ other).astype(float) for other in (candidates, residuals))
    sizes = np.diag(gram).copy()
    # Where few rows carry a column, their small residuals are no evidence of a small variance.
    variances = np.maximum((candidates**2).T @ residuals**2 / (sizes[:, None] + 1e-20), 1)
    picks: list[int] = []
    while len(picks) < most:
        room = np.where(np.diag(gram) > 1e-4 * sizes + 1e-12, np.diag(gram), np.inf)
        falls = moments**2 / room[:, None]  # in each target's sum of squares
        gains = falls.sum(axis=1) * ((falls / variances).max(axis=1) > thresholds)
        if not gains.any():
            break
        picks.append(pick := int(gains.argmax()))
        shares = gram[pick] / gram[pick, pick]
        moments, gram = (each - np.outer(shares, each[pick]) for each in (moments, gram))
    return picks


def _orthonormal(columns: Array) -> Array:
    sizes, axes = np.linalg.eigh(columns.T.astype(float) @ columns)
    kept = sizes > 1e-9 * sizes.max()
    return np.asarray(columns @ (axes[:, kept] / np.sqrt(sizes[kept])), np.float32)


@compiled
def _evaluate(variables: Array, table: Array, skipped: int, out: Array) -> None:
    values = np.empty(len(table))
    for row in range(len(variables)):
        for term in range(len(table)):
            parent, value = int(table[term, 0]), variables[row, int(table[term, 1])]
            if table[term, 2] == _JUMP:
                value = 1.0 if value > table[term, 3] + 1e-6 else 0.0
            elif table[term, 2] != 0:
                value = max(table[term, 2] * (value - table[term, 3]), 0.0)
            values[term] = value * values[parent] if parent >= 0 else value
            if term >= skipped:
                out[row, term - skipped] = values[term]
