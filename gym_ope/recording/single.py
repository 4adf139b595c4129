"""`RecordTrajectories`, and how it records a single env."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from gym_ope.batches import Array, Space, stack
from gym_ope.data.dataset import PathName
from gym_ope.policies import Categorical, Context
from gym_ope.recording.behaviour import UNKNOWN, Behaviour, Propensities, stated_logarithm
from gym_ope.recording.facts import Facts, describe, is_vec_env, layers
from gym_ope.recording.masks import mask_reader, stack_masks
from gym_ope.recording.recorder import Recorder, follow
from gym_ope.recording.steps import Steps, chosen_keys, filled, pick_infos
from gym_ope.recording.tape import Tape
from gym_ope.recording.vector import RecordVectorEnv


class RecordTrajectories(Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """Log a Gymnasium env, a Gymnasium vector env or an SB3 `VecEnv`, and change nothing in it.

    The result is an env of the same kind, with `dataset`, `set_propensity` and `flush`. Each
    propensity is the one that held when the action was taken.

    Args:
        behaviour: The policy that acts: anything that `as_policy` takes.
        path: A directory, to which episodes are appended as they end.
        info_keys: The entries of each step's `info` to keep.
        horizon: The time limit, where it cannot be read from the env.

    >>> env = RecordTrajectories(gym.make("FrozenLake-v1"), np.full((16, 4), 0.25))
    >>> _ = env.reset(seed=0)
    >>> _ = env.step(2)
    >>> np.exp(env.dataset.log_propensities)
    array([0.25])
    """

    def __new__(cls, env: Any = None, *arguments: Any, **options: Any) -> Any:
        if isinstance(env, VectorEnv):
            return RecordVectorEnv(env, *arguments, **options)
        if is_vec_env(env):
            from gym_ope.recording.vec_env import RecordVecEnv

            return RecordVecEnv(env, *arguments, **options)
        return super().__new__(cls)

    def __init__(
        self,
        env: Any,
        behaviour: Any = None,
        *,
        path: PathName | None = None,
        info_keys: Sequence[str] = (),
        horizon: int | None = None,
    ) -> None:
        gym.Wrapper.__init__(self, env)
        facts = describe(env).with_horizon(horizon)
        self._info_keys = chosen_keys(info_keys)
        self._behaviour = follow(behaviour, facts)
        self._tape = Tape(facts, path, partial(_pack, facts))
        self._tape.close_with(self)
        self._copy_observation = copier(facts.observation_space)
        self._copy_action = copier(facts.action_space)
        self._read_mask = mask_reader(env)
        self._autoresets = any(isinstance(part, gym.wrappers.Autoreset) for part in layers(env))
        self._episode: int | None = None
        self._step = 0
        self._observation: Any = None
        self._mask: Array | None = None
        self._stated: Propensities | None = None

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def set_propensity(self, propensity: Any) -> None:
        """State the probability (density for a Box) with which the next action was chosen."""
        if self._episode is not None:
            value = propensity.item() if hasattr(propensity, "item") else propensity
            logarithm = stated_logarithm(
                value, self._tape.facts.action_space, self._episode, self._step
            )
            self._stated = Propensities(np.array([logarithm]))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._end()
        result = self.env.reset(seed=seed, options=options)
        self._begin(*result)
        return result

    def step(self, action: Any) -> Any:
        if self._episode is None:
            result = self.env.step(action)
            if self._autoresets:
                self._begin(result[0], result[4])
            return result
        taken, known = self._copy_action(action), self._stated
        if known is not None:
            self._stated = None
        else:
            known = UNKNOWN if self._behaviour is None else self._witness(self._behaviour, taken)
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        before, self._observation = self._observation, self._copy_observation(observation)
        infos = pick_infos([info], self._info_keys) if self._info_keys else None
        # One flat list, because a tuple for each step would keep the garbage collector busy.
        self._tape.records += (
            *(self._episode, before, taken, reward, self._observation, terminated, truncated),
            *known,
            self._mask,
            infos,
        )
        self._step += 1
        if terminated or truncated:
            self._end()
        else:
            self._mask = self._read_mask(info)
        return result

    def close(self) -> None:
        """Write everything, with a running episode as an unfinished one, and close the env."""
        self._episode = None
        try:
            self._tape.close()
        finally:
            self.env.close()

    def _begin(self, observation: Any, info: dict[str, Any]) -> None:
        self._observation, self._mask = self._copy_observation(observation), self._read_mask(info)
        self._episode, self._step, self._stated = self._tape.start(1)[0], 0, None
        if self._behaviour:
            self._behaviour.restart()

    def _end(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            self._tape.end((episode,), self._step)
            self._tape.write_if_due()

    def _witness(self, behaviour: Behaviour, action: Any) -> Any:
        prediction = behaviour.policy.last_prediction
        if prediction is not behaviour.latest and prediction and not behaviour.policy.uses_memory:
            seen, drawn, distribution = prediction
            # The usual case, without the cost of one-row batches.
            if (
                type(distribution) is Categorical
                and distribution.rows is None
                and type(seen) is type(self._observation)
                and type(seen) is np.ndarray
                and seen.tobytes() == self._observation.tobytes()
                and drawn.item() == action
                and behaviour.acts_itself
            ):
                behaviour.latest = prediction
                return None, distribution.table.copy(), None
        facts, mask = self._tape.facts, None if self._mask is None else self._mask[None]
        observations = stack([self._observation], facts.observation_space)
        context = Context(observations, np.array([self._step]), mask)
        known = behaviour.witness(context, None, stack([action], facts.action_space))
        if behaviour.policy.samples_only:
            self._tape.forget_guesses()
        return known


def _pack(facts: Facts, records: list[Any]) -> Steps:
    width = len(Steps._fields)
    flat: Any = Steps._make(records[first::width] for first in range(width))
    ones = [1] * len(flat.episode)
    return Steps(
        np.array(flat.episode),
        stack(flat.observations, facts.observation_space),
        stack(flat.actions, facts.action_space),
        np.array(flat.rewards, np.float64),
        stack(flat.next_observations, facts.observation_space),
        np.array(flat.terminated, bool),
        np.array(flat.truncated, bool),
        filled(flat.log_propensities, ones),
        filled(flat.behaviour_probabilities, ones),
        filled(flat.reference_log_propensities, ones),
        stack_masks(flat.masks),
        filled(flat.infos, ones),
    )


def copier(space: Space) -> Callable[[Any], Any]:
    """A quick way to copy an element of `space`, whose buffer its owner may reuse."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.spaces if isinstance(space, gym.spaces.Dict) else dict(enumerate(space))
        copiers = {key: copier(part) for key, part in parts.items()}
        return lambda element: {key: copy(element[key]) for key, copy in copiers.items()}
    return _integer if isinstance(space, gym.spaces.Discrete) else np.array


def _integer(value: Any) -> Any:
    return value.item() if type(value) is np.ndarray else int(value)
