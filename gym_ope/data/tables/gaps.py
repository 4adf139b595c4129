"""Carry each measurement forward over the gaps that follow it."""

import numpy as np

from gym_ope.batches import Array


class Timeline:
    """A column's cells in order of time: the sorted rows, then any stated next observations.

    `last` marks each episode's last row. `following` is the cell that holds each row's next
    observation, and -1 where there is none.
    """

    def __init__(self, last: Array, following: Array) -> None:
        closed = np.flatnonzero(last & (following >= 0))
        self._cells = np.insert(np.arange(len(last)), closed + 1, following[closed])
        first = np.insert(np.roll(last, 1), closed + 1, False)
        self._starts = np.maximum.accumulate(np.where(first, np.arange(len(first)), 0))
        # A stated next observation and the following row describe one moment.
        inner = np.flatnonzero(following * ~last >= len(last))
        self._rows, self._twins = inner + 1, following[inner]

    def carry(self, measured: Array, gaps: Array, are_labels: bool) -> tuple[Array, Array]:
        """Each cell's latest value in its episode, and for how many steps it has been missing."""
        values, missing_for = np.full(len(gaps), np.nan), np.zeros(len(gaps))
        values[~gaps] = measured
        unstated = gaps[self._rows]
        values[self._rows[unstated]] = values[self._twins[unstated]]
        line, places = values[self._cells], np.arange(len(self._cells))
        known = ~np.isnan(line)
        latest = np.maximum.accumulate(np.where(known, places, self._starts - 1))
        opening = known & (places == self._starts)
        usual = _usual(line[opening if opening.any() else known], are_labels)
        values[self._cells] = np.where(latest < self._starts, usual, line[latest])
        missing_for[self._cells] = places - latest
        unstated = gaps[self._twins]
        for column in (values, missing_for):
            column[self._twins[unstated]] = column[self._rows[unstated]]
        return values, missing_for


def _usual(values: Array, are_labels: bool) -> float:
    """What stands in before an episode's first measurement. It is itself a measured value."""
    if not are_labels:
        return float(np.quantile(values, 0.5, method="lower"))
    labels, counts = np.unique(values, return_counts=True)
    return float(labels[counts.argmax()])
