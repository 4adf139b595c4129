"""The declared behaviour policy, and the propensity that it gives each action as it is taken."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy import asarray, ndarray  # a lookup in `np` at every step would show

from gym_ope.batches import Array, Batch, Space, leaves, take
from gym_ope.errors import LogError
from gym_ope.policies import Categorical, Context, Distribution, Policy, as_policy, decide
from gym_ope.policies.base import Prediction
from gym_ope.policies.randomness import seeded_globals
from gym_ope.recording.metadata import is_vec_env, layers, raw_layer, spaces_of

# A seed that no loop is likely to share, since reference draws must not echo the loop's own.
_REFERENCE_SEED = 0x7265666572656E6365
_FLOAT = np.dtype(float)
# The observations, steps and masks of every env: the first fields of a `Context`.
type View = tuple[Any, ...]


class Propensities(NamedTuple):
    """The columns of `StepColumns` that describe the behaviour policy; None where unknown."""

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
    return math.log(propensity)


def checked_policy(
    obj: Any, observation_space: Space, action_space: Space, **options: Any
) -> Policy:
    policy = as_policy(obj, action_space, **options)
    policy.check_observation_space(observation_space)
    return policy


class BehaviourTracker:
    """Follows a policy through the episodes of a batch of envs.

    With `reads_shown`, it reads what wrappers above the log make of the observations.
    `options` go to `as_policy`.
    """

    def __init__(
        self,
        obj: Any,
        observation_space: Space,
        action_space: Space,
        reads_shown: bool = False,
        **options: Any,
    ) -> None:
        self.reads_shown = reads_shown
        self.policy = checked_policy(obj, observation_space, action_space, **options)
        self.is_stateful = self.policy.uses_step or self.policy.uses_memory
        self.latest = self.policy.last_prediction  # one that has been used is never used again
        # False once an action has differed from the policy's draw. Later matches may be chance.
        self.acts_itself = True
        # A policy freezes its statistics, but those of a model move as the loop runs.
        self._agent: Any = self.policy if hasattr(obj, "get_vec_normalize_env") else None
        self._memory: Batch = None
        self._actions: Array | None = None
        self._asked = False
        self._rng = np.random.default_rng(_REFERENCE_SEED)

    def restart(self, rows: Array | None = None) -> None:
        """Tell the policy's own `predict` that episodes begin."""
        if self.is_stateful:
            self.policy.reset(rows)

    def choose(
        self, view: View, live: Array | None, rng: np.random.Generator
    ) -> tuple[Array, Propensities]:
        """Draw the `live` rows' actions. The other rows repeat a neighbour's."""
        distribution, spread = self._decide(view, live)
        actions = distribution.sample(rng).astype(self.policy.action_space.dtype, copy=False)
        known = propensities(distribution, actions)
        if spread is not None:
            actions, known = actions[spread], _rows(known, spread)
        self._actions = actions
        return actions, known

    def recall(self, actions: Array, logged: Batch, shown: Batch = None) -> Propensities | None:
        """The propensities from the policy's own `predict`, if it has just seen either batch."""
        policy, used = self.policy, self.latest
        prediction = self.latest = policy.last_prediction
        if prediction is used or prediction is None:
            return None
        if not (_saw(prediction, logged) or _saw(prediction, shown)):
            return None
        if policy.uses_memory:
            self._memory, self._actions = prediction.memory, actions
        self.acts_itself &= _equal(prediction.action, actions)
        rng = None if self.acts_itself else self._rng
        return propensities(prediction.distribution, actions, rng)

    def recall_probabilities(self, observation: Any, action: bytes) -> bytes | None:
        """`recall` in the usual case of one env, on packed values: one-row arrays cost too much."""
        prediction = self.policy.last_prediction
        if prediction is self.latest or prediction is None:
            return None
        seen, drawn, distribution, _ = prediction
        if (
            type(distribution) is Categorical
            and distribution.rows is None
            and type(seen) is ndarray
            and seen.tobytes() == observation
            and drawn.tobytes() == action
            and self.acts_itself
            and not self.policy.uses_memory
        ):
            self.latest = prediction
            return asarray(distribution.table, _FLOAT).tobytes()
        return None

    def ask(self, view: View, live: Array | None, actions: Array) -> Propensities:
        """The propensities of actions that were chosen without the policy's `predict`."""
        if self.policy.samples_only:
            return UNKNOWN
        if self._agent is not None:
            self._agent.refresh_statistics()
        # The first question finds out whether a function samples. Its draws must not show.
        with nullcontext() if self._asked else seeded_globals(0):
            distribution, spread = self._decide(view, live)
        self._asked, self._actions = True, actions
        if spread is None or live is None:
            return propensities(distribution, actions, self._rng)
        return _rows(propensities(distribution, actions[live], self._rng), spread)

    def _decide(self, view: View, live: Array | None) -> tuple[Distribution, Array | None]:
        """The distribution of the live rows, and which of them stands for each row."""
        self.policy.check_masks(view[2])
        if self.policy.uses_memory:
            view = (*view, self._memory, self._actions)
        spread = None
        if live is not None:
            (rows,), spread = live.nonzero(), live.cumsum() - 1
            spread[: rows[0]] = 0
            view = tuple([take(column, rows) for column in view])
        distribution, memory = decide(self.policy, Context(*view))
        self._memory = memory if spread is None else take(memory, spread)
        return distribution, spread


def tracker_for(obj: Any, env: Any) -> BehaviourTracker:
    """A behaviour reads what `env` returns, unless it is a `Policy` that prepares its own."""
    raw = raw_layer(env)
    options: dict[str, Any] = {}
    if is_vec_env(env):
        from gym_ope.policies.sb3.inputs import options_under  # loads torch

        options = options_under(list(layers(env)), obj)
    reads_shown = raw is not env and not _prepares_its_input(obj)
    space = spaces_of(env if reads_shown else raw)[0]
    return BehaviourTracker(obj, space, spaces_of(env)[1], reads_shown, **options)


def _prepares_its_input(obj: Any) -> bool:
    while isinstance(obj, Policy) and hasattr(obj, "base"):
        obj = obj.base
    own = getattr(obj, "preprocessing", None) if isinstance(obj, Policy) else None
    return own is not None and bool(own.normalised or own.n_frames > 1)


def _rows(known: Propensities, rows: Array) -> Propensities:
    return Propensities._make([take(column, rows) for column in known])


def _saw(prediction: Prediction, observations: Batch) -> bool:
    seen = prediction.observation
    if type(seen) is type(observations) is ndarray:
        return _equal(seen, observations)
    theirs, ours = leaves(seen), leaves(observations)
    return len(theirs) == len(ours) and all(map(_equal, theirs, ours, strict=True))


def _equal(theirs: Array, ours: Array) -> bool:
    """Whether the values are the same, once cast as the log casts them."""
    return theirs.astype(ours.dtype, copy=False).tobytes() == ours.tobytes()
