"""Read numbers, flags, labels and dates as people write them."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.columns import FILL_IN, SAMPLE_ROWS, TableColumn
from gym_ope.data.tables.options import TableOptions
from gym_ope.errors import LogError

_SPACES = " '\u00a0\u202f\u2019"
_GROUP_MARKS = {".": f",{_SPACES}", ",": f".{_SPACES}"}
_ONE_MARK = "Correct it, and write all of the column with one decimal mark."
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0"), False),
}
_SHORTEST_WORD = 3  # in shorter codes, such as the genotypes 'Aa' and 'AA', case may matter
_TWO_FIELDS = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?"
_NAMES_A_YEAR = rf"\d{{4}}|{_TWO_FIELDS.replace('(', '(?:')}\d\d|\d\W[A-Za-z]{{3,}}\W\d\d"
_SAY_ORDER = "Give dayfirst=True or dayfirst=False, or a date_format such as '%d/%m/%y %H:%M'."


class NumberReader:
    """Reads either decimal mark. Where a column allows both, as '1,234' does, `columns` decide.

    `usual` is the mark of the table's format, if it has one.
    """

    def __init__(
        self, columns: Sequence[TableColumn], decimal: str | None, usual: str | None
    ) -> None:
        self._columns, self._decimal, self._usual = columns, decimal, usual

    def attempt(self, column: TableColumn) -> Array:
        """Each cell's number, and NaN where it holds none."""
        if column.is_numeric:
            return np.asarray(column.series.to_numpy(np.float64, na_value=np.nan))
        if column.plain and self._is_decimal(column.plain[0], column):
            return column.plain[1]
        codes, texts = column.distinct
        if self._decimal:
            return np.asarray(_parse(texts, self._decimal)[codes])
        point, comma = (np.count_nonzero(_matches(texts, mark)[codes]) for mark in ".,")
        if not (point or comma):
            return np.full(len(column), np.nan)
        if point != comma:
            return np.asarray(_parse(texts, "." if point > comma else ",")[codes])
        readings = {mark: _parse(texts, mark)[codes] for mark in ".,"}
        return readings[self._choose_mark(column, readings["."], readings[","])]

    def read(
        self, column: TableColumn, remedy: str = _ONE_MARK, *, may_be_missing: bool = False
    ) -> Array:
        if not may_be_missing:
            column.require_present()
        values = self.attempt(column)
        column.require(np.isfinite(values) | column.missing, "is not a finite number", remedy)
        return values

    def _is_decimal(self, mark: str, column: TableColumn) -> bool:
        """Whether a column's only mark is known, from its first rows, not to group thousands."""
        if not mark or self._decimal:
            return mark in ("", self._decimal)
        first = (text for text in column.series.iloc[:SAMPLE_ROWS].dropna() if text)
        other = _pattern("," if mark == "." else ".")
        return not all(re.fullmatch(other, text) for text in first)

    def _choose_mark(self, column: TableColumn, point: Array, comma: Array) -> str:
        agree = ~((point < comma) | (point > comma))
        if agree.all():
            return "."
        if len(self._proven_marks) == 1:
            return self._proven_marks[0]
        no_comma = not column.distinct[1].str.contains(",", regex=False).any()
        column.require(
            agree | (self._usual == "." and no_comma),
            lambda row: f"{column.shown(row)} could be {point[row]:g} or {comma[row]:g}",
            "Say which is the decimal mark with decimal='.' or decimal=','.",
        )
        return "."

    @cached_property
    def _proven_marks(self) -> list[str]:
        """The marks without which some cell would not be a number."""
        proven = set()
        for column in self._columns:
            if not column.is_numeric:
                point, comma = (_matches(column.distinct[1], mark) for mark in ".,")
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


def read_flags(column: TableColumn) -> Array:
    column.require_present()
    codes, texts = column.distinct
    words = texts.str.lower()
    column.require(
        words.isin(FLAGS).to_numpy(bool)[codes],
        "is neither true nor false",
        "Write true or false, yes or no, or 1 or 0.",
    )
    return np.asarray(words.map(FLAGS).to_numpy(bool)[codes])


def label_key(label: Any) -> str:
    """What is left of a label without case, padding and a closing period."""
    text = unicodedata.normalize("NFKC", str(label)).replace("\0", " ")
    return " ".join(text.casefold().split()).rstrip(".")


def plain_labels(name: str, labels: Sequence[Any]) -> tuple[Any, ...]:
    """The user's labels as values that JSON can store."""
    if isinstance(labels, str | dict | set):
        raise LogError(f"Give the labels of {name!r} as a list, in the order to number them.")
    values = (label.item() if isinstance(label, np.generic) else label for label in labels)
    plain = tuple(value if isinstance(value, int | float) else str(value) for value in values)
    if not plain or len(set(plain)) < len(plain):
        raise LogError(f"The labels of {name!r} are {list(plain)}. List each label once.")
    return plain


def infer_labels(column: TableColumn) -> tuple[Any, ...]:
    """The labels in alphabetical order, each in its most common spelling."""
    column.require_present(
        f"Fill it in, or list it in categories={{{column.name!r}: [...]}} if it is a label."
    )
    if set(map(label_key, column.distinct[1])) <= {"true", "false"}:
        return False, True
    remedy = f"List one of them, or both if they differ, in categories={{{column.name!r}: [...]}}."
    return tuple(sorted(set(usual_spellings(column, remedy)), key=label_key))


def usual_spellings(column: TableColumn, remedy: str) -> list[str]:
    """For each of the column's distinct texts, the most common spelling of that label."""
    codes, texts = column.distinct
    spellings = [unicodedata.normalize("NFC", text).rstrip("\0") for text in texts]
    keys = [label_key(text) for text in spellings]
    ranked = sorted(zip(keys, np.bincount(codes).tolist(), spellings, strict=True))
    commonest = {key: spelling for key, _, spelling in ranked}
    clear = [
        len(key) >= _SHORTEST_WORD or key == "no" or commonest[key] == spelling
        for key, spelling in zip(keys, spellings, strict=True)
    ]
    column.require(
        np.array(clear)[codes],
        lambda row: f"{column.shown(row)} may or may not mean {commonest[keys[codes[row]]]!r}",
        remedy,
    )
    return [commonest[key] for key in keys]


def find_labels(values: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Each value's position among `labels`, matched exactly or else by key; -1 for none."""
    exact = {label: position for position, label in enumerate(labels)}
    loose: dict[str, int] = {}
    for position, label in enumerate(labels):
        key = label_key(label)
        loose[key] = -1 if key in loose else position
    found = [exact[v] if v in exact else loose.get(label_key(v), -1) for v in values]
    return np.array(found, np.int64)


def encode(column: TableColumn, labels: Sequence[Any], numbers: NumberReader) -> Array:
    codes, texts = column.distinct
    positions = find_labels(texts.tolist(), labels)[codes]
    if (positions < 0).any() and any(isinstance(label, Real) for label in labels):
        codes, values = pd.factorize(numbers.attempt(column), use_na_sentinel=False)
        by_value = np.where(np.isnan(values), -1, find_labels(values.tolist(), labels))
        positions = np.where(positions < 0, by_value[codes], positions)
    column.require((positions >= 0) | ~column.missing, column.describe_missing, FILL_IN)
    column.require(
        positions >= 0,
        f"is not among the labels {list(labels[:20])}",
        "Correct it, or add it to the labels.",
    )
    return np.asarray(positions)


def read_seconds(column: TableColumn, options: TableOptions) -> tuple[Array, float | None]:
    """Seconds since the column's earliest time and, for dates, that time's since 1970.

    Times with no zone count as UTC.
    """
    times = column.series if column.series.dtype.kind in "mM" else _parse_times(column, options)
    start = times.min()
    origin = start.timestamp() if isinstance(start, pd.Timestamp) else None
    return np.asarray((times - start).dt.total_seconds()), origin


def _parse_times(column: TableColumn, options: TableOptions) -> pd.Series:
    codes, texts = column.distinct
    if options.date_format:
        times = _to_times(texts, options.date_format)
    else:
        if texts.str.match(_TWO_FIELDS).any():
            texts = _year_first(column, options)
        iso = texts.where(texts.str.contains(_NAMES_A_YEAR), "")
        times = _to_times(iso, "ISO8601")
        times = times.fillna(_to_times(iso[times.isna()], "mixed"))  # far slower, so it goes last
    column.require(
        times.notna().to_numpy()[codes],
        "is not a step number or a time",
        "Correct it, or give its date_format, such as '%d.%m.%Y %H:%M'.",
    )
    return times.iloc[codes]


def _year_first(column: TableColumn, options: TableOptions) -> pd.Series:
    """The distinct texts with the month before the day, and before both any four-digit year."""
    dayfirst = _is_day_first(column) if options.dayfirst is None else options.dayfirst
    order = r"\2/\1/" if dayfirst else r"\1/\2/"
    texts = column.distinct[1].str.replace(_TWO_FIELDS, order, regex=True)
    return texts.str.replace(rf"{_TWO_FIELDS}(\d{{4}})", r"\3-\1-\2", regex=True)


def _to_times(texts: pd.Series, pattern: str) -> pd.Series:
    return pd.to_datetime(texts, format=pattern, utc=True, errors="coerce").dt.as_unit("us")


def _is_day_first(column: TableColumn) -> bool:
    """Which way the column writes 01/02/2024, as proved by a day past the 12th."""
    codes, texts = column.distinct
    fields = texts[texts.str.match(_TWO_FIELDS)].str.extract(rf"{_TWO_FIELDS}([0-9]+)")
    fields = fields.astype("float64[pyarrow]").reindex(texts.index)
    first, second, year = fields.to_numpy(np.float64, na_value=np.nan)[codes].T
    column.require(~(year < 100), "has a two-digit year, so its order is unclear", _SAY_ORDER)
    if (first > 12).any():
        proof = column.shown(int(np.argmax(first > 12)))
        problem = f"has the month first, but {proof} has the day first"
        column.require(~(second > 12), problem, "Write all the dates one way.")
        return True
    if not (second > 12).any():
        problem = "could have the day or the month first"
        column.require(~(np.abs(first - second) > 0), problem, _SAY_ORDER)
    return False
