"""Read each step's reward and each episode's outcome, and refuse what is neither."""

import re
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.data.tables.columns import Table, TableColumn, as_list
from gym_ope.data.tables.options import TableOptions
from gym_ope.data.tables.parsing import FLAGS, NumberReader, label_key, read_flags
from gym_ope.data.tables.steps import RowOrder, Steps
from gym_ope.errors import LogError

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)( ?\(.*\))? ?:?")
_FOOT_ROWS = 3  # a mean or a note may follow the totals
_CHANCE = 0.01


def read_outcomes(
    column: TableColumn, order: RowOrder, closing_row: bool, numbers: NumberReader
) -> Array:
    """Each sorted row's episode's outcome, and NaN where that is blank."""
    values, stated = np.full(len(column), np.nan), column[~column.missing]
    if len(stated) == 0:
        raise LogError(f"Column {column.name!r} is empty. Name the right one with `outcome=`.")
    is_worded = not stated.is_numeric and stated.distinct[1].str.lower().isin(FLAGS).any()
    are_flags = is_worded and np.isnan(numbers.attempt(stated)).mean() > 0.5
    remedy = "Write each outcome as a number, or as yes or no."
    values[~column.missing] = read_flags(stated) if are_flags else numbers.read(stated, remedy)
    ends = np.flatnonzero(order.last)
    if closing_row and column.missing[ends].all():
        ends = ends - 1
    outcomes = values[ends][order.ranks]
    earlier = np.arange(len(column)) < ends[order.ranks]
    repeats = np.bincount(order.ranks, earlier & (np.abs(values) > 0))[order.ranks] > 0

    def conflict(row: int) -> str:
        end = ends[order.ranks[row]]
        final = "a blank" if column.missing[end] else column.shown(end)
        return f"{column.shown(row)} conflicts with {final} in row {column.series.index[end]}"

    column.require(
        column.missing | (values == outcomes) | ~repeats,
        conflict,
        "Give an episode's outcome on its last row or on all its rows, "
        "or name the column with `reward=` if each row earns its own.",
    )
    return np.asarray(outcomes)


def read_rewards(
    reward: TableColumn | None,
    outcomes: Array | None,
    known: Array | None,
    options: TableOptions,
    steps: Steps,
    numbers: NumberReader,
) -> dict[str, Any]:
    """Each step's own reward, with its episode's outcome added to the last."""
    rewards, bounds = np.zeros(len(steps.rows)), options.reward_range
    if reward is not None:
        column = reward[steps.rows]
        column.require_present("Fill it in, or name an episode's one result with `outcome=`.")
        rewards = numbers.read(column)
        if not options.sum_rewards:
            _refuse_repeated_outcome(column.name, rewards, np.cumsum(np.roll(steps.ends, 1)))
    if outcomes is None:
        return {"rewards": rewards, "reward_range": bounds}
    final = np.where(steps.ends, outcomes[steps.now], 0)
    known = ~(np.isnan(final) & steps.terminated) & (True if known is None else known)
    final = np.nan_to_num(final)
    if bounds is None and reward is None and np.isin(final, (0, 1)).all():
        bounds = (0, 1)
    return {"rewards": rewards + final, "rewards_known": known, "reward_range": bounds}


def _refuse_repeated_outcome(name: str, rewards: Array, episodes: Array) -> None:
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
    table: Table,
    options: TableOptions,
    actions: list[TableColumn],
    scored: TableColumn,
    numbers: NumberReader,
) -> None:
    """Raise for a row at the table's foot that is called a total, or that sums the others."""

    def refuse(row: object, evidence: str) -> None:
        raise LogError(
            f"Row {row} is a totals row: {evidence}. Remove it, or move it up if it is a step."
        )

    def is_sum(column: TableColumn) -> bool:
        values = numbers.attempt(column)
        above = np.nan_to_num(values[:-1])
        return bool(np.count_nonzero(above) > 1 and np.isclose(values[-1], above.sum(), rtol=1e-3))

    labels = {label_key(label) for listed in options.categories.values() for label in listed}
    for column in table.columns:
        for row, text in column.series.iloc[-_FOOT_ROWS:].items():
            is_total = isinstance(text, str) and _TOTAL.fullmatch(key := label_key(text))
            if is_total and key not in labels and (column.series == text).sum() == 1:
                refuse(row, f"column {column.name!r} reads {text!r}")
    ids = [column for name in as_list(options.episode) for column in table.find("episode", name)]
    is_nameless = any(column[-1:].missing[0] for column in ids or actions)
    if (is_nameless or (not ids and all(map(is_sum, actions)))) and is_sum(scored):
        refuse(scored.series.index[-1], f"column {scored.name!r} holds the sum of the rows above")
