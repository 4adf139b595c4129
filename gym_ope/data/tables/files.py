"""CSV, Parquet, xlsx and Stata files as DataFrames, whatever stands above their header."""

import csv
import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gym_ope.data import header
from gym_ope.data.episodes import Episodes
from gym_ope.data.tables.columns import (
    MAX_ROWS,
    TEXT,
    Table,
    TableColumn,
    as_list,
    from_arrow,
    name_key,
    require_size,
)
from gym_ope.data.tables.options import TableOptions, keywords
from gym_ope.data.tables.parsing import NumberReader
from gym_ope.data.tables.reading import read_frame
from gym_ope.data.tables.stata import read_stata
from gym_ope.errors import LogError

MAX_FILE_BYTES = 4 * 2**30
_DAMAGED = (
    *(ValueError, KeyError, OSError, EOFError, SyntaxError, csv.Error, struct.error),
    *(zipfile.BadZipFile, zlib.error, pa.ArrowException),
)
_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_HEADER_CHARACTERS = 2**20


def read_file(
    path: Path, separator: str | None, encoding: str, options: Mapping[str, Any]
) -> Episodes:
    with _naming(path):
        frame, decimal = _load(path, separator, encoding, TableOptions(**keywords(options)))
        return read_frame(frame, options, decimal)


def read_labelled(path: Path) -> pd.DataFrame:
    """A table indexed by its first column. A column is numbers if most of its cells are."""
    with _naming(path):
        frame, decimal = _load(path, None, "utf-8-sig", TableOptions())
        columns, read = Table(frame).columns, list[Any]()
        numbers = NumberReader(columns, None, decimal)
        for column in columns:
            if not column.missing.all():
                column.require_present()
                values = numbers.attempt(column)
                is_text = np.isnan(values).mean() > (0.5 if read else 0)
                codes, texts = column.distinct
                read.append(texts.to_numpy(object)[codes] if is_text else numbers.read(column))
        return pd.DataFrame(dict(enumerate(read))).set_index(0)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except LogError as error:
        raise LogError(f"{path}: {error}") from None


def _load(
    path: Path, separator: str | None, encoding: str, options: TableOptions
) -> tuple[pd.DataFrame, str | None]:
    """The file's cells, and the decimal mark that such a file usually has."""
    try:
        _require_table_file(path)
        match path.suffix.lower():
            case ".parquet" | ".pq":
                return _read_parquet(path), "."
            case ".xlsx":
                return _read_sheet(path, options), "."
            case ".dta":
                return read_stata(path, options), "."
        frame, separator = _read_csv(path, separator, encoding, options)
        return frame, None if separator == ";" else "."
    except LogError:
        raise
    except UnicodeError as error:
        raise LogError(
            f"This is not {encoding} text ({error}). Save it as UTF-8 CSV, or give its "
            "encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except _DAMAGED as error:
        raise LogError(
            f"It cannot be read as a table ({str(error).strip()}). Check that it is a whole "
            "file of its kind, and that a CSV has quotes around values that hold the separator."
        ) from None


def _require_table_file(path: Path) -> None:
    if path.is_dir():
        raise LogError("This is a directory. Give one file, or open a log with gym_ope.load.")
    if not path.exists():
        raise LogError("There is no such file. Check the path.")
    if path.suffix.lower() in (".xls", ".ods"):
        raise LogError("This kind of workbook is not read. Save it as .xlsx or CSV.")
    if _unpacked_size(path) > MAX_FILE_BYTES:
        raise LogError(
            f"The file is larger than {MAX_FILE_BYTES / 2**30:g} GiB. Split it by episode, "
            "and add each piece to one log with gym_ope.data.LogWriter(path).append(data)."
        )


def _unpacked_size(path: Path) -> int:
    """Counting stops once it is past the limit."""
    if path.suffix.lower() in (".zip", ".xlsx"):
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    with pa.input_stream(path) as stream:
        size = stream.size() if stream.seekable() else 0
        while not stream.seekable() and size <= MAX_FILE_BYTES and (part := stream.read(2**24)):
            size += len(part)
    return size


def _read_parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        require_size(file.metadata.num_rows, file.metadata.num_columns)
        if header.KEY.encode() in (file.metadata.metadata or {}):
            raise LogError("This is part of a stored log. Open its directory with gym_ope.load.")
    table = pq.read_table(path)
    frame = from_arrow(table)
    frame.attrs |= json.loads((table.schema.metadata or {}).get(b"PANDAS_ATTRS", "{}"))
    return frame


def _read_csv(
    path: Path, separator: str | None, encoding: str, options: TableOptions
) -> tuple[pd.DataFrame, str]:
    """The cells, with rows numbered as a spreadsheet numbers them, and the separator."""
    if separator is not None and len(separator) != 1:
        raise LogError(f"separator={separator!r} is not one character. Give one, such as ';'.")
    with _open(path, encoding) as file:
        lines = list(islice(io.StringIO(file.read(_HEADER_CHARACTERS)), _HEADER_LINES))
    marks = f"[{re.escape(separator or _SEPARATORS)}]"
    skipped = _find_header([re.split(marks, line) for line in lines], options)
    separator = separator or _sniff(lines[skipped])
    names = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
    require_size(0, len(names))
    with _open(path, encoding) as file:
        frame = pd.read_csv(
            file,
            sep=separator,
            skiprows=skipped,
            names=range(len(names) + 1),  # the spare column takes a trailing separator
            nrows=MAX_ROWS + 2,
            dtype=TEXT,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    frame = frame.set_axis(frame.index + skipped + 1).iloc[1:]
    spare = TableColumn(f"after {names[-1]}", frame.pop(len(names)))
    remedy = "Put quotes around values that hold the separator."
    spare.require(spare.missing, "lies beyond the header's last column", remedy)
    return frame.set_axis(names, axis="columns"), separator


def _read_sheet(path: Path, options: TableOptions) -> pd.DataFrame:
    """A workbook's first visible sheet, with its own row numbers."""
    with pd.ExcelFile(path, engine="openpyxl") as file:
        visible = [sheet.title for sheet in file.book.worksheets if sheet.sheet_state == "visible"]
        if not visible:
            raise LogError("The workbook shows no sheet of cells. Unhide the one to read.")
        frame = pd.read_excel(
            file, visible[0], header=None, dtype=str, na_filter=False, nrows=MAX_ROWS + 2
        )
        if frame.isna().any(axis=None):  # pandas drops the text of an error, such as #DIV/0!
            frame = frame.fillna(pd.DataFrame(file.book[visible[0]].values, dtype=object))
    frame = frame.astype(TEXT).fillna("").set_axis(frame.index + 1)
    lines = frame.iloc[:_HEADER_LINES].to_numpy().tolist()
    cells = {name_key(cell) for line in lines for cell in line}
    if visible[1:] and cells.isdisjoint(_wanted(options)):
        raise LogError(
            f"Only the first sheet, {visible[0]!r}, is read, and it has none of the named columns. "
            f"If the table is in one of {visible[1:]}, move that to the front or save it as CSV."
        )
    skipped = _find_header(lines, options)
    return frame.iloc[skipped + 1 :].set_axis(frame.iloc[skipped].tolist(), axis="columns")


def _open(path: Path, encoding: str) -> io.TextIOWrapper:
    if path.suffix.lower() != ".zip":
        return io.TextIOWrapper(pa.input_stream(path), encoding=encoding)
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise LogError(f"The archive holds {len(names)} files. Give it one CSV file.")
        return io.TextIOWrapper(archive.open(names[0]), encoding=encoding)


def _find_header(lines: list[list[str]], options: TableOptions) -> int:
    """The line that names most of the wanted columns. What stands above it is a title."""
    if not any(cell.strip() for line in lines for cell in line):
        raise LogError("The file is empty. Give it a header, and one row for each step.")
    rows, wanted = [set(map(name_key, line)) for line in lines], _wanted(options)
    return max(range(len(rows)), key=lambda i: (len(rows[i] & wanted), len(rows[i] - {""}) > 1))


def _wanted(options: TableOptions) -> set[str]:
    scored = options.outcome or options.reward
    parts = (options.episode, options.step, options.observations, options.action, scored)
    return {name_key(name) for names in parts for name in as_list(names)}


def _sniff(line: str) -> str:
    try:
        return csv.Sniffer().sniff(line[:4096], _SEPARATORS).delimiter
    except csv.Error:
        raise LogError(
            f"The header {line[:80].strip()!r} has no comma, semicolon, tab or bar between its "
            "names. Give the character that separates them as separator=..."
        ) from None
