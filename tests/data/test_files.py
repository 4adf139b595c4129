import gzip
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_ope import Dataset, LogError
from gym_ope.data import LogWriter
from gym_ope.data.tables import columns, files
from tests.data.clinic import CSV, OPTIONS, read, read_text
from tests.data.logs import assert_same, random_log

SEMICOLONS = CSV.replace(",", ";")
HEADER, BODY = CSV.split("\n", 1)


def dated(pattern):
    return re.sub(r"2024-\S+ [\d:]+", lambda m: pd.Timestamp(m[0]).strftime(pattern), CSV)


SAME = {
    "semicolons": SEMICOLONS,
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "spaces": CSV.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CSV),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CSV),
    "thousands commas": CSV.replace("1091.5", '"1,091.5"'),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1091", "1.091"),
    "minus sign": CSV.replace(",-1", ",\u22121"),
    "empty rows": "\n" + CSV.replace("\n7,", "\n\n  \n,,,,,\n7,") + ",,,,,\n\n",
    "title": "Ward report, March; all patients\nExported by: J. O'Neil\n\n" + CSV,
    "separator line": "sep=;\n" + SEMICOLONS,
    "trailing separators": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "header words": HEADER.replace("_", " ").upper() + "\n" + BODY,
    "label case": CSV.replace("icu", "ICU", 1).replace("insulin", " Insulin", 1),
    "padded label": CSV.replace("insulin", "insulin\0", 1),
    "padded id": CSV.replace("007,", "007\0,", 1),
    "quotes after spaces": re.sub(r",([^,\n]+)", r', "\1"', CSV),
    "no last line end": CSV.rstrip(),
    "a note of two lines": HEADER + ",note\n" + BODY.replace("\n", ',"seen,\nwell"\n'),
    "day first": dated("%d.%m.%Y %H:%M"),
    "month first": dated("%m/%d/%Y %I:%M %p"),
    "month names": dated("%d %b %Y %H:%M"),
    "offsets": CSV.replace("2024-01-05 10:00", "2024-01-25T11:00+02:00").replace(":00,g", ":00Z,g"),
}


def test_a_clean_file(tmp_path):
    data = read_text(tmp_path, CSV)
    assert data.episode_ids.tolist() == ["007", "7", "012"]
    assert data.observations["heart_rate"].tolist() == [1091.5, 82.25, 101, 88, 70.5]
    assert data.observations["ward"].tolist() == [1, 0, 1, 1, 0]
    assert data.actions.tolist() == [1, 0, 2, 1, 0]
    assert data.returns().tolist() == [1.5, -1, 0.5]


@pytest.mark.parametrize("variant", SAME)
def test_a_file_as_people_save_it_gives_the_same_log(tmp_path, variant):
    other = ["times"] if variant == "offsets" else []
    assert_same(read_text(tmp_path, SAME[variant]), read_text(tmp_path, CSV), ignore=other)


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (dated("%d/%m/%y"), "Row 2, column 'visit': .*two-digit year", {"dayfirst": True}),
        (dated("%y-%m-%d"), "two-digit year", {"date_format": "%y-%m-%d"}),
        (
            dated("%d/%m/%Y").replace("14/", "12/").replace("25/", "11/"),
            "Row 2, column 'visit': '01/03/2024' could have the day or the month first",
            {"dayfirst": True},
        ),
        (CSV.encode("utf-16"), "not utf-8-sig text.*encoding=", {"encoding": "utf-16"}),
        (CSV.replace(",", "~"), "separator=", {"separator": "~"}),
    ],
)
def test_an_ambiguous_file_names_the_keyword_that_settles_it(tmp_path, text, message, remedy):
    with pytest.raises(LogError, match=message):
        read_text(tmp_path, text)
    assert_same(read_text(tmp_path, text, **remedy), read_text(tmp_path, CSV), ignore=["times"])


def test_a_mark_that_might_group_thousands_is_never_guessed(tmp_path):
    text = "patient_id;visit;ward;heart_rate;drug;outcome\n1;0;icu;{};none;1.250\n"
    with pytest.raises(LogError, match=r"Row 2, column 'outcome': .* 1.25 or 1250.*decimal="):
        read_text(tmp_path, text.format(80))
    assert read_text(tmp_path, text.format(80), decimal=",").rewards == [1250]
    assert read_text(tmp_path, text.format("80,5")).rewards == [1250]
    assert read_text(tmp_path, text.format("80.5")).rewards == [1.25]
    assert read_text(tmp_path, text.format(80).replace(";", ",")).rewards == [1.25]


@pytest.mark.parametrize(
    ("late", "expected"), [("0.5", [1.25, 0.5]), ("0,5", [1250, 0.5]), ("1.250,5", [1250, 1250.5])]
)
def test_a_late_cell_settles_the_mark_of_a_long_column(tmp_path, late, expected):
    rows = [f"{patient};0;icu;80;none;1.250" for patient in range(200)]
    text = "\n".join([HEADER.replace(",", ";"), *rows, f"200;0;icu;80;none;{late}"])
    assert read_text(tmp_path, text).rewards[-2:].tolist() == expected


def test_a_file_past_the_header_search_reads_as_its_dataframe_does(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_HEADER_CHARACTERS", 1000)
    table = random_log([30] * 10, "box").to_dataframe()
    table.attrs = {}
    table.to_csv(tmp_path / "log.csv", index=False)
    expected = Dataset.from_dataframe(pd.read_csv(tmp_path / "log.csv", dtype=object))
    assert_same(Dataset.from_table(tmp_path / "log.csv"), expected)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=5, max_size=5))
def test_numbers_in_text_are_read_exactly(values):
    texts = [repr(value) for value in values]
    assert read({"reward": texts}).rewards.tolist() == values
    commas = [text.replace(".", ",") for text in texts]
    assert read({"reward": commas}, decimal=",").rewards.tolist() == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CSV.replace("insulin", "", 1), "Row 5, column 'drug': .* missing"),
        (CSV.replace("\n7,", "\n\n7,").replace("101.0", "#DIV/0!"), "Row 5, .*not a number"),
        (CSV.replace("82.25", '"82,25"'), "Row 3, column 'heart_rate': '82,25' is not a number"),
        (CSV.replace("82.25", "82,25"), "Row 3, .*beyond the header's last column"),
        (CSV.replace("82.25", "8,2,25"), "cannot be read as a table.*line 3"),
        (CSV.replace(",saline,-1", ""), "Row 4, column 'drug': the value is missing"),
        (CSV.replace("2024-02-02", "2024-02-31"), "Row 4, column 'visit': .*not a step number"),
        (CSV.replace("2024-02-02 ", ""), "Row 4, column 'visit': '08:00' is not"),
        (dated("%d/%m/%Y").replace("25/01", "01/25"), "Row 5, .*month first, but '14/03/2024'"),
        (CSV + "Total,,,,,1\n", "Row 7 is a totals row"),
        (CSV.replace("ward", "drug"), "no column 'ward'"),
        (HEADER + ",drug\n" + BODY, "2 columns named 'drug'"),
        (CSV.replace("none,0\n", 'none,"0\n').replace('"', "", 1), "cannot be read as a table"),
        (CSV[:-2] + '"0', "cannot be read as a table"),
        (CSV.replace("1.5\n", "inf\n"), "Row 3, column 'outcome': 'inf' is not a finite number"),
        (CSV.replace("1.5\n", "1e999\n"), "Row 3, column 'outcome': .* not a finite number"),
        (CSV.replace("1.5\n", "nan\n"), "Row 3, column 'outcome': .* missing"),
        (HEADER, "table is empty"),
        ("\n", "file is empty"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(tmp_path, text, message):
    with pytest.raises(LogError, match=f"clinic.csv.*{message}"):
        read_text(tmp_path, text)


def test_compressed_and_parquet_files(tmp_path):
    clean = read_text(tmp_path, CSV)
    (tmp_path / "clinic.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert_same(Dataset.from_table(tmp_path / "clinic.csv.gz", **OPTIONS), clean)
    table = pd.read_csv(tmp_path / "clinic.csv", dtype={"patient_id": str}, parse_dates=["visit"])
    table.to_parquet(tmp_path / "clinic.PARQUET")
    assert_same(Dataset.from_table(str(tmp_path / "clinic.PARQUET"), **OPTIONS), clean)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return path


def test_a_zipped_csv(tmp_path):
    path = zipped(tmp_path / "a.zip", {"a.csv": SAME["title"], "__MACOSX/._a.csv": "x"})
    assert_same(Dataset.from_table(path, **OPTIONS), read_text(tmp_path, CSV))
    with pytest.raises(LogError, match="holds 2 files"):
        Dataset.from_table(zipped(path, {"a.csv": CSV, "b.csv": CSV}), **OPTIONS)


def test_a_sheet_under_a_title_keeps_its_row_numbers(tmp_path):
    clean = read_text(tmp_path, CSV.replace("82.25", ""))
    table = pd.read_csv(tmp_path / "clinic.csv", dtype={"patient_id": str}, parse_dates=["visit"])
    path = tmp_path / "clinic.xlsx"
    table.to_excel(path, index=False, startrow=3, startcol=1)
    book = openpyxl.load_workbook(path)
    book.active["A2"] = "Ward report"
    book.save(path)
    assert_same(Dataset.from_table(path, **OPTIONS), clean)
    book.active["F6"] = None
    book.save(path)
    with pytest.raises(LogError, match=r"clinic.xlsx: Row 6, column 'drug': the value is missing"):
        Dataset.from_table(path, **OPTIONS)


def test_stata_values_take_their_labels(tmp_path):
    clean, path = read_text(tmp_path, CSV.replace("82.25", "")), tmp_path / "clinic.dta"
    table = pd.read_csv(tmp_path / "clinic.csv", dtype={"patient_id": str}, parse_dates=["visit"])
    table["ward"] = (table["ward"] == "icu") * 1
    labels = {"ward": {0: "general", 1: "icu"}}
    table.to_stata(path, value_labels=labels)
    assert_same(Dataset.from_table(path, **OPTIONS), clean)
    table.to_stata(path, value_labels=labels | {"heart_rate": {101: "refused"}})
    with pytest.raises(LogError, match="Row 3, column 'heart_rate': 'refused' is not a number"):
        Dataset.from_table(path, **OPTIONS)


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20_000)
    text = CSV + "\n" * 30_000
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    zipped(tmp_path / "a.zip", {"a.csv": text})
    pd.DataFrame({"note": ["x" * 30_000]}).to_excel(tmp_path / "a.xlsx")
    for path in (tmp_path / name for name in ("a.csv.gz", "a.zip", "a.xlsx")):
        assert path.stat().st_size < files.MAX_FILE_BYTES
        with pytest.raises(LogError, match="larger than"):
            Dataset.from_table(path, **OPTIONS)


def test_an_exported_csv_reads_back_with_no_keywords(tmp_path):
    data = random_log([2] * 12, masks=np.ones((24, 3)))
    data.to_dataframe().to_csv(tmp_path / "log.csv")
    inferred = ["episode_ids", "observation_space", "layout"]
    assert_same(Dataset.from_table(tmp_path / "log.csv"), data, ignore=inferred)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.csv", "no such file"), (".", "gym_ope.load"), ("b.xls", "workbook")]
    + [(f"b.{suffix}", "whole") for suffix in ("pq", "xlsx", "zip", "dta", "csv.gz")],
)
def test_what_is_not_a_table_is_explained(tmp_path, name, message):
    if name.startswith("b"):
        (tmp_path / name).write_text("PK")
    with pytest.raises(LogError, match=message):
        Dataset.from_table(tmp_path / name)


def test_part_of_a_stored_log_is_not_taken_for_a_table(tmp_path):
    with pytest.raises(LogError, match=r"gym_ope\.load"):
        Dataset.from_table(LogWriter(tmp_path).append(random_log()))


def test_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)  # sparse, so it takes no room
    with pytest.raises(LogError, match="larger than 4 GiB"):
        Dataset.from_table(tmp_path / "huge.csv")
    pd.DataFrame({"reward": range(5)}).to_parquet(tmp_path / "long.parquet")
    monkeypatch.setattr(columns, "MAX_ROWS", 4)
    with pytest.raises(LogError, match="more than 4 rows"):
        Dataset.from_table(tmp_path / "long.parquet")
    with pytest.raises(LogError, match="more than 4 rows"):
        read_text(tmp_path, CSV)
