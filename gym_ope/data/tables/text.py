"""A CSV file as a DataFrame of text, whatever its separator and whatever stands above it."""

import csv
import io
import re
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
