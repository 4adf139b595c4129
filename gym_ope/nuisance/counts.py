"""A log's distinct transitions with their counts: all that a table needs, however long the log."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, count_rows, take
from gym_ope.data import Dataset
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.problem import Problem
from gym_ope.nuisance.states import States, number_rows
from gym_ope.nuisance.stream import Stream
from gym_ope.nuisance.tabular import Repeats, TabularValues, is_tabular

_MOST_TRANSITIONS = 1_000_000


@dataclass(frozen=True)
class TransitionCounts:
    """`keys` tell transitions apart. `sums` (3, R) are their visits, episode starts and rewards."""

    keys: dict[str, Batch]
    sums: Array

    @classmethod
    def of_rows(cls, log: FittedLog) -> TransitionCounts:
        """One entry for each row, so that equal ones are still to be `merged`."""
        data = log.data
        following = np.where(data.terminated, np.arange(data.n_steps), log.successors)
        keys = {
            "observations": data.observations,
            "actions": data.actions,
            "next_observations": take(log.points, following),
            "terminated": data.terminated,
            "is_last_step": data.steps == data.horizon - 1,
            "masks": data.masks,
        }
        return cls(keys, np.array([np.ones(data.n_steps), data.steps == 0, data.rewards]))

    def __len__(self) -> int:
        return count_rows(self.keys)

    @cached_property
    def distinct(self) -> States:
        return number_rows(self.keys)

    def merged(self) -> TransitionCounts:
        examples, codes = self.distinct
        return TransitionCounts(
            take(self.keys, examples), np.array([np.bincount(codes, s) for s in self.sums])
        )

    def followed_by(self, other: TransitionCounts) -> TransitionCounts:
        return TransitionCounts(
            concatenate([self.keys, other.keys]), np.hstack([self.sums, other.sums])
        )

    def places(self, log: FittedLog) -> Array:
        """Which of these merged entries each row of `log` is."""
        rows = TransitionCounts.of_rows(log)
        examples, codes = rows.distinct
        both = number_rows(concatenate([self.keys, take(rows.keys, examples)]))
        return np.asarray(both.examples[both.codes[len(self) :]][codes])


def count_transitions(stream: Stream) -> TransitionCounts | None:
    """None where the transitions are too many, or only some pieces have action masks."""
    counts = None
    for _, piece in stream.each(_counted, "Counting transitions"):
        if (piece.keys["masks"] is None) != (stream.sample.data.masks is None):
            return None
        counts = piece if counts is None else counts.followed_by(piece).merged()
        if len(counts) > _MOST_TRANSITIONS:
            return None
    return counts


def counted_values(counts: TransitionCounts, sample: Problem) -> TabularValues | None:
    """The table of the whole log, with one row for each entry; None if it is too large."""
    columns = dict(counts.keys)
    is_last_step, (visits, starts, rewards) = columns.pop("is_last_step"), counts.sums
    data: Dataset = replace(
        sample.data,
        **columns,
        offsets=np.arange(len(counts) + 1),
        episode_ids=np.arange(len(counts)),
        rewards=rewards / visits,
        truncated=~columns["terminated"],
        log_propensities=None,
        behaviour_probabilities=None,
        reference_log_propensities=None,
        infos={},
        times=None,
        final_observations_known=True,
    )
    log, (usual, last) = FittedLog(data, sample.gamma), sample.log.step_masks
    log.seed, log.returns = sample.log.seed, sample.log.returns
    log.step_masks = ~is_last_step | usual.all(), is_last_step | last.all()
    log.states = number_rows(log.points)
    problem, repeats = Problem(log, sample.policy), Repeats(visits, starts)
    return TabularValues(problem, log.everything, repeats) if is_tabular(problem) else None


def _counted(log: FittedLog) -> TransitionCounts:
    return TransitionCounts.of_rows(log).merged()
