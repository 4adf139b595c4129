"""The protocol that every policy follows, whatever it wraps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Tuple

from gym_ope.batches import Array, Batch, Space, count_rows, leaf_spaces, leaves, map_leaves, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.distributions import Distribution as Distribution
from gym_ope.policies.distributions import point_mass

if TYPE_CHECKING:
    from gym_ope.data import Dataset

# Keeps a policy's random stream apart from that of an env reset with the same seed.
_POLICY_STREAM = 0x706F6C


@dataclass(frozen=True)
class Context:
    """What a policy may look at, for a batch of decisions. Rows are independent.

    `memory` is what the policy returned at each row's previous step. Rows with `steps == 0`
    start an episode: their `memory` and `previous_actions` mean nothing, and both may be None
    when every row starts one or the policy has no memory. Where equal rows were merged,
    `visits` counts how many each one stands for.
    """

    observations: Batch
    steps: Array
    masks: Array | None = None
    memory: Batch = None
    previous_actions: Array | None = None
    visits: Array | None = None

    def __len__(self) -> int:
        return len(self.steps)

    def take(self, rows: Any) -> Context:
        return Context(*(take(getattr(self, field.name), rows) for field in fields(self)))


class Decision(NamedTuple):
    distribution: Distribution
    memory: Batch = None


class Prediction(NamedTuple):
    """What `predict` last saw, did, drew from and remembered. All are batches, even of one row."""

    observation: Batch
    action: Array
    distribution: Distribution
    memory: Batch = None


class EpisodeState(NamedTuple):
    """Where each running episode stands between two calls of `predict`."""

    steps: Array
    memory: Batch = None
    actions: Array | None = None


class Policy(ABC):
    """Batched action distributions. Subclass it and write `decide`, or use `as_policy`.

    A subclass sets `uses_step` if it reads `steps`, `uses_mask` if it reads `masks`, and
    `uses_memory` if it reads `memory` or `previous_actions`.
    """

    action_space: Space
    observation_space: Space | None = None
    description: str = "policy"
    uses_step: bool = False
    uses_mask: bool = False
    uses_memory: bool = False
    samples_only: bool = False
    # True where `decide` is one indexing operation, which merging or chunking would only slow.
    is_lookup: bool = False
    last_prediction: Prediction | None = None

    _checked_space: Space | None = None
    _state: EpisodeState | None = None
    _caller_keeps_state: bool = False

    @abstractmethod
    def decide(self, context: Context) -> Decision:
        """Each row's action distribution, and the memory to hand back at its next step."""

    def __repr__(self) -> str:
        return f"Policy({self.description})"

    def check_observation_space(self, space: Space) -> None:
        """Raise `PolicyError` unless the policy can read `space`, which `predict` then expects."""
        own = self.observation_space
        if own is not None and not validation.same_layout(own, space):
            raise validation.observation_mismatch(own, space)
        self._checked_space = space

    def check_masks(self, masks: Array | None) -> None:  # noqa: B027
        """Raise `PolicyError` if the policy cannot do without the masks that are missing."""

    def for_log(self, data: Dataset) -> Policy:
        """The policy as it reads this log. Raises `PolicyError` if the log lacks what it reads."""
        self.check_observation_space(data.observation_space)
        self.check_masks(data.masks)
        return self

    def seed(self, seed: int | None) -> None:
        """Restart the generator that `predict` samples with."""
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[_POLICY_STREAM]))

    def reset(self, rows: Any = None) -> None:
        """Tell `predict` that new episodes start, in all rows or in those picked by `rows`."""
        if rows is None or self._state is None:
            self._state = None
        else:
            steps = self._state.steps.copy()
            steps[rows] = 0
            self._state = self._state._replace(steps=steps)

    def predict(
        self,
        observation: Any,
        state: EpisodeState | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, EpisodeState | None]:
        """An action for one observation or for a batch, and the state, as in Stable-Baselines3.

        A policy that uses the step or memory keeps its own state unless you hand it back. Mark
        new episodes with `episode_start` or `reset()`.
        """
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            self._refuse_reset_pair()
        batch = map_leaves(np.array, observation)
        is_batch = self._is_batch(batch, episode_start)
        batch, n_rows = (batch, count_rows(batch)) if is_batch else (take(batch, None), 1)
        before = self._resume(state, episode_start, n_rows)
        masks = validation.masks(action_masks, n_rows, self.action_space)
        context = Context(batch, before.steps, masks, before.memory, before.actions)
        distribution, memory = self.decide(context)
        if deterministic:
            actions = distribution.mode()
            distribution = point_mass(actions, self.action_space)
        else:
            actions = distribution.sample(self._rng)
        self.last_prediction = Prediction(batch, actions, distribution, memory)
        if self.uses_step or self.uses_memory:
            self._state = EpisodeState(before.steps + 1, memory, actions)
        return actions.copy() if is_batch else actions.copy()[0], self._state

    def agent_actions(
        self, context: Context, draws: int, rng: np.random.Generator, deterministic: bool = False
    ) -> Array:
        """(draws, rows, ...) actions for `check_policy`, by the wrapped agent's own code if any."""
        distribution = self.decide(context).distribution
        if deterministic:
            return np.stack([distribution.mode()] * draws)
        return np.stack([distribution.sample(rng) for _ in range(draws)])

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng()

    def _known_space(self) -> Space | None:
        return self.observation_space if self._checked_space is None else self._checked_space

    def _refuse_reset_pair(self) -> None:
        if not isinstance(self._known_space(), Tuple):
            raise PolicyError(
                "predict was given the (observation, info) pair that reset returns. "
                "Pass the observation alone."
            )

    def _is_batch(self, observation: Batch, episode_start: Any) -> bool:
        shape, space = leaves(observation)[0].shape, self._known_space()
        if space is None:
            return np.ndim(episode_start) == 1 and shape[:1] == (len(episode_start),)
        single = leaf_spaces(space)[0].shape
        if single not in (shape, shape[1:]):
            raise PolicyError(
                f"predict was given an observation of shape {shape}. Give one element of "
                f"{space}, or a batch of them with the rows first."
            )
        return bool(shape != single)

    def _resume(self, state: EpisodeState | None, episode_start: Any, n_rows: int) -> EpisodeState:
        # A caller who has been handing the state back means a new episode by passing None.
        kept = None if self._caller_keeps_state else self._state
        self._caller_keeps_state = state is not None
        state = kept if state is None else state
        if state is None or np.all(episode_start):
            return EpisodeState(np.zeros(n_rows, np.int64))
        if not isinstance(state, EpisodeState) or len(state.steps) != n_rows:
            raise PolicyError(
                f"The policy's state does not belong to these {n_rows} episodes. Pass the state "
                "that its predict last returned, or call reset() first."
            )
        if episode_start is None:
            return state
        return state._replace(steps=np.where(episode_start, 0, state.steps))
