"""CSV and Parquet files, as DataFrames for `read_frame`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gym_ope.data import header
from gym_ope.data.dataset import Dataset, PathName
from gym_ope.data.tables import options as limits
from gym_ope.data.tables.options import TableOptions, keywords, require_size
from gym_ope.data.tables.reading import read_frame
from gym_ope.data.tables.text import read_csv
from gym_ope.errors import LogError


def read_file(
    name: PathName, separator: str | None, encoding: str, options: Mapping[str, Any]
) -> Dataset:
    path = Path(name)
    try:
        _require_table_file(path)
        if path.suffix.lower() in (".parquet", ".pq"):
            return read_frame(_read_parquet(path), options)
        frame, separator = read_csv(path, separator, encoding, TableOptions(**keywords(options)))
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
