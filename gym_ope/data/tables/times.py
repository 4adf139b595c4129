"""Read dates and times as people write them."""

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.cells import Cells
from gym_ope.data.tables.options import TableOptions

_TWO_FIELDS = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?"
_NAMES_A_YEAR = rf"\d{{4}}|{_TWO_FIELDS.replace('(', '(?:')}\d\d|\d\W[A-Za-z]{{3,}}\W\d\d"
_SAY_ORDER = "Give dayfirst=True or dayfirst=False, or a date_format such as '%d/%m/%y %H:%M'."


def read_seconds(cells: Cells, options: TableOptions) -> tuple[Array, float | None]:
    """Seconds since the column's earliest time and, for dates, that time's since 1970.

    Times with no zone count as UTC.
    """
    times = cells.series if cells.series.dtype.kind in "mM" else _parse(cells, options)
    start = times.min()
    origin = start.timestamp() if isinstance(start, pd.Timestamp) else None
    return np.asarray((times - start).dt.total_seconds()), origin


def _parse(cells: Cells, options: TableOptions) -> pd.Series:
    codes, texts = cells.distinct
    if options.date_format:
        times = _to_times(texts, options.date_format)
    else:
        if texts.str.match(_TWO_FIELDS).any():
            texts = _year_first(cells, options)
        iso = texts.where(texts.str.contains(_NAMES_A_YEAR), "")
        times = _to_times(iso, "ISO8601")
        times = times.fillna(_to_times(iso[times.isna()], "mixed"))  # far slower, so it goes last
    cells.require(
        times.notna().to_numpy()[codes],
        "is not a step number or a time",
        "Correct it, or give its date_format, such as '%d.%m.%Y %H:%M'.",
    )
    return times.iloc[codes]


def _year_first(cells: Cells, options: TableOptions) -> pd.Series:
    """The distinct texts with the month before the day, and before both any four-digit year."""
    dayfirst = _is_day_first(cells) if options.dayfirst is None else options.dayfirst
    order = r"\2/\1/" if dayfirst else r"\1/\2/"
    texts = cells.distinct[1].str.replace(_TWO_FIELDS, order, regex=True)
    return texts.str.replace(rf"{_TWO_FIELDS}(\d{{4}})", r"\3-\1-\2", regex=True)


def _to_times(texts: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(texts, format=pattern, utc=True, errors="coerce").dt.as_unit("us")


def _is_day_first(cells: Cells) -> bool:
    """Which way the column writes 01/02/2024, as proved by a day past the 12th."""
    codes, texts = cells.distinct
    fields = texts[texts.str.match(_TWO_FIELDS)].str.extract(rf"{_TWO_FIELDS}([0-9]+)")
    fields = fields.astype("float64[pyarrow]").reindex(texts.index)
    first, second, year = fields.to_numpy(np.float64, na_value=np.nan)[codes].T
    cells.require(~(year < 100), "has a two-digit year, so its order is unclear", _SAY_ORDER)
    if (first > 12).any():
        proof = cells.shown(int(np.argmax(first > 12)))
        problem = f"has the month first, but {proof} has the day first"
        cells.require(~(second > 12), problem, "Write all the dates one way.")
        return True
    if not (second > 12).any():
        problem = "could have the day or the month first"
        cells.require(~(np.abs(first - second) > 0), problem, _SAY_ORDER)
    return False
