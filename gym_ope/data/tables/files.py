"""CSV and Parquet files, as DataFrames for `read_frame`."""

import csv
import io
import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gym_ope.data import header
from gym_ope.data.dataset import Dataset, PathName
from gym_ope.data.tables import options as limits
from gym_ope.data.tables.cells import TEXT, Cells, name_key
from gym_ope.data.tables.options import TableOptions, as_list, keywords, require_size
from gym_ope.data.tables.reading import read_frame
from gym_ope.errors import LogError

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_HEADER_CHARACTERS = 2**20


def read_file(
    name: PathName, separator: str | None, encoding: str, options: Mapping[str, Any]
) -> Dataset:
    path = Path(name)
    try:
        _require_table_file(path)
        if path.suffix.lower() in (".parquet", ".pq"):
            return read_frame(_read_parquet(path), options)
        frame, separator = _read_csv(path, separator, encoding, TableOptions(**keywords(options)))
        return read_frame(frame, options, decimal=None if separator == ";" else ".")
    except LogError as error:
        raise LogError(f"{path}: {error}") from None
    except UnicodeError as error:
        raise LogError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8 CSV, or give its "
            "encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except (pa.ArrowException, pd.errors.ParserError, csv.Error, OSError) as error:
        raise LogError(
            f"{path} cannot be read as a table ({str(error).strip()}). Check that it is a whole "
            "CSV or Parquet file, with quotes around values that hold the separator."
        ) from None


def _require_table_file(path: Path) -> None:
    if path.is_dir():
        raise LogError("This is a directory. Give one file, or open a log with gym_ope.load.")
    if not path.exists():
        raise LogError("There is no such file. Check the path.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise LogError("This is a workbook. Save the sheet as CSV, or use Dataset.from_dataframe.")
    if path.stat().st_size > limits.MAX_FILE_BYTES:
        raise LogError(
            f"The file is larger than {limits.MAX_FILE_BYTES / 2**30:g} GiB. Split it by episode, "
            "and add each piece to one log with gym_ope.data.LogWriter(path).append(data)."
        )


def _read_parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        require_size(file.metadata.num_rows, file.metadata.num_columns)
        if header.KEY.encode() in (file.metadata.metadata or {}):
            raise LogError("This is part of a stored log. Open its directory with gym_ope.load.")
    return pd.read_parquet(path)


def _read_csv(
    path: Path, separator: str | None, encoding: str, options: TableOptions
) -> tuple[pd.DataFrame, str]:
    """Every cell as text, with rows numbered as a spreadsheet numbers them."""
    if separator is not None and len(separator) != 1:
        raise LogError(f"separator={separator!r} is not one character. Give one, such as ';'.")
    with _open(path, encoding) as file:
        lines = list(islice(io.StringIO(file.read(_HEADER_CHARACTERS)), _HEADER_LINES))
    skipped = _find_header(lines, separator or _SEPARATORS, options)
    separator = separator or _sniff(lines[skipped])
    names = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
    require_size(0, len(names))
    with _open(path, encoding) as file:
        frame = pd.read_csv(
            file,
            sep=separator,
            skiprows=skipped,
            names=range(len(names) + 1),  # the spare column takes a trailing separator
            nrows=limits.MAX_ROWS + 2,
            dtype=TEXT,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    frame = frame.set_axis(frame.index + skipped + 1).iloc[1:]
    spare = Cells(f"after {names[-1]}", frame.pop(len(names)))
    remedy = "Put quotes around values that hold the separator."
    spare.require(spare.missing, "lies beyond the header's last column", remedy)
    return frame.set_axis(names, axis="columns"), separator


def _open(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), encoding=encoding)


def _find_header(lines: list[str], separators: str, options: TableOptions) -> int:
    """The line that names most of the wanted columns. What stands above it is a title."""
    if not "".join(lines).strip():
        raise LogError("The file is empty. Give it a header, and one row for each step.")
    parts = (options.episode, options.step, options.observations, options.action, options.reward)
    wanted = {name_key(name) for names in parts for name in as_list(names)}
    rows = [set(map(name_key, re.split(f"[{re.escape(separators)}]", line))) for line in lines]
    return max(range(len(rows)), key=lambda i: (len(rows[i] & wanted), len(rows[i] - {""}) > 1))


def _sniff(line: str) -> str:
    try:
        return csv.Sniffer().sniff(line[:4096], _SEPARATORS).delimiter
    except csv.Error:
        raise LogError(
            f"The header {line[:80].strip()!r} has no comma, semicolon, tab or bar between its "
            "names. Give the character that separates them as separator=..."
        ) from None
