"""Doubly robust scores from probabilities and Q-values that were computed elsewhere."""

from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from gym_ope.batches import Array, read_only
from gym_ope.compiled import compiled
from gym_ope.data import Dataset
from gym_ope.data.behaviour import ROUNDING
from gym_ope.errors import LogError, PolicyError
from gym_ope.inference.kernel import Control, episode_scores
from gym_ope.inference.weights import Weights
from gym_ope.nuisance.log import FittedLog

_BLOCK_ROWS = 2**18
_MOST_UNROLLED = 16
_MOST_WEIGHT, _LEAST_PROPENSITY = 1e130, 1e-300  # keep every product finite
_UNSUITED = "dr_value needs Discrete actions, each with its propensity. Use DR()."


def dr_value(
    data: Dataset, probabilities: Any, q_values: Any, *, gamma: float = 1.0, weighted: bool = False
) -> float:
    """`DR`'s value, from the target's probabilities and Q-values at every logged step.

    Both are (steps, actions) arrays. The value is unbiased if the propensities are right, the
    behaviour can take every action that the target does, and Q was not fitted on this log. It
    comes with no interval or verdict: `DR().evaluate` checks those assumptions.

    >>> import gym_ope
    >>> data = gym_ope.collect("FrozenLake-v1", np.full((16, 4), 0.25), 200, seed=0)
    >>> uniform, zero = np.full((data.n_steps, 4), 0.25), np.zeros((data.n_steps, 4))
    >>> bool(np.isclose(dr_value(data, uniform, zero), data.returns().mean()))
    True
    """
    log = FittedLog(data, gamma)
    if data.rewards_known is not None:
        raise LogError("dr_value needs every episode's outcome, and some are unknown. Use DR().")
    space, logged = data.action_space, data.log_propensities
    if not isinstance(space, Discrete) or logged is None:
        raise LogError(_UNSUITED)
    shape = (data.n_steps, int(space.n))
    target, q_table = (
        _table("probabilities", probabilities, shape),
        _table("q_values", q_values, shape),
    )
    censoring = np.exp(log.censoring.logs) if log.is_censored else None
    # Only self-normalisation ties episodes together. Without it, small blocks spare memory.
    size = data.n_steps if weighted else _BLOCK_ROWS
    firsts = np.searchsorted(data.offsets, np.arange(0, data.n_steps, size))
    blocks = starmap(slice, pairwise(np.unique(np.r_[firsts, len(data)])))
    sums = (_score_sum(log, target, q_table, censoring, block, weighted) for block in blocks)
    if np.isnan(total := sum(sums)) and np.isnan(logged).any():
        raise LogError(_UNSUITED)
    return total / len(data)


def _score_sum(
    log: FittedLog,
    target: Array,
    q_table: Array,
    censoring: Array | None,
    block: slice,
    weighted: bool,
) -> float:
    data, offsets = log.data, log.data.offsets[block.start : block.stop + 1]
    assert isinstance(data.action_space, Discrete)
    assert data.log_propensities is not None
    rows, offsets = slice(offsets[0], offsets[-1]), read_only(offsets - offsets[0])
    chosen, q, v = np.empty((3, offsets[-1]))
    start, n_actions = int(data.action_space.start), target.shape[1]
    # A tuple's length is known when compiling, which lets the loop take several rows at once.
    columns = (0,) * n_actions if n_actions <= _MOST_UNROLLED else np.zeros(n_actions)
    _pick(
        data.actions[rows],
        start,
        columns,
        target[rows].ravel(),
        q_table[rows].ravel(),
        chosen,
        q,
        v,
    )
    if not (sound := np.isfinite(v)).all():
        row = rows.start + sound.argmin()
        raise PolicyError(
            f"Episode {data.episode_ids[data.episodes[row]]}, step {data.steps[row]}: the "
            f"probabilities are {target[row]} and the Q-values {q_table[row]}. Give probabilities "
            "that are at least 0 and sum to 1, and finite Q-values."
        )
    if censoring is not None:  # No Q is given after a cut, so the episodes that go on stand in.
        chosen *= censoring[rows]
        v *= censoring[rows]
    factors, logged = log.discounts[: np.diff(offsets).max()], data.log_propensities[rows]
    if weighted:
        with np.errstate(divide="ignore"):
            weights = Weights.from_log_ratios(
                offsets, np.log(chosen) - logged, data.finished[block]
            )
        scaled, factors = weights.scaled, factors * weights.normaliser
    else:
        _multiply(offsets, chosen, scaled := np.exp(logged))
    control = Control(q, v, np.zeros(len(offsets) - 1))
    terms = offsets, scaled, factors, data.rewards[rows], control, log.gamma
    return float(episode_scores(*terms)[0].sum())


def _table(name: str, values: Any, shape: tuple[int, int]) -> Array:
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind not in "biuf":
        raise PolicyError(
            f"`{name}` has shape {array.shape} and type {array.dtype}. Give numbers of shape "
            f"{shape}: a row for each step of the log, and a column for each action."
        )
    return read_only(np.ascontiguousarray(array, None if array.dtype == np.float32 else float))


@partial(compiled, fastmath={"reassoc", "contract"})
def _pick(
    actions: Array,
    start: int,
    columns: Any,
    target: Array,
    q_table: Array,
    chosen: Array,
    q: Array,
    v: Array,
) -> None:
    """Fill in the logged actions' entries, and the mean Q, which is NaN for bad probabilities."""
    for row in range(len(actions)):
        total, mean, negative, own_chance, own_value = 0.0, 0.0, False, 0.0, 0.0
        action = actions[row] - start
        for column in range(len(columns)):
            cell = np.uint64(row * len(columns) + column)
            chance, value = target[cell], q_table[cell]
            total, mean, negative = total + chance, mean + chance * value, negative | (chance < 0)
            own_chance = chance if column == action else own_chance
            own_value = value if column == action else own_value
        chosen[row], q[row] = own_chance, own_value
        v[row] = np.nan if negative | (abs(total - 1) > 10 * ROUNDING) else mean


@partial(compiled, error_model="numpy")
def _multiply(offsets: Array, chosen: Array, propensities: Array) -> None:
    """Turn propensities into weights. Nothing divides by those, so they need no logarithms."""
    for episode in range(len(offsets) - 1):
        rows, weight = slice(offsets[episode], offsets[episode + 1]), 1.0
        above, below = chosen[rows], propensities[rows]
        for step in range(len(above)):
            weight *= above[step] / (below[step] + _LEAST_PROPENSITY)
            below[step] = weight = _MOST_WEIGHT if weight > _MOST_WEIGHT else weight
