"""The gridworld on which shaping control variates were demonstrated."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv
from gym_ope.envs.tabular import FiniteSimulator, Tables

MAX_CELLS = 100_000
GOAL_REWARD = 50.0
_MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
_COLOURS = {".": drawing.WHITE, "X": drawing.RED, "G": drawing.GREEN, "A": drawing.BLUE}


class Grid(FiniteSimulator):
    """Walk from the bottom left cell to the bottom right one, which pays 50 and terminates.

    The observation is `row * columns + column`, with row 0 at the top. Actions are 0 up, 1 right,
    2 down and 3 left; a move into a wall stays put. With probability `slip` the action is replaced
    by a uniformly random one. A step that ends in a pit pays `pit_reward` and the episode goes on.
    Any other step pays 1 with probability `reward_density`. `pits` lists (row, column) cells and
    defaults to those between the start and the goal.

    >>> env = GridEnv(slip=0.0, render_mode="ansi")
    >>> env.reset(seed=0)
    (8, {})
    >>> env.render().splitlines()
    ['....', '....', 'AXXG']
    """

    def __init__(
        self,
        *,
        size: tuple[int, int] = (3, 4),
        pits: Iterable[tuple[int, int]] | None = None,
        slip: float = 0.1,
        reward_density: float = 0.0,
        pit_reward: float = 0.0,
    ) -> None:
        self.size = rows, columns = _check_size(size)
        self._start, self._goal = (rows - 1) * columns, rows * columns - 1
        self._is_pit = np.zeros(rows * columns, bool)
        between = range(self._start + 1, self._goal)
        self._is_pit[between if pits is None else self._pit_cells(pits)] = True
        row, column = np.divmod(np.arange(rows * columns)[:, None], columns)
        moved = row + _MOVES[:, 0], column + _MOVES[:, 1]
        self._neighbours = np.ravel_multi_index(moved, self.size, mode="clip")
        super().__init__(
            self._build_tables(
                checks.number("slip", slip, 0, 1),
                checks.number("reward_density", reward_density, 0, 1),
                checks.number("pit_reward", pit_reward),
            )
        )

    def reference_policies(self) -> Policies:
        """`safe`, the shortest path among those that enter the fewest pits, and `uniform`."""
        from scipy.sparse import csgraph, csr_array

        n_listed = len(self._is_pit)
        costs = np.where(self._is_pit[self._neighbours], float(n_listed), 1.0)
        origins = np.arange(n_listed).repeat(len(_MOVES))
        backwards = csr_array((costs.ravel(), (self._neighbours.ravel(), origins)))
        remaining = csgraph.dijkstra(backwards, indices=self._goal)
        best = (costs + remaining[self._neighbours]).argmin(axis=1)
        return {"safe": self._always(best), "uniform": self._uniform()}

    def describe(self, state: Array) -> str:
        symbols = np.where(self._is_pit, "X", ".")
        symbols[self._goal] = "G"
        symbols[state] = "A"
        return "\n".join("".join(row) for row in symbols.reshape(self.size))

    def draw(self, state: Array) -> Array:
        rows = self.describe(state).splitlines()
        return drawing.cells(np.array([[_COLOURS[symbol] for symbol in row] for row in rows]))

    def _pit_cells(self, pits: Any) -> list[int]:
        if not isinstance(pits, Iterable):
            raise ValueError(f"pits must be a list of (row, column) cells, not {pits!r}.")
        return [self._pit_cell(pit) for pit in pits]

    def _pit_cell(self, pit: Any) -> int:
        if _is_pair(pit) and 0 <= pit[0] < self.size[0] and 0 <= pit[1] < self.size[1]:
            cell = int(pit[0] * self.size[1] + pit[1])
            if cell not in (self._start, self._goal):
                return cell
        raise ValueError(
            f"pits must be (row, column) cells of the {self.size} grid other than the start and "
            f"the goal, not {pit!r}."
        )

    def _build_tables(self, slip: float, density: float, pit_reward: float) -> Tables:
        """The eight outcomes are the four moves, first without the bonus and then with it."""
        move_chances = (1 - slip) * np.eye(4) + slip / 4
        chances = np.hstack([move_chances * (1 - density), move_chances * density])
        arrivals = np.tile(self._neighbours[:, None], (1, 4, 2))
        arrivals[self._goal] = self._goal
        rewards = np.where(self._is_pit[arrivals], pit_reward, np.repeat([0.0, 1.0], 4))
        rewards[arrivals == self._goal] = GOAL_REWARD
        rewards[self._goal] = 0.0
        cells = np.arange(len(arrivals))
        probabilities = np.broadcast_to(chances, arrivals.shape)
        start = (cells == self._start).astype(np.float64)
        return Tables(probabilities, arrivals, rewards, arrivals == self._goal, start, cells)


def _is_pair(value: Any) -> bool:
    return np.shape(value) == (2,) and np.asarray(value).dtype.kind in "iu"


def _check_size(size: Any) -> tuple[int, int]:
    if _is_pair(size):
        rows, columns = int(size[0]), int(size[1])
        if rows >= 1 and columns >= 2 and rows * columns <= MAX_CELLS:
            return rows, columns
    raise ValueError(
        f"size must be (rows, columns), with at least 1 row, at least 2 columns and at most "
        f"{MAX_CELLS:,} cells, not {size!r}."
    )


class GridEnv(SingleEnv, Grid):
    """`SparseGrid-v0` and `DenseGrid-v0`. See `Grid` for the rules and options."""


class GridVectorEnv(NativeVectorEnv, Grid):
    """The vector form of `GridEnv`."""
