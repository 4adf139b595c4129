"""A plane on which a mixture of experts gains by planning which expert to use."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from gym_ope.envs import checks, drawing
from gym_ope.envs.base import Array, NativeVectorEnv, Policies, SingleEnv, StepResult
from gym_ope.envs.continuous import ContinuousSimulator

_MOVES = np.array([(1.0, 0.0), (1.0, 1.0)])
_LOW, _HIGH = -10.0, 100.0
_CELLS_DRAWN = 20


class Navigation(ContinuousSimulator):
    """From the origin, move right (action 0, by (1, 0)) or diagonally (action 1, by (1, 1)).

    The reward is x + y before the move, and walls stand at -10 and 100. `start_variation` adds
    U(-p, p) to each start coordinate and `noise` adds N(0, noise**2) to each move.

    The target policy travels along y = 1, which the behaviour policy never does, and turns
    diagonal at x = `turn`. `crude_model` is 0.5 off at every step. The nearest logged transition
    is 1 off once, after which the data carry the rollout along y = 0. So the smaller one-step
    error is the wrong choice before the turn, and the right one after it.

    >>> NavigationEnv().crude_model([[1.0, 1.0]], [0])[0]
    array([[2. , 1.5]])
    """

    variables = ("x", "y")
    n_actions = len(_MOVES)
    reward_range = (2 * _LOW, 2 * _HIGH)

    def __init__(self, *, start_variation: float = 0.0, noise: float = 0.0, turn: int = 12) -> None:
        self.space = gym.spaces.Box(_LOW, _HIGH, (2,), np.float64)
        self._variation = checks.number("start_variation", start_variation, 0, 1)
        self._noise = checks.number("noise", noise, 0, 1)
        self._turn = checks.count("turn", turn)

    def sample_start(self, rng: np.random.Generator, size: int | None) -> Array:
        return self._spread(rng, size, self._variation)

    def crude_model(self, observations: Any, actions: Any) -> StepResult:
        """Like `transition`, but either action moves by (1, 0.5). Its rewards are exact."""
        return self._predict(_crude_move, observations, actions)

    def reference_policies(self) -> Policies:
        """`target`, and `behaviour`, which tosses a coin to keep to y = 0 or to y = x."""
        return {"target": partial(_target, self._turn), "behaviour": _behaviour}

    def draw(self, state: Array) -> Array:
        """The plane from (-1, -1), zoomed out once the agent would leave the picture."""
        zoom = max(1.0, (state.max() + 2) / _CELLS_DRAWN)
        column, row = np.rint((state + 1) / zoom).clip(0, _CELLS_DRAWN - 1).astype(int)
        colours = np.full((_CELLS_DRAWN, _CELLS_DRAWN, 3), drawing.WHITE)
        colours[row, column] = drawing.BLUE
        return drawing.cells(colours[::-1])

    def _move(self, states: Array, actions: Any) -> tuple[Array, Array]:
        return _walk(states, _MOVES[actions])

    def _disturb(self, states: Array, rng: np.random.Generator) -> Array:
        return _walk(states, rng.normal(0, self._noise, states.shape))[0] if self._noise else states


def _walk(states: Array, moves: Array) -> tuple[Array, Array]:
    x, y = states.T
    return (states + moves).clip(_LOW, _HIGH), x + y


def _crude_move(states: Array, actions: Array) -> tuple[Array, Array]:
    return _walk(states, _MOVES.mean(axis=0))


def _with_diagonal_chance(chance: Array) -> Array:
    return np.stack([1.0 - chance, chance], axis=-1)


def _target(turn: int, observations: Array) -> Array:
    x = observations[..., 0]
    return _with_diagonal_chance((x < 0.5) | (x > turn - 0.5))


def _behaviour(observations: Array) -> Array:
    x, y = observations.T
    return _with_diagonal_chance(np.where(x < 0.5, 0.5, y > 0.5))


class NavigationEnv(SingleEnv, Navigation):
    """`Navigation-v0`. See `Navigation` for the rules and options."""


class NavigationVectorEnv(NativeVectorEnv, Navigation):
    """The vector form of `NavigationEnv`."""
