"""Dynamics from a regression of the change of state, with learned rewards and termination."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, read_entries, take, with_entries
from gym_ope.dynamics.gaps import Gaps
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, advanced, each_member
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.payoff import LEARNED, Payoff, PayoffMeans
from gym_ope.dynamics.transitions import Transitions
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


class Scaling:
    """Between (N, D) next states and their changes, scaled to mean 0 and deviation 1.

    It also knows the region where states stay. `none` is the scaled change of standing still.
    """

    def __init__(self, before: Array, after: Array, coordinates: Encoder) -> None:
        deviation = (after - before).std(axis=0)
        self.scale = np.where(deviation > 1e-9, deviation, 1e-9)
        self.centre = (after - before).mean(axis=0)
        self.none = -self.centre / self.scale
        self._walls, self._circles = _walls(before, after), _circles(after, coordinates)
        self._state_limits = _padded(np.vstack([before, after]), 3.0)
        for side, column, place in self._walls:
            self._state_limits[side][column] = place
        self._change_limits = _padded(self.scaled(before, after), 1.0)

    def scaled(self, states: Array, after: Array) -> Array:
        return np.asarray((after - states - self.centre) / self.scale)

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


class Changes:
    """What a regression of the dynamics learns from: the scaled changes at some logged `rows`."""

    def __init__(self, transitions: Transitions) -> None:
        self.transitions, log, coordinates = transitions, transitions.log, transitions.coordinates
        self.rows = rows = transitions.some(log.has_successor, transitions.most_rows)
        if not len(rows):  # Every episode ends at once, so no next state matters.
            if log.data.lengths.max() > 1:
                raise LogError("These episodes show no next observation. Fit on longer ones.")
            self.rows = rows = transitions.rows
        inputs, self.after = transitions.inputs(rows), transitions.after(rows)
        wanted, self._stand_ins = self.after, None
        if (gaps := transitions.model.layer(Gaps)) is not None:
            now, later = (
                take(x.observations, rows) for x in (transitions.seen, transitions.seen_next)
            )
            wanted = coordinates.encode(gaps.unbiased(now, log.data.actions[rows], later))
            counts = np.isin(coordinates.entries, gaps.counts)  # `Gaps` draws these itself.
            wanted[:, counts] = self.after[:, counts] = inputs.states[:, counts]
            self._stand_ins = _stand_ins(transitions, gaps, rows)
        self.scaling = Scaling(inputs.states, self.after, coordinates)
        self._actual = self.scaling.scaled(inputs.states, self.after)
        targets = self.scaling.scaled(inputs.states, wanted)
        self.examples = transitions.examples(rows, inputs, targets)

    @cached_property
    def law(self) -> LinearLaw:
        return LinearLaw(self.examples, self.transitions.coordinates)

    @property
    def held_out(self) -> tuple[Inputs, Array]:
        """The examples' inputs, each with the member that has not learned from it."""
        return self.examples.inputs, self.examples.held_out_members

    def misses(self, guesses: Array) -> Array:
        """The examples' scaled changes less these. Where one was not measured, another's."""
        misses = np.asarray(self._actual - guesses)
        return misses if self._stand_ins is None else np.take_along_axis(misses, self._stand_ins, 0)


def _stand_ins(transitions: Transitions, gaps: Gaps, rows: Array) -> Array:
    """(rows, D) places: a row's own where it measured that coordinate next, and otherwise that of
    a row which did, after as long a gap."""
    data, coordinates = transitions.log.data, transitions.coordinates
    places = np.tile(np.arange(len(rows))[:, None], coordinates.width)
    ages, unmeasured = (
        read_entries(data.observations, gaps.counters)[rows],
        transitions.unmeasured(rows),
    )
    shuffled = np.random.default_rng(0).permutation(len(rows))
    for column, age in zip(
        np.searchsorted(coordinates.entries, gaps.estimated), ages.T, strict=True
    ):
        order = np.lexsort((shuffled, age, age > data.steps[rows]))
        if len(donors := np.flatnonzero(~unmeasured[order, column])):
            nearest = np.searchsorted(donors, np.arange(len(rows))).clip(max=len(donors) - 1)
            places[order, column] = order[donors[nearest]]
    return places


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


def _circles(states: Array, coordinates: Encoder) -> list[tuple[list[int], Array, Array]]:
    """The cosine and sine of one angle: their columns, and the circle's centre and radii."""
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

    def mean(self, scaling: Scaling) -> Array:
        if self.stays is None:
            return self.changes
        return np.asarray(self.changes + self.stays * (scaling.none - self.changes))


class LearnedModel(Model):
    """`s' = s + f(s, a) + noise`, where f is one `family`'s regression.

    It draws no noise until `fit_noise` is called, which only a chosen model needs.
    """

    def __init__(self, changes: Changes, family: Family) -> None:
        transitions = changes.transitions
        self.encoder, self.scaling = transitions.encoder, changes.scaling
        self.predictor, self.payoff = family.learner(changes.examples), transitions.shared(Payoff)
        self.name, self._interpolates = family.name, family.interpolates
        self.is_slow = family.is_slow or self.encoder.simulator is not None
        self.is_drawn = self.encoder.coordinates.is_reduced
        self.noise: Noise | None = None

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        coordinates, inputs = self.encoder.coordinates, self.encoder(state, actions)
        forecast = self.forecast(inputs, members := each_member(state, member))
        changes = forecast.changes[None]
        if rng is not None and self.noise is not None:
            noise = forecast.deviations * self.noise(inputs, rng, self.scaling.n_draws)
            is_noisy = True if state.quiet is None else ~state.quiet[:, coordinates.entries]
            changes = changes + noise * is_noisy
        after = self.scaling.apply(inputs.states, changes)
        if forecast.stays is not None:
            draws = 0.5 if rng is None else rng.random(after.shape)
            after = np.where(draws < forecast.stays, inputs.states, after)
        observations = coordinates.decode(after, rng)
        if state.fixed is not None:
            entries = np.flatnonzero(~np.isnan(state.fixed[0]))
            observations = with_entries(observations, entries, state.fixed[:, entries])
        if not coordinates.is_reduced:
            after = coordinates.encode(observations)
        paid = self.payoff(inputs, after, state.steps, members, rng, forecast.payoff)
        return advanced(state, Outcome(observations, *paid))

    def forecast(self, inputs: Inputs, members: Array) -> Forecast:
        return Forecast(self.predictor(inputs, members))

    def mean_states(self, inputs: Inputs, members: Array) -> Array:
        """(N, D) in standard coordinates, which need not be valid observations."""
        changes = self.forecast(inputs, members).mean(self.scaling)
        return self.scaling.apply(inputs.states, changes[None])

    def residuals(self, changes: Changes) -> Array:
        """The regression's held-out errors on the scaled changes."""
        return changes.misses(held_out(self.predictor, changes.examples))

    @property
    def payoff_name(self) -> str:
        return self.payoff.named()

    def fit_noise(self, changes: Changes) -> Noise:
        """From the held-out residuals, less the part that is the model's own error."""
        examples, coordinates = changes.examples, self.encoder.coordinates
        if self.noise is None and self._interpolates:
            self.noise = Noise(examples.inputs, np.zeros((1, 1)))
        if self.noise is None:
            forecast = self.forecast(*changes.held_out)
            residuals = changes.misses(forecast.changes) / forecast.deviations
            for column in () if forecast.stays is None else np.flatnonzero(forecast.stays.any(0)):
                moved = np.abs(examples.targets[:, column] - self.scaling.none[column]) > 1e-9
                residuals[~moved, column] = np.resize(residuals[moved, column], (~moved).sum())
            shares = self._noise_shares(examples, changes.misses(forecast.mean(self.scaling)))
            is_number = coordinates.numeric * ~coordinates.binary
            self.noise = Noise(examples.inputs, shares * is_number * residuals)
        return self.noise

    def _noise_shares(self, examples: Examples, residuals: Array) -> Array:
        return random_share(examples, residuals)
