"""Read one result for each episode, and refuse to add up what is not a reward."""

import re

import numpy as np

from gym_ope.batches import Array
from gym_ope.data.tables.cells import Cells, Table
from gym_ope.data.tables.labels import label_key
from gym_ope.data.tables.numbers import FLAGS, NumberReader, read_flags
from gym_ope.data.tables.options import TableOptions, as_list
from gym_ope.data.tables.order import Order
from gym_ope.errors import LogError

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)( ?\(.*\))? ?:?")
_FOOT_ROWS = 3  # a mean or a note may follow the totals
_CHANCE = 0.01


def read_outcomes(cells: Cells, order: Order, closing_row: bool, numbers: NumberReader) -> Array:
    """Each sorted row's episode's outcome, and NaN where that is blank."""
    values, stated = np.full(len(cells), np.nan), cells[~cells.missing]
    if len(stated) == 0:
        raise LogError(f"Column {cells.name!r} is empty. Name the right one with `outcome=`.")
    is_worded = not stated.is_numeric and stated.distinct[1].str.lower().isin(FLAGS).any()
    are_flags = is_worded and np.isnan(numbers.attempt(stated)).mean() > 0.5
    remedy = "Write each outcome as a number, or as yes or no."
    values[~cells.missing] = read_flags(stated) if are_flags else numbers.read(stated, remedy)
    ends = np.flatnonzero(order.last)
    if closing_row and cells.missing[ends].all():
        ends = ends - 1
    outcomes = values[ends][order.ranks]
    earlier = np.arange(len(cells)) < ends[order.ranks]
    repeats = np.bincount(order.ranks, earlier & (np.abs(values) > 0))[order.ranks] > 0

    def conflict(row: int) -> str:
        end = ends[order.ranks[row]]
        final = "a blank" if cells.missing[end] else cells.shown(end)
        return f"{cells.shown(row)} conflicts with {final} in row {cells.series.index[end]}"

    cells.require(
        cells.missing | (values == outcomes) | ~repeats,
        conflict,
        "Give an episode's outcome on its last row or on all its rows, "
        "or name the column with `reward=` if each row earns its own.",
    )
    return np.asarray(outcomes)


def refuse_repeated_outcome(name: str, rewards: Array, episodes: Array) -> None:
    """Raise where rewards keep still in every episode, and shuffled ones hardly ever would."""
    later = episodes[1:] == episodes[:-1]
    if (rewards[1:] != rewards[:-1])[later].any() or not rewards[1:][later].any():
        return
    shares = np.unique(rewards, return_counts=True)[1] / len(rewards)
    lengths, counts = np.unique(np.bincount(episodes), return_counts=True)
    chances = [np.sum(shares**n) ** count for n, count in zip(lengths, counts, strict=True) if n]
    if np.prod(chances) < _CHANCE:
        raise LogError(
            f"Column {name!r} is the same on all of an episode's rows, and differs between "
            f"episodes. If it is the episode's one result, give outcome={name!r} and not "
            "`reward=`. If every row earns it again, give sum_rewards=True."
        )


def refuse_totals(
    table: Table, options: TableOptions, actions: list[Cells], paid: Cells, numbers: NumberReader
) -> None:
    """Raise for a row at the table's foot that is called a total, or that sums the others."""

    def refuse(row: object, evidence: str) -> None:
        raise LogError(
            f"Row {row} is a totals row: {evidence}. Remove it, or move it up if it is a step."
        )

    def is_sum(cells: Cells) -> bool:
        values = numbers.attempt(cells)
        above = np.nan_to_num(values[:-1])
        return bool(np.count_nonzero(above) > 1 and np.isclose(values[-1], above.sum(), rtol=1e-3))

    labels = {label_key(label) for listed in options.categories.values() for label in listed}
    for cells in table.columns:
        for row, text in cells.series.iloc[-_FOOT_ROWS:].items():
            is_total = isinstance(text, str) and _TOTAL.fullmatch(key := label_key(text))
            if is_total and key not in labels and (cells.series == text).sum() == 1:
                refuse(row, f"column {cells.name!r} reads {text!r}")
    ids = [cells for name in as_list(options.episode) for cells in table.find("episode", name)]
    is_nameless = any(cells[-1:].missing[0] for cells in ids or actions)
    if (is_nameless or (not ids and all(map(is_sum, actions)))) and is_sum(paid):
        refuse(paid.series.index[-1], f"column {paid.name!r} holds the sum of the rows above")
