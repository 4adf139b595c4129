"""Put a table's rows in order of episode and step, and find repeats and gaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.cells import FILL_IN, TEXT, Cells, Table
from gym_ope.data.tables.numbers import NumberReader
from gym_ope.data.tables.options import MAX_ID_LENGTH, TableOptions
from gym_ope.data.tables.times import read_seconds

_EPOCH_SECONDS = 1e9  # nobody counts steps from here
_GAP_REMEDY = "Add the missing row, or give allow_gaps=True if these rows are consecutive steps."


@dataclass(frozen=True)
class Order:
    """The table's positions in sorted order. The one at `rows[i]` is in episode `ids[ranks[i]]`."""

    rows: Array
    ranks: Array
    ids: Array
    # Each sorted row's seconds since 1970, where steps are dates.
    times: Array | None = None

    @cached_property
    def last(self) -> Array:
        return np.append(self.ranks[1:] != self.ranks[:-1], True)


def sort_rows(table: Table, options: TableOptions, numbers: NumberReader) -> Order:
    """Episodes are sorted by id, so that the order of the table's rows does not matter."""
    if options.episode is None:
        ranks = ids = np.arange(len(table.columns[0]))
    else:
        ranks, ids = read_ids(table.find("episode", options.episode))
    if options.step is None:
        rows = np.argsort(ranks, kind="stable")
        return Order(rows, ranks[rows], ids)
    advice = ", or give step=None if each episode's rows are in order"
    cells = table.one("step", options.step, advice)
    times, whole, origin = _times(cells, options, numbers)
    rows = np.lexsort((times, ranks))
    order = Order(rows, ranks[rows], ids, None if origin is None else origin + times[rows])
    _check_steps(cells[rows], times[rows], order, whole, options.allow_gaps)
    return order


def read_ids(columns: list[Cells]) -> tuple[Array, Array]:
    """Each row's rank among the distinct ids, and those ids."""
    first, *others = columns
    for cells in columns:
        codes, texts = cells.distinct  # 'NA' may be an id, so only an empty cell is missing
        cells.require((texts != "").to_numpy(bool)[codes], cells.describe_missing, FILL_IN)
    if first.is_numeric and not others:
        ids, ranks = np.unique(first.series.to_numpy(), return_inverse=True)
        return ranks, ids
    if others:
        parts = [pd.Series(c.distinct[1].array[c.distinct[0]], c.series.index) for c in columns]
        first = Cells(first.name, parts[0].str.cat(parts[1:], sep="/"))
    if first.distinct[1].str.endswith("\0").any():  # padding, which NumPy's text cannot hold
        first = Cells(first.name, first.series.astype(TEXT).str.rstrip("\0"))
    codes, texts = first.distinct
    first.require(
        (texts.str.len() <= MAX_ID_LENGTH).to_numpy(bool)[codes],
        f"is longer than {MAX_ID_LENGTH} characters",
        "Give shorter ids.",
    )
    first.require(
        ~texts.str.normalize("NFKC").str.lower().duplicated().to_numpy()[codes],
        "differs from an earlier id only in letter case or in how an accent or space is stored",
        "Spell them alike if they are the same, or rename one.",
    )
    by_number = texts.str.zfill(int(texts.str.len().max())) if texts.str.isdigit().all() else texts
    ids = texts.to_numpy(str)
    ranked = np.lexsort((ids, by_number.to_numpy(str)))
    return np.argsort(ranked)[codes], ids[ranked]


def _times(
    cells: Cells, options: TableOptions, numbers: NumberReader
) -> tuple[Array, bool, float | None]:
    """Each row's time, whether those might count steps, and the origin of dates."""
    cells.require_present()
    is_dated = options.date_format or cells.series.dtype.kind in "mM"
    if is_dated or np.isnan(numbers.attempt(cells)).mean() > 0.5:
        times, origin = read_seconds(cells, options)
        return times, False, origin
    times = numbers.read(cells)
    return times, bool((times == times.round()).all() and times.min() < _EPOCH_SECONDS), None


def _check_steps(cells: Cells, times: Array, order: Order, whole: bool, allow_gaps: bool) -> None:
    first = np.roll(order.last, 1)
    spacing = np.diff(times, prepend=0)

    def place(row: int) -> str:
        return f"episode {order.ids[order.ranks[row]].item()!r}"

    def before(row: int) -> str:
        return f"{cells.shown(row - 1)} (row {cells.series.index[row - 1]})"

    cells.require(
        first | (spacing > 0),
        lambda row: f"{place(row)} has a duplicate of step {before(row)}",
        "Remove one of the rows, or give each its own step.",
    )
    if allow_gaps or first.all():
        return
    counts = whole and spacing[~first].min() <= 2
    cells.require(
        first | (spacing <= (1 if counts else _longest_regular(spacing[~first]))),
        lambda row: f"{place(row)} has a gap between {before(row)} and {cells.shown(row)}",
        _GAP_REMEDY,
    )
    restarts = counts and times.min() in (0, 1) and not pd.Index(times).is_unique
    cells.require(
        ~first | (times == times.min()) | (not restarts),
        lambda row: (
            f"{place(row)} has a gap before its first step, {cells.shown(row)}: "
            f"others start at {times.min():g}"
        ),
        _GAP_REMEDY,
    )


def _longest_regular(spacing: Array) -> float:
    """The longest interval that is not a gap. Only times that keep a rhythm can have gaps."""
    usual = float(np.quantile(spacing, 0.5, method="lower"))
    is_regular = np.mean(np.abs(spacing - usual) <= 0.11 * usual) > 0.5  # 0.11 allows February
    return 1.75 * usual if is_regular else np.inf
