"""CSV, Parquet, xlsx and Stata files, as DataFrames for `read_frame`."""

import csv
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gym_ope.data import header
from gym_ope.data.episodes import Episodes
from gym_ope.data.tables import options as limits
from gym_ope.data.tables.cells import Table
from gym_ope.data.tables.numbers import NumberReader
from gym_ope.data.tables.options import TableOptions, keywords, require_size
from gym_ope.data.tables.reading import read_frame
from gym_ope.data.tables.text import read_csv, read_sheet
from gym_ope.errors import LogError

_DAMAGED = (
    *(ValueError, KeyError, OSError, EOFError, SyntaxError, csv.Error, struct.error),
    *(zipfile.BadZipFile, zlib.error, pa.ArrowException),
)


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
        for cells in columns:
            if not cells.missing.all():
                cells.require_present()
                values = numbers.attempt(cells)
                is_text = np.isnan(values).mean() > (0.5 if read else 0)
                codes, texts = cells.distinct
                read.append(texts.to_numpy(object)[codes] if is_text else numbers.read(cells))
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
                return read_sheet(path, options), "."
            case ".dta":
                return _read_stata(path), "."
        frame, separator = read_csv(path, separator, encoding, options)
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
    if _unpacked_size(path) > limits.MAX_FILE_BYTES:
        raise LogError(
            f"The file is larger than {limits.MAX_FILE_BYTES / 2**30:g} GiB. Split it by episode, "
            "and add each piece to one log with gym_ope.data.LogWriter(path).append(data)."
        )


def _unpacked_size(path: Path) -> int:
    """Counting stops once it is past the limit."""
    if path.suffix.lower() in (".zip", ".xlsx"):
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    with pa.input_stream(path) as stream:
        size = stream.size() if stream.seekable() else 0
        while (
            not stream.seekable() and size <= limits.MAX_FILE_BYTES and (part := stream.read(2**24))
        ):
            size += len(part)
    return size


def _read_stata(path: Path) -> pd.DataFrame:
    """A column that labels only some of its numbers, such as 99 for 'refused', is not labels."""
    frame = pd.read_stata(path)
    labelled = frame.select_dtypes("category")
    mixed = [name for name in labelled if "mixed" in labelled[name].cat.categories.inferred_type]
    return frame.astype(dict.fromkeys(mixed, object)).set_axis(frame.index + 1)


def _read_parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        require_size(file.metadata.num_rows, file.metadata.num_columns)
        if header.KEY.encode() in (file.metadata.metadata or {}):
            raise LogError("This is part of a stored log. Open its directory with gym_ope.load.")
    return pd.read_parquet(path)
