"""How a model replays held-out episodes, column by column and in the log's own units."""

import numpy as np
from gymnasium.spaces import Box

from gym_ope.batches import Array, leaf_spaces, some_rows
from gym_ope.data import Dataset
from gym_ope.dynamics.model import Outcome
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import open_loop, stretches
from gym_ope.nuisance.columns import named_observations

REWARD = "reward"
_EPISODES, _STEPS = 200, 100
_MOST_COLUMNS, _MOST_PRINTED = 128, 30


class Replays:
    """Each episode goes to a member that has not seen it, which takes the logged actions.

    Attributes:
        errors: For each column: the error a step ahead, that `n_steps` ahead, and that of always
            guessing its usual value. They are root mean squares, or for a category shares wrong.
        real, replayed: For each column of numbers, (episodes, steps) values from the start, with
            NaN after an episode's end. Here the model draws its noise.
    """

    def __init__(self, logged: Transitions) -> None:
        data, rng = logged.log.data, logged.log.rng("replays")
        by_step = stretches(logged)
        by_step = [rows for rows in by_step if 4 * len(rows) >= len(by_step[0])]
        first, *later = _paired(logged, by_step, None)
        self.n_steps, self.errors = len(by_step), dict[str, tuple[float, ...]]()
        self.categories = [name for name, (real, _) in first.items() if real.dtype.kind != "f"]
        for name, (real, guesses) in first.items():
            values, counts = np.unique(real, return_counts=True)
            usual = values[counts.argmax()] if name in self.categories else real.mean()
            pairs = (real, guesses), [first, *later][-1][name], (real, usual)
            self.errors[name] = tuple(_error(*pair) for pair in pairs)
        starts = data.offsets[some_rows(len(data), _EPISODES, rng)]
        drawn = _paired(logged, stretches(logged, starts, _STEPS) or by_step, rng)
        numbers = [name for name in first if name not in self.categories]
        self.real, self.replayed = (
            {name: _padded([step[name][side] for step in drawn]) for name in numbers}
            for side in (0, 1)
        )

    def worst_first(self) -> list[str]:
        """The columns, by how much of their spread is error `n_steps` ahead."""
        return sorted(self.errors, key=lambda x: -self.errors[x][1] / (self.errors[x][2] or np.inf))

    def worst_numbers(self) -> list[str]:
        """The same for the observed numbers, and then the reward."""
        return [
            *(name for name in self.worst_first() if name in self.real and name != REWARD),
            REWARD,
        ]

    def table(self) -> list[str]:
        shown = {REWARD, *self.worst_first()[:_MOST_PRINTED]}
        rows = [["held-out error", "1 step ahead", f"{self.n_steps} steps ahead", "no model"]]
        for name, errors in self.errors.items():
            style = "{:.1%} wrong" if name in self.categories else "{:.3g}"
            rows += [[name, *map(style.format, errors)]] * (name in shown)
        columns = [
            column for k, column in enumerate(zip(*rows, strict=True)) if k != 2 or self.n_steps > 1
        ]
        padded = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
        lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
        left_out = len(self.errors) - len(shown)
        return lines + [f"and {left_out:,} columns that it replays better"] * bool(left_out)


def _paired(
    logged: Transitions, by_step: list[Array], rng: np.random.Generator | None
) -> list[dict[str, tuple[Array, Array]]]:
    """For each step and column, the real values and the model's."""
    steps = []
    for rows, _, outcome in open_loop(logged, by_step, rng):
        real, guesses = (_columns(logged.log.data, x) for x in (logged.outcomes(rows), outcome))
        names = [REWARD] if logged.log.is_one_step or len(real) > _MOST_COLUMNS else real
        steps.append({name: (real[name], guesses[name]) for name in names})
    return steps


def _columns(data: Dataset, outcome: Outcome) -> dict[str, Array]:
    """Numbers as floats, and categories as they are."""
    columns = named_observations(data, outcome.observations)
    if all(isinstance(leaf, Box) for leaf in leaf_spaces(data.observation_space)):
        columns = {k: x.astype(float) if x.dtype.kind in "iu" else x for k, x in columns.items()}
    return {**columns, REWARD: outcome.rewards}


def _error(real: Array, guesses: Array) -> float:
    if real.dtype.kind != "f":
        return float(np.mean(real != guesses))
    return float(np.sqrt(np.mean(np.square(real - guesses, dtype=float))))


def _padded(by_step: list[Array]) -> Array:
    table = np.full((len(by_step[0]), len(by_step)), np.nan)
    for step, values in enumerate(by_step):
        table[: len(values), step] = values
    return table
