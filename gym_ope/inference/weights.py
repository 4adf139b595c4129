"""Importance weights: products of ratios, held on a log scale for each step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit

from gym_ope.batches import Array

_LOG_CEILING = 300.0  # keeps a weight, and its square, finite


@dataclass(frozen=True)
class Weights:
    """Row i at step t has the weight `scaled[i] * exp(shift[t])`.

    `total` and `squares` sum the scaled weights at each step over all episodes. In them a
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

    @classmethod
    def from_log_ratios(cls, offsets: Array, log_ratios: Array, finished: Array) -> "Weights":
        lengths = np.diff(offsets)
        longest = int(lengths.max())
        scaled, log_final, shift = _shifted_log_weights(offsets, log_ratios, finished, longest)
        total, squares = _step_moments(offsets, np.exp(scaled, out=scaled), longest)
        log_carried, log_carried_squares = (
            _carried(lengths[finished], power * log_final[finished], longest) for power in (1, 2)
        )
        total += np.exp(log_carried - shift)
        squares += np.exp(log_carried_squares - 2 * shift)
        return cls(offsets, finished, scaled, shift, total, squares, log_final, log_carried)

    def __len__(self) -> int:
        return len(self.finished)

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
        return np.asarray(
            _carried_sums(self.offsets, self.log_final, self.finished, self.log_carried, terms)
        )


def _carried(lengths: Array, log_values: Array, longest: int) -> Array:
    """At each step t, the log of the sum of the values of episodes no longer than t."""
    by_length = np.full(longest + 1, -np.inf)
    np.logaddexp.at(by_length, lengths, log_values)
    return np.logaddexp.accumulate(by_length[:longest])


@njit(cache=True, nogil=True)
def _shifted_log_weights(
    offsets: Array, log_ratios: Array, finished: Array, longest: int
) -> tuple[Array, Array, Array]:
    logs, final = np.empty(len(log_ratios)), np.empty(len(finished))
    shift, kept = np.full(longest, -1e300), np.full(longest + 1, -1e300)
    for episode in range(len(finished)):
        start, length, total = offsets[episode], offsets[episode + 1] - offsets[episode], 0.0
        for step in range(length):
            total += log_ratios[start + step]
            logs[start + step] = total
            shift[step] = max(shift[step], total)
        final[episode] = total
        if finished[episode]:
            kept[length] = max(kept[length], total)
    for step in range(1, longest):
        kept[step] = max(kept[step], kept[step - 1])
        shift[step] = max(shift[step], kept[step])
    for episode in range(len(finished)):
        part = logs[offsets[episode] : offsets[episode + 1]]
        for step in range(len(part)):
            part[step] -= shift[step]
    return logs, final, shift


@njit(cache=True, nogil=True)
def _step_moments(offsets: Array, values: Array, longest: int) -> tuple[Array, Array]:
    total, squares = np.zeros(longest), np.zeros(longest)
    for episode in range(len(offsets) - 1):
        part = values[offsets[episode] : offsets[episode + 1]]
        for step in range(len(part)):
            total[step] += part[step]
            squares[step] += part[step] ** 2
    return total, squares


@njit(cache=True, nogil=True)
def _carried_sums(
    offsets: Array, log_final: Array, finished: Array, log_carried: Array, terms: Array
) -> Array:
    # Measured against the carried total, which only grows, so that no exponent is positive.
    for step in range(len(terms) - 2, -1, -1):
        if log_carried[step] > -np.inf:
            terms[step] += np.exp(log_carried[step] - log_carried[step + 1]) * terms[step + 1]
    sums = np.zeros(len(finished))
    for episode in range(len(sums)):
        length = offsets[episode + 1] - offsets[episode]
        if finished[episode] and length < len(terms) and log_final[episode] > -np.inf:
            sums[episode] = np.exp(log_final[episode] - log_carried[length]) * terms[length]
    return sums
