"""Stata files, whose columns hold numbers with labels for some or all of them."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from gym_ope.data.tables.columns import as_list, is_listed
from gym_ope.data.tables.options import TableOptions
from gym_ope.data.tables.parsing import FLAGS
from gym_ope.errors import LogError

_LARGEST_CODE = 1000
_NO_ANSWER = re.compile(
    r"(?i)refus|declin|unknown|missing|lost|n[o'\u2019]t (know|appl|avail|ask|record|measur|done)"
    r"|no (answer|data|response)|^n/?a$"
)
_SPARE_CODE = re.compile(r"-\d+|9+[5-9]?|77+|88+")  # by custom, for no answer


def read_stata(path: Path, options: TableOptions) -> pd.DataFrame:
    with pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
        frame, label_sets = reader.read(), reader.value_labels()
        # pandas has no public name for each column's set, and itself refuses a repeated label.
        chosen = dict(zip(frame, reader._lbllist, strict=True))
    for name, *twins in _with_next_observations(list(frame), options):
        if (labels := label_sets.get(chosen[name])) and frame[name].dtype.kind in "iuf":
            pooled = pd.concat({each: frame[each] for each in (name, *twins)}).rename(name)
            cells = _labelled(pooled, labels, options)
            frame = frame.assign(**{each: cells[each] for each in (name, *twins)})
    return frame.set_axis(frame.index + 1)


def _with_next_observations(names: list[str], options: TableOptions) -> list[list[str]]:
    """Each column, and with an observation its next one, since they must be numbered alike."""
    observed = [
        name for stem in as_list(options.observations) for name in names if is_listed(name, stem)
    ]
    stems = as_list(options.next_observations) or [f"next_{name}" for name in observed]
    later = [name for stem in stems for name in names if is_listed(name, stem)]
    pairs = (
        list(map(list, zip(observed, later, strict=True))) if len(observed) == len(later) else []
    )
    return pairs + [[name] for name in names if not any(name in pair for pair in pairs)]


def _labelled(values: pd.Series, labels: Mapping[int, str], options: TableOptions) -> pd.Series:
    """Labels for a column of names, whose every value has one, and otherwise its numbers."""
    name, used = str(values.name), sorted(values.dropna().unique().tolist())
    labels = {code: label.strip() for code, label in labels.items() if label.strip()}
    words = {code: labels[code] for code in used if code in labels}
    is_feature = is_listed(name, [*as_list(options.observations), *as_list(options.action)])
    is_name = is_listed(name, [*as_list(options.episode), *as_list(options.cluster)])
    infos = options.infos.values() if isinstance(options.infos, Mapping) else [options.infos]
    is_info = any(is_listed(name, names) for names in infos)
    is_amount = is_listed(name, [x for x in (options.step, options.reward, options.outcome) if x])
    if not used or len(words) < len(used) or is_listed(name, options.continuous):
        return values if is_name else _numbers(values, words, used)
    if is_feature and not is_amount:
        return _at_own_numbers(values, labels, options)
    if is_name or (is_info and not is_amount):
        return values.map(_distinct(words))
    if all(word.lower() in FLAGS for word in words.values()):  # as where 1 is yes and 2 is no
        return values.map({code: int(FLAGS[word.lower()]) for code, word in words.items()})
    return _numbers(values, words, used)


def _numbers(values: pd.Series, words: Mapping[int, str], used: list[float]) -> pd.Series:
    """A code for no answer, such as 99 for 'refused', keeps its label, to pass for no amount."""

    def is_spare(code: float) -> bool:
        is_apart = not {code - 1, code + 1, -code} & (set(used) - {code})
        return is_apart and bool(_SPARE_CODE.fullmatch(f"{code:.0f}"))

    spare = {
        code: word for code, word in words.items() if _NO_ANSWER.search(word) or is_spare(code)
    }
    return values.astype(object).replace(spare) if spare else values


def _at_own_numbers(
    values: pd.Series, labels: Mapping[int, str], options: TableOptions
) -> pd.Series:
    """Each label's position is its code, so that policies and rules mean the same by it."""
    name, low, high = str(values.name), values.min(), int(values.max())
    if low >= 0 and high <= _LARGEST_CODE:
        names = _distinct({code: labels.get(code, str(code)) for code in range(high + 1)})
    elif is_listed(name, [*as_list(options.categorical), *options.categories]):
        names = _distinct({code: labels[code] for code in sorted(values.dropna().unique())})
    else:
        raise LogError(
            f"Column {name!r} labels the codes {low:g} to {high:g}, and labels keep their codes "
            f"only from 0 to {_LARGEST_CODE:,}. Give categorical=[{name!r}] to number them from 0, "
            f"or continuous=[{name!r}] to read the numbers."
        )
    return values.map(names).astype(pd.CategoricalDtype(list(names.values())))


def _distinct(words: Mapping[int, str]) -> dict[int, str]:
    counts = Counter(words.values())
    return {
        code: f"{word} ({code:.0f})" if counts[word] > 1 else word for code, word in words.items()
    }
