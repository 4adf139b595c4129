"""Read numbers and flags as people write them."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.cells import SAMPLE_ROWS, Cells

_SPACES = " '\u00a0\u202f\u2019"
_GROUP_MARKS = {".": f",{_SPACES}", ",": f".{_SPACES}"}
_ONE_MARK = "Correct it, and write all of the column with one decimal mark."
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0"), False),
}


class NumberReader:
    """Reads either decimal mark. Where a column allows both, as '1,234' does, `columns` decide.

    `usual` is the mark of the table's format, if it has one.
    """

    def __init__(self, columns: Sequence[Cells], decimal: str | None, usual: str | None) -> None:
        self._columns, self._decimal, self._usual = columns, decimal, usual

    def attempt(self, cells: Cells) -> Array:
        """Each cell's number, and NaN where it holds none."""
        if cells.is_numeric:
            return np.asarray(cells.series.to_numpy(np.float64, na_value=np.nan))
        if cells.plain and self._is_decimal(cells.plain[0], cells):
            return cells.plain[1]
        codes, texts = cells.distinct
        if self._decimal:
            return np.asarray(_parse(texts, self._decimal)[codes])
        point, comma = (np.count_nonzero(_matches(texts, mark)[codes]) for mark in ".,")
        if not (point or comma):
            return np.full(len(cells), np.nan)
        if point != comma:
            return np.asarray(_parse(texts, "." if point > comma else ",")[codes])
        readings = {mark: _parse(texts, mark)[codes] for mark in ".,"}
        return readings[self._choose_mark(cells, readings["."], readings[","])]

    def read(self, cells: Cells, remedy: str = _ONE_MARK, *, may_be_missing: bool = False) -> Array:
        if not may_be_missing:
            cells.require_present()
        values = self.attempt(cells)
        cells.require(np.isfinite(values) | cells.missing, "is not a finite number", remedy)
        return values

    def _is_decimal(self, mark: str, cells: Cells) -> bool:
        """Whether a column's only mark is known, from its first rows, not to group thousands."""
        if not mark or self._decimal:
            return mark in ("", self._decimal)
        first = (text for text in cells.series.iloc[:SAMPLE_ROWS].dropna() if text)
        other = _pattern("," if mark == "." else ".")
        return not all(re.fullmatch(other, text) for text in first)

    def _choose_mark(self, cells: Cells, point: Array, comma: Array) -> str:
        agree = ~((point < comma) | (point > comma))
        if agree.all():
            return "."
        if len(self._proven_marks) == 1:
            return self._proven_marks[0]
        no_comma = not cells.distinct[1].str.contains(",", regex=False).any()
        cells.require(
            agree | (self._usual == "." and no_comma),
            lambda row: f"{cells.shown(row)} could be {point[row]:g} or {comma[row]:g}",
            "Say which is the decimal mark with decimal='.' or decimal=','.",
        )
        return "."

    @cached_property
    def _proven_marks(self) -> list[str]:
        """The marks without which some cell would not be a number."""
        proven = set()
        for cells in self._columns:
            if not cells.is_numeric:
                point, comma = (_matches(cells.distinct[1], mark) for mark in ".,")
                proven |= {"."} if (point & ~comma).any() else set()
                proven |= {","} if (comma & ~point).any() else set()
        return sorted(proven)


def _pattern(mark: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{_GROUP_MARKS[mark]}][0-9]{{3}})+)"
    return f"[-+\u2212]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


def _matches(texts: pd.Series, mark: str) -> Array:
    return np.asarray(texts.str.fullmatch(_pattern(mark)).to_numpy(bool))


def _parse(texts: pd.Series, mark: str) -> Array:
    is_number = _matches(texts, mark)
    plain = texts[is_number].str.replace(f"[{_GROUP_MARKS[mark]}]|^[+]", "", regex=True)
    plain = plain.str.replace(mark, ".").str.replace("\u2212", "-")
    values = np.full(len(texts), np.nan)
    values[is_number] = plain.astype("float64[pyarrow]").to_numpy(np.float64)
    return values


def read_flags(cells: Cells) -> Array:
    cells.require_present()
    codes, texts = cells.distinct
    words = texts.str.lower()
    cells.require(
        words.isin(FLAGS).to_numpy(bool)[codes],
        "is neither true nor false",
        "Write true or false, yes or no, or 1 or 0.",
    )
    return np.asarray(words.map(FLAGS).to_numpy(bool)[codes])
