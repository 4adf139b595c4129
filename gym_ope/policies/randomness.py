"""Functions that sample their own actions: find them by asking again, and seed them."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gym_ope.batches import Array, Batch, leaves, take
from gym_ope.policies.batching import recurs

# A function that strays from its usual action 2.5% of the time (epsilon 0.05, two actions)
# survives this many repeats in one state with probability 4e-5.
ENOUGH_REPEATS = 400
# Calls that one policy may spend on repeats beyond one for each visit to a state.
SPARE_CALLS = 10_000


class RandomnessProbe:
    """Repeats each decision once a visit, and more often while spare calls last.

    A finite state that has had `ENOUGH_REPEATS` is left alone from then on.
    """

    def __init__(self) -> None:
        self._spare = SPARE_CALLS
        self._repeats_of: Counter[bytes] = Counter()

    def finds_randomness(
        self, act: Callable[[Batch], Array], inputs: Batch, actions: Array, visits: Array | None
    ) -> bool:
        """Whether `act` ever answers `inputs` with anything but `actions`."""
        repeats = self._plan(inputs, np.ones(len(actions), np.int64) if visits is None else visits)
        # Separate calls, not one tall batch: a batched function may flip one coin a call.
        for done in range(repeats.max(initial=0)):
            rows = np.flatnonzero(repeats > done)
            if _differ(act(take(inputs, rows)), actions[rows]):
                return True
        return False

    def _plan(self, inputs: Batch, visits: Array) -> Array:
        repeats = np.minimum(np.maximum(visits, self._spare // len(visits)), ENOUGH_REPEATS)
        if self._spare == SPARE_CALLS:
            repeats[0] = ENOUGH_REPEATS
        if recurs(inputs):
            repeats = np.array(list(map(self._claim, _keys(inputs), repeats.tolist(), strict=True)))
        self._spare = max(self._spare - max(int((repeats - visits).clip(0).sum()), 1), 0)
        return np.asarray(repeats)

    def _claim(self, key: bytes, wanted: int) -> int:
        granted = min(wanted, ENOUGH_REPEATS - self._repeats_of[key])
        self._repeats_of[key] += granted
        return granted


@contextmanager
def globals_preserved() -> Iterator[None]:
    """Restore the global generators of Python and NumPy, which many envs and callables use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators, and restore them afterwards."""
    with globals_preserved():
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield


def _keys(inputs: Batch) -> list[bytes]:
    columns = [leaf.reshape(len(leaf), -1).astype(np.int64) for leaf in leaves(inputs)]
    matrix = np.ascontiguousarray(np.concatenate(columns, axis=1))
    return list(matrix.view(f"V{8 * matrix.shape[1]}").ravel().tolist())


def _differ(actions: Array, others: Array) -> bool:
    if (actions == others).all():
        return False
    # A network's rounding depends on the size of its batch.
    return actions.dtype.kind != "f" or not np.allclose(actions, others, rtol=1e-4, atol=1e-5)
