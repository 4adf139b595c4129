"""Measurements with gaps. Policies see the last recorded value, and the model an estimate."""

import numpy as np

from gym_ope.batches import Array, Batch, read_entries, some_rows, take, with_entries
from gym_ope.data.layout import width
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.model import Generator, Member, Outcome, State, Unfitted, Wrapper
from gym_ope.learners.ridge import Gram
from gym_ope.nuisance.columns import gap_entries, observation_columns
from gym_ope.nuisance.features import narrow_encoder
from gym_ope.nuisance.log import FittedLog

_ROUNDS = 4
_LONGEST_GAP = 24  # steps; longer ones share its chance of going on
_FEWEST_MEASURED = 30
_LEAST_CHANCE = 0.1  # of being measured, by which a change is divided


class Gaps(Wrapper):
    """Draws which measurements a step records, and remembers an estimate of the others.

    On logged episodes a linear filter gives the estimates. In a rollout the model inside does,
    with no noise where nothing is measured, since no news arrives there.

    Attributes:
        counts: The entries of an observation that count each measurement's steps missing.
        estimated: The entries of the K numbers that move enough to need an estimate.
        counters: Those of `counts` that belong to them.
    """

    note = "gaps in the measurements are simulated"

    def __init__(self, log: FittedLog) -> None:
        super().__init__(Unfitted())
        data, columns = log.data, observation_columns(log.data)
        measured, self.counts = gap_entries(data)
        self._width = width(data.observation_space)
        self._entries = np.setdiff1d(np.arange(self._width), self.counts)
        self._actions = narrow_encoder(data.actions, data.action_space, log.rng("actions"))
        entries = read_entries(data.observations, self._entries)
        self._mean, self._scale = entries.mean(axis=0), np.maximum(entries.std(axis=0), 1e-12)

        rows = np.flatnonzero(log.has_successor)
        rows = rows[some_rows(len(rows), MOST_ROWS, log.rng("gaps"))]
        now, later = take((data.observations, data.next_observations), rows)
        self._patterns = read_entries(later, self.counts) > 0
        values, known = read_entries(now, measured), ~self._patterns
        moves = (known & (read_entries(later, measured) != values)).sum(axis=0)
        is_number = [
            columns[entry].labels is None and len(np.unique(column)) > 2
            for entry, column in zip(measured, values.T, strict=True)
        ]
        self._is_estimated = is_number & (moves > np.maximum(known.sum(0) / 2, _FEWEST_MEASURED))
        self.estimated, self.counters = (x[self._is_estimated] for x in (measured, self.counts))
        values = read_entries(data.observations, self.estimated)
        self._is_whole = (values % 1 == 0).all(axis=0)
        self._limits = values.min(axis=0), values.max(axis=0)
        self._fit_missingness(self._fit_filter(log, rows), data.actions[rows])

    def first_memory(self, observations: Batch) -> Array:
        return read_entries(observations, self.estimated)

    def next_memory(self, state: State, actions: Array, observations: Batch) -> Array:
        forecasts = self._forecasts(self.shown(state).observations, actions)
        is_missing = read_entries(observations, self.counters) > 0
        return np.where(is_missing, forecasts, read_entries(observations, self.estimated))

    def shown(self, state: State) -> State:
        estimates = with_entries(state.observations, self.estimated, state.memory)
        return state._replace(observations=estimates)

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        inside, shape = self.split(state)[1], (len(actions), self._width)
        chances = self._chance_missing(inside.observations, actions)
        missing = (0.5 if rng is None else self._uniforms(len(actions), rng)) < chances
        fixed = np.full(shape, np.nan) if state.fixed is None else state.fixed.copy()
        fixed[:, self.counts] = missing * (read_entries(state.observations, self.counts) + 1)
        quiet = np.zeros(shape, bool)
        quiet[:, self.estimated] = is_stale = missing[:, self._is_estimated]
        after, outcome = self.model.step(
            inside._replace(fixed=fixed, quiet=quiet), actions, rng, member
        )
        estimates = read_entries(after.observations, self.estimated)
        fresh = np.where(self._is_whole, np.rint(estimates), estimates)
        values = np.where(is_stale, read_entries(state.observations, self.estimated), fresh)
        recorded = with_entries(after.observations, self.estimated, values)
        state = State(recorded, after.steps, (estimates, after.memory))
        return state, outcome._replace(observations=recorded)

    def unbiased(self, observations: Batch, actions: Array, later: Batch) -> Batch:
        """Filtered next observations, changed so that their mean is the true one.

        Only a measurement brings a surprise, so each is weighted by its inverse chance:
        `forecast + surprise / P(measured)`.
        """
        forecasts = self._forecasts(observations, actions)
        chances = 1 - self._chance_missing(observations, actions)[:, self._is_estimated]
        surprises = read_entries(later, self.estimated) - forecasts
        weighted = forecasts + surprises / np.maximum(chances, _LEAST_CHANCE)
        return with_entries(later, self.estimated, weighted)

    def _forecasts(self, observations: Batch, actions: Array) -> Array:
        changes = self._design(observations, actions) @ self._filter
        return np.clip(read_entries(observations, self.estimated) + changes, *self._limits)

    def _chance_missing(self, observations: Batch, actions: Array) -> Array:
        """By how long it has been missing, and then linearly in the state and action."""
        effects = self._design(observations, actions) @ self._slopes
        return np.asarray((self._usual_chances(observations) + effects).clip(0, 1))

    def _uniforms(self, count: int, rng: np.random.Generator) -> Array:
        """Those behind a logged row's gaps, so that what is measured together stays together."""
        rows = rng.integers(len(self._patterns), size=count)
        draws, chances = rng.random((count, len(self.counts))), self._pattern_chances[rows]
        return np.where(self._patterns[rows], draws * chances, 1 - draws * (1 - chances))

    def _fit_filter(self, log: FittedLog, rows: Array) -> Batch:
        """Regress each change where it was measured, run that over the gaps, and repeat.

        An error in one step's change adds up over a gap, so each round is damped by its length.
        Returns the filtered observations at the `rows`.
        """
        data, missing = log.data, self._patterns[:, self._is_estimated]
        now, later, actions = take((data.observations, data.next_observations, data.actions), rows)
        pace = 1 / (1 + np.average(read_entries(now, self.counters), axis=0, weights=~missing))
        self._filter = np.zeros((self._design(now, actions).shape[1], len(self.estimated)))
        chosen = np.unique(data.episodes[rows])
        episodes = data[chosen]
        places = episodes.offsets[np.searchsorted(chosen, data.episodes[rows])] + data.steps[rows]
        for _ in range(_ROUNDS if len(self.estimated) else 0):
            design = self._design(now, actions)
            changes = read_entries(later, self.estimated) - read_entries(now, self.estimated)
            fitted = [
                _ridge(design[~lacks], change[~lacks, None])[:, 0]
                for change, lacks in zip(changes.T, missing.T, strict=True)
            ]
            self._filter += pace * (np.transpose(fitted) - self._filter)
            now = self.view(self.replay(episodes).take(places)).observations
        return now

    def _fit_missingness(self, observations: Batch, actions: Array) -> None:
        self._rates = np.array(
            [
                (np.bincount(age, gone, _LONGEST_GAP + 1) + gone.sum() / (len(gone) + 1))
                / (np.bincount(age, minlength=_LONGEST_GAP + 1) + 1)
                for age, gone in zip(self._ages(observations).T, self._patterns.T, strict=True)
            ]
        )
        design = self._design(observations, actions)
        left: Array = self._patterns - self._usual_chances(observations)
        self._slopes = _ridge(design, left)
        # Shrunk by James and Stein's share, 1 - (what noise explains) / (what is explained), so
        # that gaps at random stay so.
        explained = np.maximum(((design @ self._slopes) ** 2).sum(axis=0), 1e-12)
        self._slopes *= np.maximum(1 - design.shape[1] * left.var(axis=0) / explained, 0)
        self._pattern_chances = self._chance_missing(observations, actions)

    def _usual_chances(self, observations: Batch) -> Array:
        return np.asarray(self._rates[np.arange(len(self.counts)), self._ages(observations)])

    def _ages(self, observations: Batch) -> Array:
        return read_entries(observations, self.counts).clip(0, _LONGEST_GAP).astype(np.int64)

    def _design(self, observations: Batch, actions: Array) -> Array:
        standard = (read_entries(observations, self._entries) - self._mean) / self._scale
        return np.hstack([np.ones((len(actions), 1)), standard, self._actions.encode(actions)])


def _ridge(design: Array, targets: Array) -> Array:
    """With a penalty of a row for each coefficient."""
    return Gram(design.T @ design).solve(design.T @ targets, np.full(1, design.shape[1]))
