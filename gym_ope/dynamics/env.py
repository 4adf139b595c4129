"""A fitted model as a Gymnasium env, for one episode at a time or for many."""

from copy import deepcopy
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from gym_ope.batches import Array, Batch, concatenate, map_leaves, some_rows, take
from gym_ope.dynamics.extrapolation import SupportDistance
from gym_ope.dynamics.model import Outcome, State
from gym_ope.dynamics.neighbours import LoggedMasks
from gym_ope.dynamics.simulation import MOST_ROLLOUTS, storable_steps
from gym_ope.dynamics.stitching import Table
from gym_ope.dynamics.transitions import Transitions

Info = dict[str, Any]

_REFERENCE_ROWS = 2000  # logged steps, which are few enough to search at every step


class Playground:
    """What an env needs besides the model: starts, masks, a horizon and distances to the log."""

    def __init__(self, logged: Transitions, is_table: bool) -> None:
        log, data = logged.log, logged.log.data
        self.observation_space, self.action_space = data.observation_space, data.action_space
        self.model, self.reward_range = logged.model, data.reward_range
        # The blocks of a task that never resets have no last step, and few of them are starts.
        self.horizon = data.horizon if log.span is None else log.span.horizon
        self._latest = data.horizon - 1 - (log.span is not None)
        firsts = data.offsets[:-1] if log.span is None else data.offsets[log.span.firsts]
        most = min(MOST_ROLLOUTS, storable_steps(log))
        firsts = firsts[some_rows(len(firsts), most, log.rng("starts"))]
        self._starts, self._first_masks = logged.states.take(firsts), take(data.masks, firsts)
        self.has_masks = data.masks is not None
        self._masks = log.shared(LoggedMasks) if self.has_masks else None
        self._support = Table(log) if is_table else SupportDistance(log, _REFERENCE_ROWS)

    def start(self, count: int, rng: np.random.Generator) -> tuple[State, Array | None]:
        """With the action masks, if the log has any."""
        rows = rng.integers(len(self._starts.steps), size=count)
        return self._starts.take(rows), take(self._first_masks, rows)

    def step(
        self, state: State, actions: Any, rng: np.random.Generator
    ) -> tuple[State, Array | None, Outcome, Info]:
        actions = self._checked(actions, len(state.steps))
        timed = state._replace(steps=np.minimum(state.steps, self._latest))
        after, outcome = self.model.step(timed, actions, rng)
        if isinstance(self._support, Table):
            distances = beyond = 1.0 * (self._support.visits(state, actions) == 0)
        else:
            distances, beyond = self._support(state.observations, actions)
        info = {"distance": distances, "outside_data": beyond.clip(0, 1)}
        masks = None if self._masks is None else self._masks(after.observations)
        return after._replace(steps=state.steps + 1), masks, outcome, info

    def spec(self) -> EnvSpec:
        return EnvSpec(
            "FittedModel-v0",
            entry_point=partial(ModelEnv, self),
            vector_entry_point=partial(ModelVectorEnv, self),
            max_episode_steps=int(self.horizon),
        )

    def __deepcopy__(self, memo: Any) -> Self:
        """Gymnasium copies specs freely, and nothing in this changes."""
        return self

    def _checked(self, actions: Any, count: int) -> Array:
        """A Box's actions are clipped to it, as most envs do."""
        space, given = self.action_space, np.asarray(actions)
        shape = (count, *(space.shape or ()))
        if given.size == np.prod(shape) and np.isfinite(given := given.reshape(shape)).all():
            if isinstance(space, gym.spaces.Box):
                return np.asarray(given.clip(space.low, space.high), space.dtype)
            whole = given.astype(space.dtype)
            if (whole == given).all() and whole.min(axis=0) in space and whole.max(axis=0) in space:
                return whole
        raise ValueError(f"{actions!r:.100} is not {count} of the actions of {space}. Give those.")


class _Playing:
    """What both envs keep: the model's state, and the masks that go with it."""

    state: State | None = None
    _masks: Array | None = None

    def _current(self) -> State:
        if self.state is None:
            raise gym.error.ResetNeeded("The env has no episode yet: call reset() first.")
        return self.state

    def _shown(self, info: Info) -> tuple[Batch, Info]:
        masks = {} if self._masks is None else {"action_mask": self._masks.astype(np.int8)}
        return map_leaves(np.copy, self._current().observations), info | masks


class ModelEnv(_Playing, gym.Env[Any, Any]):
    """One episode at a time. It has `action_masks()` if the log has masks."""

    def __init__(self, playground: Playground, render_mode: None = None) -> None:
        self._playground, self.spec = playground, playground.spec()
        self.observation_space = deepcopy(playground.observation_space)
        self.action_space = deepcopy(playground.action_space)
        if playground.reward_range is not None:
            self.reward_range = playground.reward_range
        if playground.has_masks:
            self.action_masks = self._action_masks

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        super().reset(seed=seed)
        self.state, self._masks = self._playground.start(1, self.np_random)
        observation, info = take(self._shown({}), 0)
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self.state, self._masks, (_, reward, ended), info = self._playground.step(
            self._current(), action, self.np_random
        )
        observation, info = take(self._shown(info), 0)
        is_over = bool(self.state.steps[0] >= self._playground.horizon and not ended[0])
        return observation, float(reward[0]), bool(ended[0]), is_over, info

    def _action_masks(self) -> Array:
        return np.asarray(self._shown({})[1]["action_mask"][0], bool)


class ModelVectorEnv(_Playing, VectorEnv[Any, Any, Any]):
    """Many episodes advanced as arrays on one random stream, with next-step autoreset."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self, playground: Playground, num_envs: int, max_episode_steps: int | None = None
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise ValueError(f"num_envs={num_envs!r} is no count. Give a whole number from 1.")
        self._playground, self.spec, self.num_envs = playground, playground.spec(), int(num_envs)
        self.max_episode_steps = max_episode_steps or playground.horizon
        self.single_observation_space = deepcopy(playground.observation_space)
        self.single_action_space = deepcopy(playground.action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._finished = np.zeros(num_envs, bool)
        if playground.reward_range is not None:
            self.reward_range = playground.reward_range

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start every episode, or only those marked in `options["reset_mask"]`."""
        super().reset(seed=seed)
        if (mask := (options or {}).get("reset_mask")) is None:
            self.state, self._masks = self._playground.start(self.num_envs, self.np_random)
            self._finished[:] = False
        else:
            self._restart(np.asarray(mask, bool))
        return self._flagged({}, self._finished)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        self.state, self._masks, (_, rewards, ended), info = self._playground.step(
            self._current(), actions, self.np_random
        )
        restarting = self._finished.copy()
        self._restart(restarting)
        terminated = ended & ~restarting
        truncated = (self._current().steps >= self.max_episode_steps) & ~terminated
        self._finished = terminated | truncated
        observations, info = self._flagged(info, restarting)
        return observations, np.where(restarting, 0.0, rewards), terminated, truncated, info

    def _restart(self, flags: Array) -> None:
        if count := int(flags.sum()):
            state, masks = self._playground.start(count, self.np_random)
            rows = np.where(flags, self.num_envs + np.cumsum(flags) - 1, np.arange(self.num_envs))
            both = concatenate([(self._current()[:3], self._masks), (state[:3], masks)])
            fields, self._masks = take(both, rows)
            self.state, self._finished = State(*fields), self._finished & ~flags

    def _flagged(self, info: Info, restarting: Array) -> tuple[Batch, Info]:
        """Beside each entry of the info, Gymnasium puts a flag for the envs that have it."""
        observations, shown = self._shown(info)
        flags = {f"_{key}": ~(restarting & (key in info)) for key in shown}
        return observations, shown | flags
