"""Importance weights: products of ratios, held on a log scale for each step."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import exp
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.compiled import compiled

_LOG_CEILING = 300.0  # keeps a weight, and its square, finite
_LOG_FLOOR = -1e300  # the shift of a step at which every weight is 0


class Totals(NamedTuple):
    """What some episodes add to each step's sums of weights. `logs` is (3, T): the logarithms
    of `Weights.total`, of `Weights.squares` and of the carried part of the total."""

    n_episodes: int
    logs: Array

    def plus(self, other: Totals) -> Totals:
        return Totals(self.n_episodes + other.n_episodes, np.logaddexp(self.logs, other.logs))


@dataclass(frozen=True)
class Weights:
    """Row i at step t has the weight `scaled[i] * exp(shift[t])`.

    `total` and `squares` sum the scaled weights at each step over `n_episodes` episodes. In them a
    finished episode keeps its last weight; `log_carried` is the log of that part of the total.
    """

    offsets: Array
    finished: Array
    scaled: Array
    shift: Array
    total: Array
    squares: Array
    log_final: Array
    log_carried: Array
    n_episodes: int

    @classmethod
    def from_log_ratios(cls, offsets: Array, log_ratios: Array, finished: Array) -> Weights:
        lengths = np.diff(offsets)
        longest, count = int(lengths.max()), len(lengths)
        scaled, log_final = np.empty(len(log_ratios)), np.empty(count)
        shift, (total, squares) = np.full(longest, _LOG_FLOOR), np.zeros((2, longest))
        _accumulate(offsets, log_ratios, scaled, log_final, shift)
        endings, kept = lengths[finished], log_final[finished]
        np.maximum(shift, _carried(np.maximum, endings, kept, longest), out=shift)
        _subtract(offsets, shift, scaled)
        _add_moments(offsets, np.exp(scaled, out=scaled), total, squares)
        log_carried = _carried(np.logaddexp, endings, kept, longest)
        total += np.exp(log_carried - shift)
        squares += np.exp(_carried(np.logaddexp, endings, 2 * kept, longest) - 2 * shift)
        return cls(offsets, finished, scaled, shift, total, squares, log_final, log_carried, count)

    def __len__(self) -> int:
        return self.n_episodes

    def totals(self, longest: int) -> Totals:
        """These episodes' part in the sums of a log whose longest episode has `longest` steps."""
        with np.errstate(divide="ignore"):
            own = np.log([self.total, self.squares]) + np.outer([1, 2], self.shift)
        kept, logs = self.log_final[self.finished], np.empty((3, longest))
        logs[:] = [[np.logaddexp.reduce(power * kept)] for power in (1, 2, 1)]
        logs[:, : len(self.shift)] = *own, self.log_carried
        return Totals(len(self), logs)

    def within(self, whole: Totals, steps: Array) -> Weights:
        """The same rows, at these `steps`, normalised as a part of a larger log."""
        log_total, log_squares, log_carried = whole.logs
        shift = np.maximum(log_total, _LOG_FLOOR)
        return replace(
            self,
            scaled=self.scaled * np.exp(self.shift - shift[: len(self.shift)])[steps],
            shift=shift,
            total=np.exp(log_total - shift),
            squares=np.exp(log_squares - 2 * shift),
            log_carried=log_carried,
            n_episodes=whole.n_episodes,
        )

    @cached_property
    def scale(self) -> Array:
        """What turns each step's scaled weights into plain ones."""
        return np.exp(np.minimum(self.shift, _LOG_CEILING))

    @cached_property
    def normaliser(self) -> Array:
        """What gives each step's scaled weights a mean of 1; 0 where all of them are 0."""
        return len(self) / np.where(self.total > 0, self.total, np.inf)

    @cached_property
    def final(self) -> Array:
        """Each episode's whole weight; 0 if it is unfinished."""
        return np.exp(np.minimum(self.log_final, _LOG_CEILING)) * self.finished

    @cached_property
    def mean(self) -> Array:
        """The mean weight at each step, whose expectation is 1."""
        return np.asarray(self.total * self.scale / len(self))

    @cached_property
    def effective_size(self) -> Array:
        """(sum w)^2 / sum w^2 at each step."""
        return np.asarray(self.total**2 / np.where(self.squares > 0, self.squares, np.inf))

    def carried_sums(self, by_step: Array) -> Array:
        """For each episode, the sum of `normalised weight * by_step[t]` after it has finished."""
        terms = np.exp(self.log_carried - self.shift) * self.normaliser * by_step
        _add_later_terms(self.log_carried, terms)
        lengths, sums = np.diff(self.offsets), np.zeros(len(self.finished))
        early = self.finished & (lengths < len(terms)) & (self.log_final > -np.inf)
        ends = lengths[early]
        sums[early] = np.exp(self.log_final[early] - self.log_carried[ends]) * terms[ends]
        return sums


def capped_exp(log_ratios: Array) -> Array:
    """The ratios of single steps, which stay finite when they are squared and summed."""
    return np.asarray(np.exp(np.minimum(log_ratios, 20)))


def count_lengths(lengths: Array, unfinished: Array) -> Array:
    """(2, T + 1): how many episodes have each length, and how many of those were cut off."""
    every = np.bincount(lengths)
    return np.array([every, np.bincount(lengths[unfinished], minlength=len(every))])


def log_censoring(by_length: Array) -> Array:
    """The episodes that reach step t also stand for those cut off just before it."""
    every, cut = by_length
    return np.asarray(np.log1p(cut[:-1] / (every.sum() - np.cumsum(every[:-1]))))


def _carried(join: np.ufunc, lengths: Array, log_values: Array, longest: int) -> Array:
    """At each step t, the values of the episodes no longer than t, joined."""
    by_length, early = np.full(longest, -np.inf), lengths < longest
    join.at(by_length, lengths[early], log_values[early])
    return np.asarray(join.accumulate(by_length))


# These loops fill arrays that they are given, because allocation doubles their compile time.


@compiled
def _accumulate(offsets: Array, log_ratios: Array, logs: Array, final: Array, most: Array) -> None:
    for episode in range(len(final)):
        start, stop, total = offsets[episode], offsets[episode + 1], 0.0
        ratios, sums = log_ratios[start:stop], logs[start:stop]
        for step in range(stop - start):
            total += ratios[step]
            sums[step] = total
            most[step] = total if total > most[step] else most[step]
        final[episode] = total


@compiled
def _subtract(offsets: Array, by_step: Array, values: Array) -> None:
    for episode in range(len(offsets) - 1):
        part = values[offsets[episode] : offsets[episode + 1]]
        for step in range(len(part)):
            part[step] -= by_step[step]


@compiled
def _add_moments(offsets: Array, values: Array, total: Array, squares: Array) -> None:
    for episode in range(len(offsets) - 1):
        part = values[offsets[episode] : offsets[episode + 1]]
        for step in range(len(part)):
            total[step] += part[step]
            squares[step] += part[step] * part[step]


@compiled
def _add_later_terms(log_carried: Array, terms: Array) -> None:
    # Measured against the carried total, which only grows, so that no exponent is positive.
    for step in range(len(terms) - 2, -1, -1):
        if log_carried[step] > -np.inf:
            terms[step] += exp(log_carried[step] - log_carried[step + 1]) * terms[step + 1]
