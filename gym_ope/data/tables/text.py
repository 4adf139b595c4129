"""A CSV file or a sheet as a DataFrame of text, whatever stands above its header."""

import csv
import io
import re
import zipfile
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa

from gym_ope.data.tables import options as limits
from gym_ope.data.tables.cells import TEXT, Cells, name_key
from gym_ope.data.tables.options import TableOptions, as_list, require_size
from gym_ope.errors import LogError

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_HEADER_CHARACTERS = 2**20


def read_csv(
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


def read_sheet(path: Path, options: TableOptions) -> pd.DataFrame:
    """A workbook's first sheet, with its own row numbers."""
    frame = pd.read_excel(
        path, header=None, dtype=str, na_filter=False, nrows=limits.MAX_ROWS + 2, engine="openpyxl"
    )
    frame = frame.astype(TEXT).fillna("").set_axis(frame.index + 1)
    skipped = _find_header(frame.iloc[:_HEADER_LINES].to_numpy().tolist(), options)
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
    paid = options.outcome or options.reward
    parts = (options.episode, options.step, options.observations, options.action, paid)
    wanted = {name_key(name) for names in parts for name in as_list(names)}
    rows = [set(map(name_key, line)) for line in lines]
    return max(range(len(rows)), key=lambda i: (len(rows[i] & wanted), len(rows[i] - {""}) > 1))


def _sniff(line: str) -> str:
    try:
        return csv.Sniffer().sniff(line[:4096], _SEPARATORS).delimiter
    except csv.Error:
        raise LogError(
            f"The header {line[:80].strip()!r} has no comma, semicolon, tab or bar between its "
            "names. Give the character that separates them as separator=..."
        ) from None
