"""Checks on what goes into a policy and what comes out of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, Space
from gym_ope.errors import PolicyError
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.distributions.discrete import (
    Categorical,
    choices,
    from_parts,
    split_components,
)

# Loose enough for a float32 softmax, and too tight for probabilities rounded by hand.
_SUM_TOLERANCE = 1e-5
# The significant bits of float16 and of bfloat16.
_HALF_BITS, _BRAIN_BITS = 11, 8
_OTHER_SCORES = 'For a function that returns other scores, pass outputs="logits" or "values".'
_ACTION_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Box)


class RowError(PolicyError):
    """A fault in one row of a batch. `replay` turns the row into an episode and a step."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


@contextmanager
def rows_of(positions: Array | range) -> Iterator[None]:
    """Renumber a `RowError` from a sub-batch whose rows lie at these positions."""
    try:
        yield
    except RowError as error:
        error.row = int(positions[error.row])
        raise


def refuse_rows(bad: Array | np.bool, message: Callable[[int], str]) -> None:
    """Raise for the first row in which `bad` has a true entry."""
    if np.count_nonzero(bad):
        row = int(np.unravel_index(bad.argmax(), bad.shape)[0])
        raise RowError(message(row), row)


def check_supported(space: Space) -> None:
    if not isinstance(space, _ACTION_SPACES):
        raise PolicyError(
            f"The action space {space} is not supported. Give a Discrete, MultiDiscrete, "
            "MultiBinary or Box space; gymnasium.wrappers.TransformAction converts others."
        )


def check_action_space(own: Space, given: Space) -> None:
    if isinstance(own, spaces.Box) and isinstance(given, spaces.Box):
        same = own.shape == given.shape and np.allclose(
            [own.low, own.high], [given.low, given.high], rtol=1e-6, atol=0
        )
    else:
        same = type(own) is type(given) and own.shape == given.shape
        same = same and choices(own) == choices(given)
    if not same:
        raise PolicyError(
            f"The policy's action space is {own}, but the env's or log's is {given}. Use a policy "
            "made for this env, and log outside any wrapper that changes actions."
        )


def same_layout(own: Space, given: Space) -> bool:
    """Whether the elements of both spaces have one structure, shape and set of categories."""
    if isinstance(own, spaces.Dict) and isinstance(given, spaces.Dict):
        keys = set(own.spaces)
        return keys == set(given.spaces) and all(same_layout(own[k], given[k]) for k in keys)
    if isinstance(own, spaces.Tuple) and isinstance(given, spaces.Tuple):
        return len(own) == len(given) and all(
            map(same_layout, own.spaces, given.spaces, strict=True)
        )
    if isinstance(own, spaces.Box | spaces.MultiBinary):
        return isinstance(given, spaces.Box | spaces.MultiBinary) and own.shape == given.shape
    if isinstance(own, spaces.Discrete | spaces.MultiDiscrete):
        return isinstance(given, type(own)) and choices(own) == choices(given)
    return own == given


def observation_mismatch(own: Space | None, given: Space, remedy: str = "") -> PolicyError:
    return PolicyError(
        f"The policy's observation space is {own}, but the env's or log's is {given}. "
        + (remedy or "Use a policy made for this env, or a function that converts observations.")
    )


def sums_to_one(values: Array) -> Array:
    """Whether each row does, up to its rounding. Half precision shows even after a cast."""
    errors = np.abs(values.sum(axis=1, dtype=np.float64) - 1)
    if (errors <= _SUM_TOLERANCE).all():
        return np.ones(len(values), bool)
    tolerance, fractions = np.full(len(values), _SUM_TOLERANCE), np.frexp(values.astype(float))[0]
    for bits in (_HALF_BITS, _BRAIN_BITS):
        scaled = fractions * 2**bits
        tolerance[(scaled == scaled.round()).all(axis=1)] = 4 / 2**bits
    return np.asarray(errors <= tolerance)


def probabilities(values: Array, label: Callable[[int], str]) -> Array:
    """Check (N, A) probabilities, and return them as float64 with rounding error divided out."""
    values = np.asarray(values, np.float64)
    refuse_rows(
        ~(values >= 0),
        lambda row: (
            f"{label(row)} hold a negative number or NaN: {values[row]}. Give probabilities. "
            + _OTHER_SCORES
        ),
    )
    totals = values.sum(axis=1, keepdims=True)
    refuse_rows(
        ~sums_to_one(values),
        lambda row: (
            f"{label(row)} sum to {totals[row, 0]:.6g}, not 1: {values[row]}. Divide them by "
            f"their sum. {_OTHER_SCORES}"
        ),
    )
    return np.asarray(values / totals)


def from_probabilities(blocks: list[Array], space: Space) -> Distribution:
    """Check a block of probabilities for each component of the action, and join them."""
    tables = [probabilities(block, lambda _: "The policy's probabilities") for block in blocks]
    return from_parts([Categorical(table) for table in tables], space)


def finite(values: Array) -> Array:
    refuse_rows(
        ~np.isfinite(values),
        lambda row: (
            f"The policy returned NaN or infinity: {values[row]}. Check the observation, and "
            "whether the policy's weights have diverged."
        ),
    )
    return values


def actions(values: Array, space: Space) -> Array:
    """Check a batch of actions. Those of a Box are clipped, as Stable-Baselines3 clips them."""
    finite(values)
    if isinstance(space, spaces.Box):
        return np.asarray(values.clip(space.low, space.high), space.dtype)
    sizes, starts = choices(space)
    columns = values.reshape(len(values), len(sizes)) - np.array(starts)
    refuse_rows(
        (columns < 0) | (columns >= sizes) | (columns % 1 != 0),
        lambda row: (
            f"The policy returned the action {values[row]}, which is not in {space}. Return one "
            "of the env's actions or, for Discrete actions, a probability for each of them."
        ),
    )
    return values.astype(space.dtype)


def masks(values: Any, n_rows: int, space: Space) -> Array | None:
    """Check action masks: one flag for each choice, and at least one choice allowed."""
    if values is None:
        return None
    if isinstance(space, spaces.Box):
        raise PolicyError("A Box action space has no action masks. Leave the masks out.")
    allowed, width = np.asarray(values, bool), sum(choices(space)[0])
    if allowed.size != n_rows * width:
        raise PolicyError(
            f"The action masks have the shape {allowed.shape}. Give {width} flags for each of "
            f"the {n_rows} observations."
        )
    allowed = allowed.reshape(n_rows, width)
    for block in split_components(allowed, space):
        refuse_rows(
            ~block.any(axis=1),
            lambda _: "The action mask allows no action. Record each mask before its step.",
        )
    return allowed
