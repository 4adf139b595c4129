"""Find a table's columns by name, and say where a bad cell is."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gym_ope.batches import Array
from gym_ope.errors import LogError

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000

TEXT = "string[pyarrow]"
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "<na>", "?", ".")
SAMPLE_ROWS = 64
FILL_IN = "Fill it in. Remove only episodes that are no part of the study, or it may be biased."


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def as_list(names: Any) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in ([names] if isinstance(names, str | int) else names)]


def is_listed(name: str, names: Any) -> bool:
    """Whether `names` holds this name, or the stem of a numbered one."""
    stem, _, number = name.rpartition("_")
    keys = {name_key(listed) for listed in as_list(names)}
    return name_key(name) in keys or (number.isdigit() and name_key(stem) in keys)


def from_arrow(table: Any) -> pd.DataFrame:
    """A dictionary stays categorical only if its order is meant: it is ordered, or from pandas.

    Others, such as Polars' `Categorical`, list their labels by first appearance.
    """
    noted = (table.schema.pandas_metadata or {}).get("columns", ())
    meant = {column["field_name"] for column in noted if column["pandas_type"] == "categorical"}
    for place, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            # Arrow cannot decode views of text, and its older releases refuse unsigned indices.
            is_view = field.type.value_type == pa.string_view()
            kind = pa.large_string() if is_view else field.type.value_type
            column = pa.chunked_array(
                [
                    pa.DictionaryArray.from_arrays(
                        chunk.indices.cast(pa.int32()), pa.array(chunk.dictionary.to_pylist(), kind)
                    )
                    for chunk in table[place].chunks
                ],
                pa.dictionary(pa.int32(), kind),
            )
            keeps_order = field.type.ordered or field.name in meant
            table = table.set_column(
                place, field.name, column if keeps_order else column.cast(kind)
            )
    return table.to_pandas()


def require_size(n_rows: int, n_columns: int) -> None:
    if n_rows > MAX_ROWS:
        raise LogError(
            f"The table has more than {MAX_ROWS:,} rows. Split it by episode, and add each piece "
            "to one log with gym_ope.data.LogWriter(path).append(data)."
        )
    if n_columns > MAX_COLUMNS:
        raise LogError(
            f"The table has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Leave out "
            "unused ones. For images, use Dataset.from_arrays and Dataset.save."
        )


@dataclass(frozen=True)
class TableColumn:
    """One column, under the name that the user gave it. Its index names the rows."""

    name: str
    series: pd.Series
    # Where the cells of a second column start, and that column's name.
    continued: tuple[int, str] | None = None

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: Any) -> TableColumn:
        return TableColumn(self.name, self.series.iloc[rows])

    def without(self, rows: Array) -> TableColumn:
        if not rows.any():
            return self
        start, name = self.continued or (len(self), self.name)
        return TableColumn(self.name, self.series[~rows], (start - int(rows[:start].sum()), name))

    @property
    def is_numeric(self) -> bool:
        return bool(pd.api.types.is_numeric_dtype(self.series))

    @cached_property
    def distinct(self) -> tuple[Array, pd.Series]:
        """Each row's position among the distinct texts, and those texts."""
        codes, texts = pd.factorize(self.series.astype(TEXT).fillna("").str.strip())
        return codes, pd.Series(texts, dtype=TEXT)

    @cached_property
    def plain(self) -> tuple[str, Array] | None:
        """The decimal mark and the numbers, if each cell is empty or as a program writes them.

        That is far quicker to read than other text. The mark is '' where no cell has one.
        """
        if not isinstance(self.series.dtype, pd.StringDtype):
            return None
        texts = pa.array(self.series, pa.large_string())
        # Arrow takes long to refuse a column of words, so a few rows go first.
        return _plain_numbers(texts[:SAMPLE_ROWS]) and _plain_numbers(texts)

    @cached_property
    def missing(self) -> Array:
        """Which cells are empty or say that there is no value."""
        if self.is_numeric or self.series.dtype.kind in "mM":
            return np.asarray(self.series.isna())
        if self.plain:
            return np.asarray(np.isnan(self.plain[1]))
        codes, texts = self.distinct
        return np.asarray(texts.str.lower().isin(NO_VALUE).to_numpy(bool)[codes])

    def shown(self, row: int) -> str:
        value = self.series.iloc[row]
        return repr(value[:80]) if isinstance(value, str) else str(value)

    def require(self, good: Array, problem: str | Callable[[int], str], remedy: str) -> None:
        """Raise for the first row where `good` is false. A plain `problem` follows its value."""
        if good.all():
            return
        bad = np.flatnonzero(~good)
        row = int(bad[0])
        what = f"{self.shown(row)} {problem}" if isinstance(problem, str) else problem(row)
        others = f" ({len(bad):,} rows have this fault)" if len(bad) > 1 else ""
        name = self.continued[1] if self.continued and row >= self.continued[0] else self.name
        raise LogError(f"Row {self.series.index[row]}, column {name!r}: {what}{others}. {remedy}")

    def require_present(self, remedy: str = FILL_IN) -> None:
        self.require(~self.missing, self.describe_missing, remedy)

    def describe_missing(self, row: int) -> str:
        value = self.series.iloc[row]
        written = isinstance(value, str) and value.strip()
        return "the value is missing" + (f" (it reads {value!r})" if written else "")


class Table:
    """A DataFrame without its empty rows, whose columns are found however they are spelled."""

    def __init__(self, frame: pd.DataFrame) -> None:
        require_size(*frame.shape)
        names_rows = frame.index.nlevels == 1 and frame.index.is_unique
        rows = frame.index if names_rows else pd.RangeIndex(len(frame))
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        frame = (frame.reset_index(levels) if levels else frame).set_axis(rows)
        if (empty := _empty_rows(frame)).any():
            frame = frame[~empty]
        if frame.empty:
            raise LogError("The table is empty. Give it a header, and one row for each step.")
        self._columns: dict[str, list[TableColumn]] = defaultdict(list)
        for name, series in frame.items():
            for column in _spread(TableColumn(str(name).strip(), series.infer_objects())):
                self._columns[name_key(column.name)].append(column)

    @property
    def columns(self) -> list[TableColumn]:
        return [column for group in self._columns.values() for column in group]

    def has(self, names: Any) -> bool:
        return all(self._matches(name) for name in as_list(names))

    def find(self, keyword: str, names: Any, advice: str = "") -> list[TableColumn]:
        """The columns that a keyword names."""
        found = []
        for name in as_list(names):
            if not (matches := self._matches(name)):
                listed = ", ".join(repr(c.name[:80]) for c in self.columns[:40] if c.name)
                raise LogError(
                    f"The table has no column {name!r}. Name the right one with `{keyword}=`"
                    f"{advice}. The columns are: {listed}."
                )
            found += matches
        if not found:
            raise LogError(f"{keyword}={names!r} names no column. Give at least one.")
        return found

    def one(self, keyword: str, name: Any, advice: str = "") -> TableColumn:
        first, *others = self.find(keyword, name, advice)
        if others:
            raise LogError(f"{keyword}={name!r} names {len(others) + 1} columns. Give one.")
        return first

    def _matches(self, name: str) -> list[TableColumn]:
        if plain := self._match(name):
            return [plain]
        if not self._match(f"{name}_0"):
            return []
        stem = name_key(name)
        numbers = {
            _trailing_numbers(column.name, len(key) - len(stem))
            for key, group in self._columns.items()
            if key.startswith(stem) and key[len(stem) :].isdecimal()
            for column in group
        }
        ordered = sorted(numbers, key=lambda parts: list(map(int, parts)))
        return [column for parts in ordered if (column := self._match("_".join([name, *parts])))]

    def _match(self, name: str) -> TableColumn | None:
        alike = self._columns.get(name_key(name), [])
        alike = [column for column in alike if column.name == name] or alike
        if len(alike) > 1:
            raise LogError(f"The table has {len(alike)} columns named {name!r}. Rename the others.")
        return replace(alike[0], name=name) if alike else None


def _trailing_numbers(name: str, n_digits: int) -> tuple[str, ...]:
    """The numbers in the last digits of a name: 1 and 20 in 'x_1_20', for three digits."""
    text = unicodedata.normalize("NFKC", name)
    first = [found.start() for found in re.finditer(r"\d", text)][-n_digits]
    return tuple(re.findall(r"\d+", text[first:]))


def _plain_numbers(texts: Any) -> tuple[str, Array] | None:
    mark = next((mark for mark in ".," if pc.any(pc.match_substring(texts, mark)).as_py()), "")
    if mark == ",":
        texts = pc.replace_substring(texts, ",", ".")
    if pc.any(empty := pc.equal(texts, "")).as_py():
        texts = pc.if_else(empty, None, texts)
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    is_finite = pc.all(pc.is_finite(numbers), min_count=0).as_py()
    return (mark, numbers.to_numpy(zero_copy_only=False)) if is_finite else None


def _empty_rows(frame: pd.DataFrame) -> Array:
    empty = np.ones(len(frame), bool)
    for _, series in frame.items():
        if not empty.any():
            break
        if pd.api.types.is_string_dtype(candidates := series[empty]):
            candidates = candidates.where(candidates.astype(TEXT).str.strip().fillna("") != "")
        empty[empty] = candidates.isna().to_numpy()
    return empty


def _spread(column: TableColumn) -> list[TableColumn]:
    """A column of vectors as one column for each of their numbers."""
    if not isinstance(first := column.series.iloc[0], np.ndarray | list | tuple):
        return [column]
    vectors = [np.ravel(value) for value in column.series]
    size = np.size(first)
    if any(len(vector) != size for vector in vectors):
        return [column]
    require_size(len(column), size)
    return [
        TableColumn(f"{column.name}_{i}", pd.Series(values, column.series.index))
        for i, values in enumerate(np.stack(vectors).T)
    ]
