"""Dynamics from a regression of the change of state, with learned rewards and termination."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.gaps import GapColumns
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.payoff import LEARNED, PayoffByStep, PayoffMeans
from gym_ope.dynamics.transitions import MOST_ROWS, Transitions
from gym_ope.errors import LogError
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner, held_out
from gym_ope.learners.encoder import Encoder

_MOST_CIRCLE_COLUMNS = 64
_ARRIVALS_AT_A_WALL = 20
_DRAWS_AT_A_WALL = 8
_ROUNDING = 1e-3  # of a change's deviation


class Family(NamedTuple):
    """`is_slow` marks a costly prediction. One that `interpolates` repeats the log's own noise."""

    name: str
    learner: Learner
    is_slow: bool = False
    interpolates: bool = False


class LinearLaw:
    """The changes that are exactly linear: static columns, copies, counters and running sums."""

    def __init__(self, examples: Examples, coordinates: Encoder) -> None:
        design = np.column_stack([np.ones(len(examples.groups)), examples.inputs.joined()])
        self._weights = np.linalg.lstsq(design.T @ design, design.T @ examples.targets, 1e-12)[0]
        errs = np.abs(design @ self._weights - examples.targets).max(axis=0) > _ROUNDING
        errs |= len(design) < 2 * design.shape[1]
        self.columns: Array = ~np.isin(coordinates.entries, coordinates.entries[errs])
        self._weights *= self.columns

    def __call__(self, inputs: Inputs) -> Array:
        return np.asarray(self._weights[0] + inputs.joined() @ self._weights[1:])

    def effects(self, actions: Array) -> Array:
        """The part of the changes that these encoded actions make."""
        return np.asarray(actions @ self._weights[len(self._weights) - actions.shape[1] :])


class DeltaTargets:
    """The logged changes of state, scaled to deviation 1, and the region where states stay."""

    def __init__(self, transitions: Transitions) -> None:
        self.transitions = transitions
        self.rows = transitions.some(transitions.has_successor, MOST_ROWS)
        if not len(self.rows):  # Every episode ends at once, so no next state matters.
            if transitions.log.data.lengths.max() > 1:
                raise LogError("These episodes show no next observation. Fit on longer ones.")
            self.rows = transitions.rows
        inputs, self.after = transitions.hinted(self.rows), transitions.after(self.rows)
        self.gaps = transitions.log.gaps and GapColumns(transitions)
        if self.gaps:  # They have a model of their own.
            self.after[:, self.gaps.counts] = inputs.states[:, self.gaps.counts]
        changes = self.after - inputs.states
        deviation = changes.std(axis=0)
        self.scale = np.where(deviation > 1e-9, deviation, 1e-9)
        self.centre = changes.mean(axis=0)
        self.none = -self.centre / self.scale
        targets = self._actual = self.scaled(inputs.states, self.after)
        if self.gaps:
            targets = self.scaled(inputs.states, self.gaps.unbiased(self.rows, self.after))
            self._stand_ins = self.gaps.stand_ins(self.rows)
        self.examples = transitions.examples(self.rows, inputs, targets)
        self._walls = _walls(inputs.states, self.after)
        self._state_limits = _padded(np.vstack([inputs.states, self.after]), 3.0)
        for side, column, place in self._walls:
            self._state_limits[side][column] = place
        self._change_limits = _padded(self._actual, 1.0)
        self._circles = _circles(self.after, transitions)

    @cached_property
    def law(self) -> LinearLaw:
        return LinearLaw(self.examples, self.transitions.coordinates)

    def scaled(self, states: Array, after: Array) -> Array:
        return np.asarray((after - states - self.centre) / self.scale)

    def misses(self, guesses: Array) -> Array:
        """The examples' scaled changes less these. Where one was not measured, another's."""
        misses = self._actual - guesses
        if self.gaps:
            columns = self.gaps.values
            misses[:, columns] = np.take_along_axis(misses[:, columns], self._stand_ins, axis=0)
        return np.asarray(misses)

    @property
    def n_draws(self) -> int:
        """How many draws of noise `apply` needs."""
        return _DRAWS_AT_A_WALL if self._walls else 1

    def apply(self, states: Array, scaled_changes: Array) -> Array:
        """The next states, from the first of (draws, N, D) changes.

        Stopping noise at a wall would move its mean, so the gap to the wall shrinks by the share
        that all the draws overshoot. A pair of columns that the log keeps on a circle stays on it.
        """
        after = _clip(self._moved(states, scaled_changes[0], slice(None)), *self._state_limits)
        for side, column, place in self._walls if len(scaled_changes) > 1 else ():
            gaps = (1 - 2 * side) * (self._moved(states, scaled_changes, column) - place)
            room = np.maximum(gaps, 0).sum(axis=0)
            kept = np.maximum(gaps.sum(axis=0), 0) / np.maximum(room, 1e-300)
            after[:, column] -= (1 - kept) * (after[:, column] - place)
        for pair, origin, radii in self._circles:
            unit = (after[:, pair] - origin) / radii
            length = np.maximum(np.hypot(*unit.T), 1e-12)
            after[:, pair] = origin + radii * unit / length[:, None]
        return after

    def _moved(self, states: Array, scaled_changes: Array, columns: int | slice) -> Array:
        low, high = (limit[columns] for limit in self._change_limits)
        changes = self.scale[columns] * _clip(scaled_changes[..., columns], low, high)
        return np.asarray(states[:, columns] + (self.centre[columns] + changes))


class TransitionModel:
    """One family's fit to the changes."""

    def __init__(self, changes: DeltaTargets, family: Family) -> None:
        self.changes, self.family = changes, family
        self.predictor = family.learner(changes.examples)

    @cached_property
    def residuals(self) -> Array:
        """Held-out errors of the scaled changes."""
        return self.changes.misses(held_out(self.predictor, self.changes.examples))


def _clip(values: Array, low: Array, high: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(values, low), high))


def _walls(before: Array, after: Array) -> list[tuple[int, int, float]]:
    """The side (0 is low), column and place of each extreme that many different values lead to.

    An empty stock is such a wall.
    """
    states = np.vstack([before, after])
    return [
        (side, column, extremes[column])
        for side, extremes in enumerate((states.min(axis=0), states.max(axis=0)))
        for column, arrives in enumerate((after == extremes).T)
        if len(np.unique(before[arrives, column])) >= _ARRIVALS_AT_A_WALL
    ]


def _padded(values: Array, share: float) -> tuple[Array, Array]:
    margin = share * np.ptp(values, axis=0)
    return values.min(axis=0) - margin, values.max(axis=0) + margin


def _circles(states: Array, transitions: Transitions) -> list[tuple[list[int], Array, Array]]:
    """The cosine and sine of one angle: their columns, and the circle's centre and radii."""
    coordinates = transitions.coordinates
    if coordinates.is_reduced or coordinates.width > _MOST_CIRCLE_COLUMNS:
        return []
    squares = (states[:: len(states) // 200 + 1] * coordinates.scale + coordinates.mean) ** 2
    on_circle = np.abs(squares[:, :, None] + squares[:, None] - 1).max(axis=0) < 1e-5
    free = coordinates.numeric & np.array([len(set(column)) > 2 for column in squares.T])
    pairs = np.argwhere(np.triu(on_circle & free & free[:, None], 1)).tolist()
    origin, radii = -coordinates.mean / coordinates.scale, 1 / coordinates.scale
    return [(pair, origin[pair], radii[pair]) for pair in pairs]


class Forecast(NamedTuple):
    """The mean scaled changes, the units of their noise, and what is known of the payoff.

    A column that `stays` exactly as it is with some chance has that change only otherwise.
    """

    changes: Array
    deviations: Array | float = 1.0
    payoff: PayoffMeans = LEARNED
    stays: Array | None = None

    def mean(self, changes: DeltaTargets) -> Array:
        if self.stays is None:
            return self.changes
        return np.asarray(self.changes + self.stays * (changes.none - self.changes))


class LearnedDynamics(Dynamics):
    def __init__(self, regression: TransitionModel, payoff: PayoffByStep) -> None:
        super().__init__(regression.changes.transitions)
        self.regression, self.payoff = regression, payoff
        self.name, self.is_slow = regression.family.name, regression.family.is_slow
        self.is_drawn = self.coordinates.is_reduced
        self.is_slow |= self.transitions.log.knowledge.simulator is not None

    def predict(self, query: Query) -> Outcome:
        return self._outcome(query, None)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._outcome(query, rng)

    def mean_states(self, query: Query) -> Array:
        inputs, changes = self.transitions.asked(query), self.regression.changes
        return changes.apply(inputs.states, self.step(inputs, query.fits).mean(changes)[None])

    def step(self, inputs: Inputs, members: Array) -> Forecast:
        return Forecast(self.regression.predictor(inputs, members))

    @property
    def payoff_name(self) -> str:
        return self.payoff.usual.named()

    @cached_property
    def noise(self) -> Noise:
        regression, coordinates = self.regression, self.coordinates
        examples = regression.changes.examples
        if regression.family.interpolates:
            return Noise(examples.inputs, np.zeros((1, 1)))
        step = self.step(examples.inputs, examples.held_out_members)
        residuals = regression.changes.misses(step.changes) / step.deviations
        for column in [] if step.stays is None else np.flatnonzero(step.stays.any(axis=0)):
            moved = np.abs(examples.targets[:, column] - regression.changes.none[column]) > 1e-9
            residuals[~moved, column] = np.resize(residuals[moved, column], (~moved).sum())
        shares = self.noise_shares(
            examples, regression.changes.misses(step.mean(regression.changes))
        )
        return Noise(
            examples.inputs, shares * coordinates.numeric * ~coordinates.binary * residuals
        )

    def noise_shares(self, examples: Examples, residuals: Array) -> Array:
        return random_share(examples, residuals)

    def _outcome(self, query: Query, rng: np.random.Generator | None) -> Outcome:
        coordinates, inputs, changes = (
            self.coordinates,
            self.transitions.asked(query),
            self.regression.changes,
        )
        step = self.step(inputs, query.fits)
        noise = 0.0 if rng is None else step.deviations * self.noise(inputs, rng, changes.n_draws)
        if changes.gaps:  # What is not measured brings no news.
            counts, has_news = changes.gaps.after(query, rng)
            noise = noise * has_news
        after = changes.apply(inputs.states, step.changes[None] + noise)
        if step.stays is not None:
            draws = 0.5 if rng is None else rng.random(after.shape)
            after = np.where(draws < step.stays, inputs.states, after)
        if changes.gaps:
            after[:, changes.gaps.counts] = counts
        observations = coordinates.decode(after, rng)
        if not coordinates.is_reduced:
            after = coordinates.encode(observations)
        return Outcome(observations, *self.payoff(query, inputs, after, rng, step.payoff))
