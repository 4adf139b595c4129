"""The declared behaviour policy, and the propensity that it gives each action as it is taken."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from gym_ope.batches import Array, Batch, Space, leaves, take
from gym_ope.errors import LogError
from gym_ope.policies import (
    Categorical,
    Context,
    Distribution,
    Policy,
    Prediction,
    as_policy,
    decide,
)
from gym_ope.recording.copies import seeded_globals


class Propensities(NamedTuple):
    """The columns of `Steps` that describe the behaviour policy; None where unknown."""

    log_propensities: Array | None = None
    behaviour_probabilities: Array | None = None
    reference_log_propensities: Array | None = None


UNKNOWN = Propensities()


def propensities(
    distribution: Distribution, actions: Array, rng: np.random.Generator | None = None
) -> Propensities:
    """With `rng`, also those of a fresh draw, against which the actions can be tested."""
    if not distribution.has_density:
        return UNKNOWN
    reference = None if rng is None else distribution.log_prob(distribution.sample(rng))
    if isinstance(distribution, Categorical):
        return Propensities(None, distribution.probabilities.copy(), reference)
    return Propensities(distribution.log_prob(actions), None, reference)


def stated_logarithm(propensity: float, space: Space, episode: int, step: int) -> float:
    """The logarithm of a propensity given to `set_propensity`."""
    is_density = isinstance(space, Box)
    if not (0 < propensity < np.inf if is_density else 0 < propensity <= 1 + 1e-5):
        wanted = "density, which is positive and finite" if is_density else "probability, in (0, 1]"
        raise LogError(
            f"In episode {episode}, step {step}: the propensity is {propensity}. "
            f"Give the {wanted}, with which the coming action was chosen."
        )
    return float(np.log(propensity))


def fitted_policy(obj: Any, observation_space: Space, action_space: Space) -> Policy:
    policy = as_policy(obj, action_space)
    policy.check_observation_space(observation_space)
    return policy


class Behaviour:
    """Follows a policy through the episodes of a batch of envs.

    With `reads_shown`, it reads what wrappers above the log make of the observations.
    """

    def __init__(
        self, obj: Any, observation_space: Space, action_space: Space, reads_shown: bool = False
    ) -> None:
        self.reads_shown = reads_shown
        self.policy = fitted_policy(obj, observation_space, action_space)
        self.is_stateful = self.policy.uses_step or self.policy.uses_memory
        self.latest = self.policy.last_prediction  # one that has been used is never used again
        # False once an action has differed from the policy's draw. Later matches may be chance.
        self.acts_itself = True
        self._model = obj if hasattr(obj, "get_vec_normalize_env") else None
        self._memory: Batch = None
        self._actions: Array | None = None
        self._asked = False
        self._rng = np.random.default_rng(0)

    def restart(self, rows: Array | None = None) -> None:
        """Tell the policy's own `predict` that episodes begin."""
        if self.is_stateful:
            self.policy.reset(rows)

    def choose(
        self, context: Context, live: Array | None, rng: np.random.Generator
    ) -> tuple[Array, Propensities]:
        """Draw the `live` rows' actions. The other rows repeat a neighbour's."""
        distribution, spread = self._decide(context, live)
        actions = distribution.sample(rng).astype(self.policy.action_space.dtype, copy=False)
        known = propensities(distribution, actions)
        if spread is not None:
            actions, known = actions[spread], _rows(known, spread)
        self._actions = actions
        return actions, known

    def witness(
        self, context: Context, live: Array | None, actions: Array, other_view: Batch = None
    ) -> Propensities:
        """The propensities of actions that the user's loop chose, perhaps from `other_view`."""
        prediction, used = self.policy.last_prediction, self.latest
        self.latest = prediction
        if (
            prediction
            and prediction is not used
            and _saw(prediction, context.observations, other_view)
        ):
            known = self._from_prediction(prediction, actions)
        elif self.policy.samples_only:
            known = UNKNOWN
        else:
            known = self._from_second_look(context, live, actions)
        self._actions = actions
        return known

    def _from_prediction(self, prediction: Prediction, actions: Array) -> Propensities:
        if self.policy.uses_memory and self.policy._state is not None:
            self._memory = self.policy._state.memory
        self.acts_itself &= _equal(prediction.action, actions)
        return propensities(
            prediction.distribution, actions, None if self.acts_itself else self._rng
        )

    def _from_second_look(
        self, context: Context, live: Array | None, actions: Array
    ) -> Propensities:
        normaliser = self._model and self._model.get_vec_normalize_env()
        if normaliser and normaliser.training:  # a policy freezes the statistics, which move
            self.policy = as_policy(self._model)
        # The first question finds out whether a function samples. Its draws must not show.
        with nullcontext() if self._asked else seeded_globals(0):
            distribution, spread = self._decide(context, live)
        self._asked = True
        if spread is None or live is None:
            return propensities(distribution, actions, self._rng)
        return _rows(propensities(distribution, actions[live], self._rng), spread)

    def _decide(self, context: Context, live: Array | None) -> tuple[Distribution, Array | None]:
        """The distribution of the live rows, and which of them stands for each row."""
        if self.policy.uses_memory:
            context = Context(
                context.observations, context.steps, context.masks, self._memory, self._actions
            )
        spread = None
        if live is not None:
            context, spread = context.take(np.flatnonzero(live)), (live.cumsum() - 1).clip(0)
        distribution, memory = decide(self.policy, context)
        self._memory = memory if spread is None else take(memory, spread)
        return distribution, spread


def _rows(known: Propensities, rows: Array) -> Propensities:
    return Propensities(*(take(column, rows) for column in known))


def _saw(prediction: Prediction, *views: Batch) -> bool:
    seen = leaves(prediction.observation)
    return any(
        len(view) == len(seen) and all(map(_equal, seen, view)) for view in map(leaves, views)
    )


def _equal(theirs: Array, ours: Array) -> bool:
    """Whether the values are the same, once cast as the log casts them."""
    return theirs.astype(ours.dtype, copy=False).tobytes() == ours.tobytes()
