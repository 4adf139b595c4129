"""A small clinic table, as a DataFrame and as a file."""

import pandas as pd

from gym_ope import Dataset

CSV = """\
patient_id,visit,ward,heart_rate,drug,outcome
007,2024-03-01 08:00,icu,1091.5,none,0
007,2024-03-14 09:30,general,82.25,insulin,1.5
7,2024-02-02 08:00,icu,101.0,saline,-1
012,2024-01-25 10:00,general,70.5,insulin,0.5
012,2024-01-05 10:00,icu,88.0,none,0
"""
OPTIONS = {
    "episode": "patient_id",
    "step": "visit",
    "observations": ["ward", "heart_rate"],
    "action": "drug",
    "reward": "outcome",
}


def frame(**changes):
    """Two episodes, of three steps and of two, under the default column names."""
    columns = {
        "episode": ["a", "a", "a", "b", "b"],
        "step": [0, 1, 2, 0, 1],
        "observation": [0, 1, 4, 0, 2],
        "action": [1, 0, 1, 1, 0],
        "reward": [0.0, 1.0, 2.0, 3.0, 4.0],
        **changes,
    }
    return pd.DataFrame({name: values for name, values in columns.items() if values is not None})


def read(columns=None, **options):
    return Dataset.from_dataframe(frame(**(columns or {})), **options)


def study(**options):
    """A log with gaps, dates and sites, in which 'b' is cut off and 'c' has no outcome."""
    columns = {
        "episode": list("aaabbc"),
        "step": pd.to_datetime([f"2024-03-0{day}" for day in (1, 2, 3, 5, 6, 2)]),
        "site": ["north"] * 3 + ["south-west"] * 2 + ["north"],
        "pulse": [80.5, None, None, None, 70, 101],
        "action": ["none", "A", "A", "none", "A", "A"],
        "terminated": [0, 0, 1, 0, 0, 1],
        "survived": ["yes"] * 3 + [None] * 3,
    }
    named = {"observations": ["site", "pulse"], "cluster": "site", "outcome": "survived"}
    return Dataset.from_dataframe(pd.DataFrame(columns), **named | options)


def read_text(folder, text, **options):
    path = folder / "clinic.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Dataset.from_table(path, **{**OPTIONS, **options})
