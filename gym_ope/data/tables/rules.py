"""Policies written in a table's own column names and labels."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from gym_ope.batches import Array, Batch, count_rows, leaf_spaces, leaves, stack
from gym_ope.data.episodes import Episodes
from gym_ope.data.layout import Column, Layout, pack, unpack
from gym_ope.data.tables.parsing import find_labels
from gym_ope.data.tables.writing import table_layout
from gym_ope.errors import PolicyError


def policy_from_rows(data: Episodes, rule: Callable[..., Any]) -> Callable[..., Array]:
    return (_TimedRule if _reads_step(rule) else _Rule)(data, rule, table_layout(data))


def _reads_step(rule: Callable[..., Any]) -> bool:
    return "step" in inspect.signature(rule, annotation_format=Format.FORWARDREF).parameters


class Translator:
    """Calls a rule on one observation or on a batch. It keeps no reference to the log."""

    batched = True

    def __init__(self, data: Episodes, rule: Callable[..., Any], layout: Layout) -> None:
        self.rule, self.layout, self.uses_step = rule, layout, _reads_step(rule)
        self.observation_space, self.action_space = data.observation_space, data.action_space
        self.__name__ = getattr(rule, "__name__", "rule")

    def rows(self, observations: Batch) -> pd.DataFrame:
        return pd.DataFrame(unpack(observations, self.layout.observations, self.observation_space))

    def ask(self, rows: pd.DataFrame, **extra: Array) -> Any:
        try:
            return self.rule(rows, **extra)
        except KeyError as error:
            raise PolicyError(
                f"The rule asked for {error}, and its rows have the columns {list(rows)}. They are "
                "named as they were when the table was read."
            ) from error

    def _decide(self, observations: Batch, **extra: Any) -> Array:
        space = self.observation_space
        single = np.ndim(leaves(observations)[0]) == len(leaf_spaces(space)[0].shape or ())
        batch = stack([observations], space) if single else observations
        rows, count = self.rows(batch), count_rows(batch)
        answer = self.ask(rows, **{k: np.broadcast_to(v, count) for k, v in extra.items()})
        result = self.interpret(answer, count)
        return np.asarray(result[0] if single else result)

    def interpret(self, answer: Any, count: int) -> Array:
        names = [column.name for column in self.layout.actions]
        if isinstance(answer, Mapping | pd.DataFrame):
            if set(answer) == set(names):
                return self._actions([answer[name] for name in names], count)
            return self._probabilities(answer, count)
        if len(names) == 1:
            return self._actions([answer], count)
        if np.shape(answer) == (count, len(names)):
            return self._actions(list(np.asarray(answer).T), count)
        raise PolicyError(f"The action has several columns. Return a dict with the keys {names}.")

    def _actions(self, answers: list[Any], count: int) -> Array:
        columns, space = self.layout.actions, self.action_space
        values = {
            column.name: _encode(column, _each_row(answer, count))
            for column, answer in zip(columns, answers, strict=True)
        }
        actions = np.asarray(pack(values, columns, space))
        if isinstance(space, spaces.Box):
            return actions.astype(space.dtype)
        for action in np.unique(actions, axis=0):
            if (action % 1).any() or not space.contains(action.astype(space.dtype)):
                raise PolicyError(
                    f"The rule chose {action}, which is not in {space}. "
                    "Choose one of those actions, or read the table with a wider action_space."
                )
        return actions.astype(space.dtype)

    def _probabilities(self, answer: Any, count: int) -> Array:
        space, columns = self.action_space, self.layout.actions
        choices = [key if isinstance(key, tuple) else (key,) for key in answer]
        if not isinstance(space, spaces.Discrete) or {*map(len, choices)} != {len(columns)}:
            raise PolicyError(
                f"The rule returned the keys {list(answer)}. Return the action columns "
                f"{[column.name for column in columns]} or, for Discrete actions, a probability "
                "for each action (a tuple, where there are several columns)."
            )
        parts = [np.array(part, dtype=object) for part in zip(*choices, strict=True)]
        table = np.zeros((count, int(space.n)))
        for key, action in zip(answer, self._actions(parts, len(choices)), strict=True):
            table[:, action - space.start] += _each_row(answer[key], count).astype(np.float64)
        return table


class _Rule(Translator):
    def __call__(self, observations: Batch) -> Array:
        return self._decide(observations)


class _TimedRule(Translator):
    def __call__(self, observations: Batch, step: Any) -> Array:
        return self._decide(observations, step=step)


def in_row_order(answer: Any, count: int, error: type[Exception]) -> Any:
    """What a function returned for the rows 0, 1, ... pandas objects are matched by their index."""
    if not isinstance(answer, pd.Series | pd.DataFrame) or len(answer) != count:
        return answer
    rows = pd.RangeIndex(count)
    if not rows.isin(answer.index).all():
        raise error(
            f"The function returned a {type(answer).__name__} whose index is not that of its rows, "
            "so its values cannot be matched to them. Keep the index, as `map` and `transform` "
            "do, or return `.to_numpy()` if the values are in the rows' order."
        )
    return answer.reindex(rows)


def _each_row(answer: Any, count: int) -> Array:
    """One value for each row."""
    values = np.asarray(in_row_order(answer, count, PolicyError))
    if values.shape not in ((), (count,), (count, 1)):
        raise PolicyError(
            f"The rule returned shape {values.shape} for {count} rows. Return one value for each "
            "row, or a dict from actions to their probabilities."
        )
    return np.broadcast_to(values.ravel(), count)


def _encode(column: Column, values: Array) -> Array:
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if column.labels:
        numbers = find_labels(distinct.tolist(), column.labels)
        good, remedy = numbers >= 0, f"one of {list(column.labels)}"
    else:
        numbers = np.asarray(pd.to_numeric(distinct, errors="coerce"), np.float64)
        good, remedy = np.isfinite(numbers), "a number"
    if not good.all():
        bad = distinct.tolist()[int(np.argmin(good))]
        raise PolicyError(f"The rule chose {bad!r} for {column.name!r}. Return {remedy}.")
    return np.asarray(numbers[codes])
