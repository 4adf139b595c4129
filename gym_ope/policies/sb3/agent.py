"""An SB3 model, or its bare policy network, as a `Policy`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed

from gym_ope.batches import (
    Array,
    Batch,
    Space,
    concatenate,
    count_rows,
    leaf_spaces,
    map_leaves,
    stack,
    take,
)
from gym_ope.errors import PolicyError, UnknownProbabilitiesError
from gym_ope.policies import validation
from gym_ope.policies.agreement import are_likeliest, check_agent
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import blank, require_memory, samples
from gym_ope.policies.distributions import Sampled
from gym_ope.policies.distributions.base import unknown_probabilities
from gym_ope.policies.distributions.discrete import choices
from gym_ope.policies.sb3.archive import generators_preserved
from gym_ope.policies.sb3.inputs import ArrayPreprocessing, Preprocessing, by_key, frozen_statistics
from gym_ope.policies.sb3.networks import (
    actor_of,
    family_of,
    model_decision,
    network_of,
    predicts_as_stock,
)

if TYPE_CHECKING:
    from gym_ope.data import Dataset

# The deepest frame stack that the message for a mismatched space will suggest.
_DEEPEST_STACK = 64
_N_PROBES = 8
_NEEDED_TO_ACT = {"policy", "observation_space", "action_space", "exploration_rate"}
_ONLY_FOR_TRAINING = {"env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_logger"}
_REMEMBERS = (
    "The model's predict depends on earlier calls, or on chance even when deterministic. Pass a "
    "function instead, with a history parameter for what it remembers."
)


class PredictArguments(NamedTuple):
    """What `predict` is given: the network's own observations, and an LSTM state rows first."""

    observations: Batch
    masks: Array | None
    lstm: Batch

    def predict(self, model: Any, deterministic: bool, single: bool = False) -> tuple[Array, Batch]:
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


class AgentPolicy(Policy):
    """What `model.predict` does with raw observations, once they are normalised and stacked.

    The distribution is read from the network only if `predict` is SB3's own and agrees with it.
    Otherwise `predict` is called for each row, and the policy can only be sampled. The weights
    and DQN's exploration rate are the model's own, and follow further training.
    """

    def __init__(
        self,
        model: Any,
        vec_normalize: Any = None,
        frame_stack: int | None = None,
        wrapped: bool = False,
    ) -> None:
        refuse_nonzero_start(model)
        network = network_of(model)
        if any(weights.isnan().any() for weights in network.parameters()):
            raise PolicyError(
                "The model's weights hold NaN. Use a checkpoint from before it diverged."
            )
        self.model = model
        self.preprocessing = Preprocessing(model, vec_normalize, frame_stack, wrapped)
        self.action_space = model.action_space
        # Stacked frames hide the raw space until an env or a log names it.
        stacks = self.preprocessing.n_frames > 1
        self.observation_space = None if stacks else model.observation_space
        self._family = family_of(network)
        self.uses_mask = self._family == "maskable"
        self.uses_memory = stacks or self._family == "recurrent"
        seen = samples(model.observation_space, _N_PROBES, np.random.default_rng(0))
        probes = PredictArguments(
            stack(seen, model.observation_space), None, self._blank_lstm(_N_PROBES)
        )
        with generators_preserved():
            is_readable = predicts_as_stock(model) and self._agrees_with_predict(probes)
            self._own = None if is_readable else OwnPredict(probes, model)
        self.samples_only = not is_readable
        self.description = self._describe()

    def check_observation_space(self, space: Space) -> None:
        if not self.preprocessing.accepts(space):
            own = self.model.observation_space
            raise validation.observation_mismatch(own, space, self._stacking_remedy(space))
        self.observation_space = space

    def check_masks(self, masks: Array | None) -> None:
        if self.uses_mask and masks is None:
            raise PolicyError(
                "The model acts under action masks, and the log or env has none. Give the env an "
                "action_masks method, or name the table's columns with masks=... when reading it. "
                "Where every action is allowed, give masks that are all true."
            )

    def for_log(self, data: Dataset) -> Policy:
        super().for_log(data)
        check_agent(self, data)
        return self

    def refresh_statistics(self) -> None:
        """Catch up with the model's own VecNormalize, if that is in use and still moving."""
        own = self.model.get_vec_normalize_env()
        if self.preprocessing.normalised and own is not None and own.training:
            self.preprocessing.use(frozen_statistics(own))

    def decide(self, context: Context) -> Decision:
        if not len(context):  # SB3's networks cannot reshape an empty batch.
            one = self.decide(Context(blank(context.observations, 1), np.zeros(1, np.int64)))
            return Decision(one.distribution.take(slice(0)), take(one.memory, slice(0)))
        observations, frames, lstm = self._prepare(context)
        masks = context.masks if self.uses_mask else None
        masks = validation.masks(masks, len(context), self.action_space)
        if self._own is None:
            distribution, lstm = model_decision(self.model, self._family, observations, masks, lstm)
        else:
            distribution, lstm = self._own.decide(
                self.model, PredictArguments(observations, masks, lstm)
            )
        return Decision(distribution, (frames, lstm) if self.uses_memory else None)

    def agent_actions(
        self, context: Context, draws: int, rng: np.random.Generator, deterministic: bool = False
    ) -> Array:
        if self._own is not None:
            return super().agent_actions(context, draws, rng, deterministic)
        observations, _, lstm = self._prepare(context)
        arguments = PredictArguments(observations, context.masks if self.uses_mask else None, lstm)
        with seeded(self.model, rng) as model:
            return np.stack([arguments.predict(model, deterministic)[0] for _ in range(draws)])

    def _agrees_with_predict(self, probes: PredictArguments) -> bool:
        try:
            theirs, _ = probes.predict(self.model, deterministic=True)
        except Exception:  # A custom network may reject made-up observations, which shows nothing.
            return True
        try:
            ours, _ = model_decision(self.model, self._family, *probes)
        except UnknownProbabilitiesError:
            return False
        return bool(are_likeliest(theirs, ours).all())

    def _blank_lstm(self, n_rows: int) -> Batch:
        if self._family != "recurrent":
            return None
        layers, _, width = network_of(self.model).lstm_hidden_state_shape
        return (np.zeros((n_rows, layers, width), np.float32),) * 2

    def _prepare(self, context: Context) -> tuple[Batch, Batch, Batch]:
        """The network's observations, the frames to keep, and the LSTM state to start from."""
        if not self.uses_memory:
            return *self.preprocessing.build(context.observations, None, None), None
        require_memory(context)
        starts = context.steps == 0
        frames, lstm = (None, None) if context.memory is None else context.memory
        observations, frames = self.preprocessing.build(context.observations, starts, frames)
        if lstm is not None:
            lstm = map_leaves(lambda part: np.where(starts[:, None, None], 0, part), lstm)
        return observations, frames, lstm or self._blank_lstm(len(context))

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the env and the buffers, which a worker neither needs nor can unpickle."""
        if self.model is network_of(self.model):
            return vars(self)
        state = vars(self.model)
        kept = _NEEDED_TO_ACT if self._own is None else state.keys() - _ONLY_FOR_TRAINING
        model = object.__new__(type(self.model))
        vars(model).update({name: value for name, value in state.items() if name in kept})
        return {**vars(self), "model": model}

    def _is_batch(self, observation: Batch, episode_start: Any) -> bool:
        key, part = next(iter(self.preprocessing.parts.items()))
        if self.observation_space is not None and part.n_frames > 1:
            return super()._is_batch(observation, episode_start)
        shape, singles = np.shape(by_key(observation).get(key, ())), part.frame_axes
        return shape not in singles and shape[1:] in singles

    def _describe(self) -> str:
        words = [type(self.model).__name__]
        words += ["normalised observations"] * self.preprocessing.normalised
        words += [f"{self.preprocessing.n_frames} frames"] * (self.preprocessing.n_frames > 1)
        words += ["by its own predict"] * self.samples_only
        draws = self._family != "greedy" or hasattr(self.model, "exploration_rate")
        return ", ".join([*words, "sampling" if draws or self.samples_only else "deterministic"])

    def _stacking_remedy(self, space: Space) -> str:
        own, raw = leaf_spaces(self.model.observation_space)[0], leaf_spaces(space)[0]
        for n_frames in range(1, _DEEPEST_STACK + 1):
            if n_frames != self.preprocessing.n_frames and ArrayPreprocessing(
                own, n_frames, None
            ).accepts(raw):
                return (
                    f"If the model reads {n_frames} of these observations at a time, pass "
                    f"as_policy(model, frame_stack={n_frames}). If not, use its own env."
                )
        return ""


def refuse_held_noise(model: Any) -> None:
    if getattr(actor_of(network_of(model)), "use_sde", False):
        raise UnknownProbabilitiesError(
            "The model explores with gSDE, whose noise persists: its predict repeats one draw for "
            "ever, and does not sample. Use as_policy(model, deterministic=True), with noise=... "
            "to explore."
        )


def refuse_nonzero_start(model: Any) -> None:
    for space in [model.action_space, *leaf_spaces(model.observation_space)]:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and any(choices(space)[1]):
            raise PolicyError(
                f"Stable-Baselines3 ignores the start of {space}, so the model's numbers are not "
                "the env's. Wrap the env so that its spaces start at 0, and train on that."
            )


class OwnPredict:
    """Calls `predict` row by row, since an override need not treat the rows of a batch apart."""

    def __init__(self, probes: PredictArguments, model: Any) -> None:
        self._single, model = True, copy.copy(model)
        try:
            forwards, _ = self._ask(model, probes, True)
        except IndexError, TypeError, ValueError:  # It is written for the batches of a VecEnv.
            self._single = False
            forwards, _ = self._ask(model, probes, True)
        backwards, _ = self._ask(model, take(tuple(probes), slice(None, None, -1)), True)
        if not np.allclose(forwards, backwards[::-1]):
            raise PolicyError(_REMEMBERS)

    def decide(self, model: Any, arguments: PredictArguments) -> Decision:
        lstm = None if arguments.lstm is None else self._ask(model, arguments, True)[1]
        return Decision(_Predicted(partial(self._draw, model), tuple(arguments)), lstm)

    def _draw(self, model: Any, inputs: Batch, rng: np.random.Generator | None) -> Array:
        if not count_rows(inputs):
            return np.zeros((0, *model.action_space.shape), model.action_space.dtype)
        if rng is None:
            return self._ask(model, inputs, True)[0]
        with seeded(model, rng) as clone:
            return self._ask(clone, inputs, False)[0]

    def _ask(self, model: Any, inputs: Batch, deterministic: bool) -> tuple[Array, Batch]:
        rows = (take(tuple(inputs), slice(row, row + 1)) for row in range(count_rows(inputs)))
        answers = [
            PredictArguments(*row).predict(model, deterministic, self._single) for row in rows
        ]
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
