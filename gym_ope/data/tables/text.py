"""A CSV file as a DataFrame of text, whatever its separator and whatever stands above it."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from gym_ope.data.tables import options as limits
from gym_ope.data.tables.cells import TEXT, Cells, name_key
from gym_ope.data.tables.options import TableOptions, as_list, require_size
from gym_ope.errors import LogError

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_BLOCK_CHARACTERS = 2**20


@dataclass(frozen=True)
class _Shape:
    separator: str
    skipped: int  # the lines above the header
    width: int


def read_csv(
    path: Path, separator: str | None, encoding: str, options: TableOptions
) -> tuple[pd.DataFrame, str]:
    """The cells, with rows numbered as a spreadsheet numbers them, and the separator."""
    if separator is not None and len(separator) != 1:
        raise LogError(f"separator={separator!r} is not one character. Give one, such as ';'.")
    with _open(path, encoding) as file:
        lines = list(islice(io.StringIO(file.read(_BLOCK_CHARACTERS)), _HEADER_LINES))
    skipped = _find_header(lines, separator or _SEPARATORS, options)
    separator = separator or _sniff(lines[skipped])
    names = next(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True))
    require_size(0, len(names))
    shape = _Shape(separator, skipped, len(names))
    frame = _read_regular(path, encoding, shape) if separator in _SEPARATORS else None
    frame = _read_ragged(path, encoding, shape) if frame is None else frame
    frame = frame.set_axis(frame.index + skipped + 1).iloc[1:]
    if len(names) in frame:
        spare = Cells(f"after {names[-1]}", frame.pop(len(names)))
        remedy = "Put quotes around values that hold the separator."
        spare.require(spare.missing, "lies beyond the header's last column", remedy)
    return frame.set_axis(names, axis="columns"), separator


def _read_regular(path: Path, encoding: str, shape: _Shape) -> pd.DataFrame | None:
    """Arrow is several times as quick as pandas on text, but only for rows of one width."""
    content, names = _tidy_content(path, encoding), list(map(str, range(shape.width)))
    if content is None:
        return None
    try:
        columns = pyarrow.csv.read_csv(
            content,
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=shape.skipped, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=shape.separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        ).columns
    except pa.ArrowInvalid:
        return None
    if columns[-1][-1].as_py().endswith("\n"):  # Arrow overlooks a quote that is never closed
        return None
    return pd.DataFrame({i: pd.array(c, dtype=TEXT) for i, c in enumerate(columns)}, copy=False)


def _tidy_content(path: Path, encoding: str) -> Any:
    """Whole lines of UTF-8. None past the limits, or if a quote follows a space: Arrow keeps it."""
    sink, n_lines = pa.BufferOutputStream(), 0
    with _open(path, encoding) as file:
        while text := file.read(_BLOCK_CHARACTERS) + file.readline():
            sink.write((text if text[-1] == "\n" else f"{text}\n").encode())
            n_lines += text.count("\n")
            is_padded = '"' in text and ' "' in text
            if is_padded or n_lines > limits.MAX_ROWS or sink.tell() > limits.MAX_FILE_BYTES:
                return None
    return sink.getvalue()


def _read_ragged(path: Path, encoding: str, shape: _Shape) -> pd.DataFrame:
    with _open(path, encoding) as file:
        return pd.read_csv(
            file,
            sep=shape.separator,
            skiprows=shape.skipped,
            names=range(shape.width + 1),  # the spare column takes a trailing separator
            nrows=limits.MAX_ROWS + 2,
            dtype=TEXT,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )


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
