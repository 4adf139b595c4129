"""Ask an SB3 model's own `predict`: the plain way, which any agent can take."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.utils import set_random_seed

from gym_ope.batches import Array, Batch, concatenate, count_rows, map_leaves, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.base import Decision
from gym_ope.policies.distributions import Sampled
from gym_ope.policies.distributions.base import unknown_probabilities
from gym_ope.policies.sb3.archive import generators_preserved

_REMEMBERS = (
    "The model's predict depends on earlier calls, or on chance even when deterministic. Pass a "
    "function instead, with a history parameter for what it remembers."
)


class Inquiry(NamedTuple):
    """What `predict` is given: the network's own observations, and an LSTM state rows first."""

    observations: Batch
    masks: Array | None
    lstm: Batch

    def put(self, model: Any, deterministic: bool, single: bool = False) -> tuple[Array, Batch]:
        """The actions and the next state. With `single`, the one row goes without its axis."""
        observations, masks = map_leaves(np.array, take(self[:2], 0) if single else self[:2])
        options: dict[str, Any] = {} if masks is None else {"action_masks": masks}
        if self.lstm is not None:
            options["state"] = map_leaves(_swapped, self.lstm)
        actions, state = model.predict(observations, deterministic=deterministic, **options)
        if self.lstm is None and state is not None:
            raise PolicyError(_REMEMBERS)
        shape = (count_rows(self.observations), *model.action_space.shape)
        return np.array(actions).reshape(shape), map_leaves(_swapped, state)


class OwnPredict:
    """Calls `predict` row by row, since an override need not treat the rows of a batch apart."""

    def __init__(self, probes: Inquiry, model: Any) -> None:
        self._single, model = True, copy.copy(model)
        try:
            forwards, _ = self._ask(model, probes, True)
        except (IndexError, TypeError, ValueError):  # It is written for the batches of a VecEnv.
            self._single = False
            forwards, _ = self._ask(model, probes, True)
        backwards, _ = self._ask(model, take(tuple(probes), slice(None, None, -1)), True)
        if not np.allclose(forwards, backwards[::-1]):
            raise PolicyError(_REMEMBERS)

    def decide(self, model: Any, inquiry: Inquiry) -> Decision:
        lstm = None if inquiry.lstm is None else self._ask(model, inquiry, True)[1]
        return Decision(_Predicted(partial(self._draw, model), tuple(inquiry)), lstm)

    def _draw(self, model: Any, inputs: Batch, rng: np.random.Generator | None) -> Array:
        if not count_rows(inputs):
            return np.zeros((0, *model.action_space.shape), model.action_space.dtype)
        if rng is None:
            return self._ask(model, inputs, True)[0]
        with seeded(model, rng) as twin:
            return self._ask(twin, inputs, False)[0]

    def _ask(self, model: Any, inputs: Batch, deterministic: bool) -> tuple[Array, Batch]:
        rows = (take(tuple(inputs), slice(row, row + 1)) for row in range(count_rows(inputs)))
        answers = [Inquiry(*row).put(model, deterministic, self._single) for row in rows]
        actions, lstm = concatenate(answers)
        return validation.actions(actions, model.action_space), lstm


@dataclass(frozen=True, eq=False)
class _Predicted(Sampled):
    """`draw` also takes a generator, or None for the deterministic action."""

    draw: Callable[..., Array]

    def sample(self, rng: np.random.Generator) -> Array:
        return self.draw(self.inputs, rng)

    def mode(self) -> Array:
        return self.draw(self.inputs, None)

    def log_prob(self, actions: Array) -> Array:
        raise unknown_probabilities(
            "The model picks its actions with code of its own",
            "Use as_policy(model, deterministic=True), with epsilon=... or noise=... to explore",
        )


@contextmanager
def seeded(model: Any, rng: np.random.Generator) -> Iterator[Any]:
    """A model whose draws follow `rng`, and leave the user's generators untouched."""
    model, seed = copy.copy(model), int(rng.integers(2**31))
    model.action_space = copy.deepcopy(model.action_space)  # DQN explores with its generator
    model.action_space.seed(seed)
    with generators_preserved():
        set_random_seed(seed)
        yield model


def _swapped(state: Array) -> Array:
    return state.swapaxes(0, 1).copy()
