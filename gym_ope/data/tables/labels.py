"""Number the named values of a column."""

import unicodedata
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gym_ope.batches import Array
from gym_ope.data.tables.cells import FILL_IN, Cells
from gym_ope.data.tables.numbers import NumberReader
from gym_ope.errors import LogError

_SHORTEST_WORD = 3  # in shorter codes, such as the genotypes 'Aa' and 'AA', case may matter


def label_key(label: Any) -> str:
    """What is left of a label without case, padding and a closing period."""
    text = unicodedata.normalize("NFKC", str(label)).replace("\0", " ")
    return " ".join(text.casefold().split()).rstrip(".")


def plain_labels(name: str, labels: Sequence[Any]) -> tuple[Any, ...]:
    """The user's labels as values that JSON can store."""
    if isinstance(labels, str | dict | set):
        raise LogError(f"Give the labels of {name!r} as a list, in the order to number them.")
    values = (label.item() if isinstance(label, np.generic) else label for label in labels)
    plain = tuple(value if isinstance(value, int | float) else str(value) for value in values)
    if not plain or len(set(plain)) < len(plain):
        raise LogError(f"The labels of {name!r} are {list(plain)}. List each label once.")
    return plain


def infer_labels(cells: Cells) -> tuple[Any, ...]:
    """The labels in alphabetical order, each in its most common spelling."""
    cells.require_present(
        f"Fill it in, or list it in categories={{{cells.name!r}: [...]}} if it is a label."
    )
    codes, texts = cells.distinct
    spellings = [unicodedata.normalize("NFC", text).rstrip("\0") for text in texts]
    keys = [label_key(text) for text in spellings]
    if set(keys) <= {"true", "false"}:
        return False, True
    ranked = sorted(zip(keys, np.bincount(codes).tolist(), spellings, strict=True))
    commonest = {key: spelling for key, _, spelling in ranked}
    clear = [
        len(key) >= _SHORTEST_WORD or key == "no" or commonest[key] == spelling
        for key, spelling in zip(keys, spellings, strict=True)
    ]
    cells.require(
        np.array(clear)[codes],
        lambda row: f"{cells.shown(row)} may or may not mean {commonest[keys[codes[row]]]!r}",
        f"List one of them, or both if they differ, in categories={{{cells.name!r}: [...]}}.",
    )
    return tuple(commonest.values())


def find_labels(values: Sequence[Any], labels: Sequence[Any]) -> Array:
    """Each value's position among `labels`, matched exactly or else by key; -1 for none."""
    exact = {label: position for position, label in enumerate(labels)}
    loose: dict[str, int] = {}
    for position, label in enumerate(labels):
        key = label_key(label)
        loose[key] = -1 if key in loose else position
    found = [exact[v] if v in exact else loose.get(label_key(v), -1) for v in values]
    return np.array(found, np.int64)


def encode(cells: Cells, labels: Sequence[Any], numbers: NumberReader) -> Array:
    codes, texts = cells.distinct
    positions = find_labels(texts.tolist(), labels)[codes]
    if (positions < 0).any() and any(isinstance(label, Real) for label in labels):
        codes, values = pd.factorize(numbers.attempt(cells), use_na_sentinel=False)
        by_value = np.where(np.isnan(values), -1, find_labels(values.tolist(), labels))
        positions = np.where(positions < 0, by_value[codes], positions)
    cells.require((positions >= 0) | ~cells.missing, cells.describe_missing, FILL_IN)
    cells.require(
        positions >= 0,
        f"is not among the labels {list(labels[:20])}",
        "Correct it, or add it to the labels.",
    )
    return np.asarray(positions)
