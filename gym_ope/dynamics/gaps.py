"""Measurements with gaps. Models see an estimate of each, and policies its last recorded value."""

from dataclasses import replace

import numpy as np
from scipy.linalg import solve

from gym_ope.batches import Array, Batch, read_entries, some_rows, with_entries
from gym_ope.data import Dataset
from gym_ope.data.layout import width
from gym_ope.dynamics.transitions import MOST_ROWS, Query, Transitions, state_encoder
from gym_ope.nuisance.censoring import lost_rows
from gym_ope.nuisance.columns import gap_entries, observation_columns
from gym_ope.nuisance.features import narrow_encoder
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Context, Decision, Policy, decide

_ROUNDS = 4
_LONGEST_GAP = 24  # steps; longer ones share its chance of going on
_FEWEST_MEASURED = 30
_LEAST_CHANCE = 0.1  # of being measured, by which a change is divided


class Gaps:
    """Which measurements a step records, and a linear filter for those that it does not.

    Attributes:
        counts: The entries that count each measurement's steps missing.
        values: The entries that the filter estimates; `filtered` gives their places in `counts`.
        forecasts: At each logged row, its estimate of their next values.
        chances: At each logged row, the chance that each measurement is missing a step later.
    """

    def __init__(self, log: FittedLog) -> None:
        data, rng = log.data, log.rng("gaps")
        measured, self.counts = gap_entries(data)
        self._entries = np.setdiff1d(np.arange(width(data.observation_space)), self.counts)
        self._encode = narrow_encoder(data.actions, data.action_space, log.rng("actions")).encode
        before, after = (
            read_entries(x, self._entries) for x in (data.observations, data.next_observations)
        )
        self._mean, self._scale = before.mean(axis=0), np.maximum(before.std(axis=0), 1e-12)
        self.next_missing = read_entries(data.next_observations, self.counts) > 0
        rows = np.flatnonzero(data.final_observations_known | ~data.terminated)
        rows = np.setdiff1d(rows, lost_rows(log.given))
        rows = rows[some_rows(len(rows), MOST_ROWS, rng)]

        places, known = np.searchsorted(self._entries, measured), ~self.next_missing[rows]
        moves = (known & (after[rows] != before[rows])[:, places]).sum(axis=0)
        is_number = np.array([len(np.unique(column)) > 2 for column in before[rows][:, places].T])
        labelled = {c.name for c in (data.layout.observations if data.layout else ()) if c.labels}
        is_number &= ~np.isin([observation_columns(data)[k].name for k in measured], list(labelled))
        self.filtered = np.flatnonzero(
            is_number & (moves > np.maximum(known.sum(axis=0) / 2, _FEWEST_MEASURED))
        )
        self.values, places = measured[self.filtered], places[self.filtered]
        self.is_whole = (before[:, places] % 1 == 0).all(axis=0)
        self.forecasts = after[:, places]
        if len(places):
            self._filter(log, rows, before, after, places)
        self.data = replace(
            data,
            observations=with_entries(data.observations, self.values, before[:, places]),
            next_observations=with_entries(data.next_observations, self.values, after[:, places]),
        )
        self._fit_missingness(rows, before)

    def chance_missing(self, observations: Batch, actions: Array) -> Array:
        """By how long it has been missing, and then linearly in the state and action."""
        design = self._design(read_entries(observations, self._entries), actions)
        return np.asarray((self._usual_chances(observations) + design @ self._slopes).clip(0, 1))

    def uniforms(self, count: int, rng: np.random.Generator) -> Array:
        """Those behind a logged row's gaps, so that what is measured together stays together."""
        rows = rng.integers(len(self._patterns), size=count)
        draws, chances = rng.random((count, len(self.counts))), self._pattern_chances[rows]
        return np.where(self._patterns[rows], draws * chances, 1 - draws * (1 - chances))

    def recorded(self, episodes: Dataset) -> Dataset:
        """Simulated episodes as a table would show them, with values carried forward."""
        now, later = (
            read_entries(x, self.values)
            for x in (episodes.observations, episodes.next_observations)
        )
        was, will_be = (
            read_entries(x, self.counts[self.filtered]) == 0
            for x in (episodes.observations, episodes.next_observations)
        )
        was |= (episodes.steps == 0)[:, None]
        latest = np.maximum.accumulate(was * np.arange(len(now))[:, None], axis=0)
        now = self.rounded(np.take_along_axis(now, latest, axis=0))
        later = np.where(will_be, self.rounded(later), now)
        return replace(
            episodes,
            observations=with_entries(episodes.observations, self.values, now),
            next_observations=with_entries(episodes.next_observations, self.values, later),
        )

    def rounded(self, values: Array) -> Array:
        return np.where(self.is_whole, np.rint(values), values)

    def _filter(
        self, log: FittedLog, rows: Array, before: Array, after: Array, places: Array
    ) -> None:
        """Regress each change where it was measured, run that over the gaps in place, and repeat.

        An error in one step's change adds up over a gap, so each round is damped by its length.
        """
        data, missing = log.data, self.next_missing[:, self.filtered]
        ages = read_entries(data.observations, self.counts[self.filtered])[rows]
        pace = 1 / (1 + np.average(ages, axis=0, weights=~missing[rows]))
        limits, weights = (before[:, places].min(axis=0), before[:, places].max(axis=0)), 0.0
        for _ in range(_ROUNDS):
            design = self._design(before[rows], data.actions[rows])
            gram, changes = design.T @ design, (after[rows] - before[rows])[:, places]
            fitted = [
                _ridge(gram - design[lacks].T @ design[lacks], (change * ~lacks) @ design)
                for change, lacks in zip(changes.T, missing[rows].T, strict=True)
            ]
            weights = weights + pace * (np.transpose(fitted) - weights)
            for step in range(data.lengths.max()):
                now = log.rows_at(step)
                cells = np.ix_(now, places)
                if step:
                    before[cells] = after[np.ix_(now - 1, places)]
                moved = before[cells] + self._design(before[now], data.actions[now]) @ weights
                self.forecasts[now] = moved = moved.clip(*limits)
                after[cells] = np.where(missing[now], moved, after[cells])

    def _fit_missingness(self, rows: Array, before: Array) -> None:
        data, self._patterns = self.data, self.next_missing[rows]
        ages = self._ages(data.observations)[rows]
        self._rates = np.array(
            [
                (np.bincount(age, gone, _LONGEST_GAP + 1) + gone.sum() / (len(gone) + 1))
                / (np.bincount(age, minlength=_LONGEST_GAP + 1) + 1)
                for age, gone in zip(ages.T, self._patterns.T, strict=True)
            ]
        )
        design = self._design(before[rows], data.actions[rows])
        left: Array = self._patterns - self._usual_chances(data.observations)[rows]
        self._slopes = _ridge(design.T @ design, design.T @ left)
        # James and Stein's share, so that gaps at random stay so.
        explained = np.maximum(((design @ self._slopes) ** 2).sum(axis=0), 1e-12)
        self._slopes *= np.maximum(1 - design.shape[1] * left.var(axis=0) / explained, 0)
        self.chances: Array = self.chance_missing(data.observations, data.actions).astype(
            np.float32
        )
        self._pattern_chances: Array = self.chances[rows]

    def _usual_chances(self, observations: Batch) -> Array:
        return np.asarray(self._rates[np.arange(len(self.counts)), self._ages(observations)])

    def _ages(self, observations: Batch) -> Array:
        return read_entries(observations, self.counts).clip(0, _LONGEST_GAP).astype(np.int64)

    def _design(self, entries: Array, actions: Array) -> Array:
        standard = (entries - self._mean) / self._scale
        return np.hstack([np.ones((len(entries), 1)), standard, self._encode(actions)])


class GapColumns:
    """A log's `Gaps` in the standard coordinates of its dynamics."""

    def __init__(self, transitions: Transitions) -> None:
        self._gaps: Gaps = transitions.log.gaps
        self._coordinates = coordinates = transitions.coordinates
        self.values, self.counts = (
            np.searchsorted(coordinates.entries, x) for x in (self._gaps.values, self._gaps.counts)
        )

    def measured(self, rows: Array) -> Array:
        """Whether each of the `values` was recorded after these logged rows."""
        return np.asarray(~self._gaps.next_missing[rows][:, self._gaps.filtered])

    def stand_ins(self, rows: Array) -> Array:
        """For each of the `values`, the places of these rows if they measured it next, and
        otherwise of one that did after as long a gap."""
        data, places = self._gaps.data, np.tile(np.arange(len(rows))[:, None], len(self.values))
        ages = read_entries(data.observations, self._gaps.counts[self._gaps.filtered])[rows]
        shuffled = np.random.default_rng(0).permutation(len(rows))
        for own, age, known in zip(places.T, ages.T, self.measured(rows).T, strict=True):
            order = np.lexsort((shuffled, age, age > data.steps[rows]))
            donors = np.flatnonzero(known[order])
            if len(donors):
                nearest = np.searchsorted(donors, np.arange(len(rows))).clip(max=len(donors) - 1)
                own[order] = order[donors[nearest]]
        return places

    def unbiased(self, rows: Array, after: Array) -> Array:
        """Next states whose mean is the true one: `forecast + measured * surprise / chance`."""
        gaps, after = self._gaps, after.copy()
        forecasts = self._standard(gaps.forecasts[rows], self.values)
        chances = np.maximum(1 - gaps.chances[rows][:, gaps.filtered], _LEAST_CHANCE)
        after[:, self.values] = forecasts + (after[:, self.values] - forecasts) / chances
        return after

    def after(self, query: Query, rng: np.random.Generator | None) -> tuple[Array, Array]:
        """The next counts, and a flag for each column that is measured."""
        gaps, count = self._gaps, len(query.steps)
        chances = gaps.chance_missing(query.observations, query.actions)
        missing = (0.5 if rng is None else gaps.uniforms(count, rng)) < chances
        has_news = np.ones((count, self._coordinates.width), bool)
        has_news[:, self.values] = ~missing[:, gaps.filtered]
        counts = missing * (read_entries(query.observations, gaps.counts) + 1)
        return self._standard(counts, self.counts), has_news

    def _standard(self, raw: Array, columns: Array) -> Array:
        return np.asarray(
            (raw - self._coordinates.mean[columns]) / self._coordinates.scale[columns]
        )


def with_estimates(problem: Problem) -> Problem:
    """The same question as models see it."""
    if (log := problem.log.shared(_estimated)) is None:
        return problem
    _ = problem.target  # Only a policy that has been asked knows if it only samples.
    return Problem(log, _CarryingForward(problem.policy, log.gaps))


def _estimated(log: FittedLog) -> FittedLog | None:
    data = log.data
    if not len(gap_entries(data)[0]) or log.is_one_step or log.states is not None:
        return None
    if log.shared(state_encoder).is_reduced:
        return None
    gaps = Gaps(log)
    estimated = log.afresh(gaps.data)
    estimated.gaps, estimated.states, estimated.encoder = gaps, None, log.encoder
    return estimated


class _CarryingForward(Policy):
    """Shows a policy each measurement as it was last recorded, which it holds in its memory."""

    uses_memory = True

    def __init__(self, policy: Policy, gaps: Gaps) -> None:
        self._policy, self._gaps, self.action_space = policy, gaps, policy.action_space
        self.uses_step, self.uses_mask = policy.uses_step, policy.uses_mask
        self.samples_only = policy.samples_only

    def decide(self, context: Context) -> Decision:
        gaps, seen = self._gaps, context.observations
        values, memory = gaps.rounded(read_entries(seen, gaps.values)), None
        if context.memory is not None:
            carried, memory = context.memory
            is_stale = read_entries(seen, gaps.counts[gaps.filtered]) * context.steps[:, None] > 0
            values = np.where(is_stale, carried, values)
        shown = replace(
            context, observations=with_entries(seen, gaps.values, values), memory=memory
        )
        distribution, memory = decide(self._policy, shown)
        return Decision(distribution, (values, memory))


def _ridge(gram: Array, moments: Array) -> Array:
    """With a penalty of a row for each coefficient."""
    return np.asarray(solve(gram + len(gram) * np.eye(len(gram)), moments, assume_a="pos"))
