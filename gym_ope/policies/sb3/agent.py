"""An SB3 model as a `Policy`."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import set_random_seed

from gym_ope.batches import Array, Batch, Space, leaf_spaces, map_leaves, take
from gym_ope.errors import PolicyError, UnknownProbabilitiesError
from gym_ope.policies import validation
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import blank
from gym_ope.policies.distributions.discrete import choices
from gym_ope.policies.history import require_memory
from gym_ope.policies.sb3.archive import generators_preserved
from gym_ope.policies.sb3.inputs import Input, Inputs, by_key
from gym_ope.policies.sb3.networks import family_of, model_decision

# The deepest frame stack that the message for a mismatched space will suggest.
_DEEPEST_STACK = 64
_NEEDED_TO_ACT = {"policy", "observation_space", "action_space", "exploration_rate", "use_sde"}


class AgentPolicy(Policy):
    """What `model.predict` does with raw observations, once they are normalised and stacked.

    The weights and DQN's exploration rate are the model's own, and follow further training.
    """

    def __init__(
        self, model: Any, vec_normalize: Any = None, frame_stack: int | None = None
    ) -> None:
        refuse_nonzero_start(model)
        if any(weights.isnan().any() for weights in model.policy.parameters()):
            raise PolicyError(
                "The model's weights hold NaN. Use a checkpoint from before it diverged."
            )
        self.model, self.inputs = model, Inputs(model, vec_normalize, frame_stack)
        self.action_space = model.action_space
        # Stacked frames hide the raw space until an env or a log names it.
        stacks = self.inputs.n_frames > 1
        self.observation_space = None if stacks else model.observation_space
        self._family = family_of(model.policy)
        self.uses_mask = self._family == "maskable"
        self.uses_memory = stacks or self._family == "recurrent"
        self.description = self._describe()

    def check_observation_space(self, space: Space) -> None:
        if not self.inputs.accepts(space):
            own = self.model.observation_space
            raise validation.observation_mismatch(own, space, self._stacking_remedy(space))
        self.observation_space = space

    def decide(self, context: Context) -> Decision:
        if not len(context):  # SB3's networks cannot reshape an empty batch.
            one = self.decide(Context(blank(context.observations, 1), np.zeros(1, np.int64)))
            return Decision(one.distribution.take(slice(0)), take(one.memory, slice(0)))
        observations, frames, lstm = self._prepare(context)
        masks = context.masks if self.uses_mask else None
        masks = validation.masks(masks, len(context), self.action_space)
        distribution, lstm = model_decision(self.model, self._family, observations, masks, lstm)
        return Decision(distribution, (frames, lstm) if self.uses_memory else None)

    def agent_actions(
        self, context: Context, draws: int, rng: np.random.Generator, deterministic: bool = False
    ) -> Array:
        observations, _, lstm = self._prepare(context)
        options: dict[str, Any] = {"deterministic": deterministic}
        if lstm is not None:
            options["state"] = tuple(np.ascontiguousarray(part.swapaxes(0, 1)) for part in lstm)
        if self.uses_mask and context.masks is not None:
            options["action_masks"] = context.masks.copy()
        # DQN draws from its action space's generator, which the user's model keeps untouched.
        model = copy.copy(self.model)
        model.action_space = copy.deepcopy(model.action_space)
        actions = []
        with generators_preserved():
            seed = int(rng.integers(2**31))
            set_random_seed(seed)
            model.action_space.seed(seed)
            for _ in range(draws):
                if model.use_sde and not deterministic:
                    model.policy.reset_noise()  # As training does before every step.
                actions.append(model.predict(observations, **options)[0])
        return np.stack(actions)

    def _prepare(self, context: Context) -> tuple[Batch, Batch, Batch]:
        """The network's observations, the frames to keep, and the LSTM state to start from."""
        if not self.uses_memory:
            return *self.inputs.build(context.observations, None, None), None
        require_memory(context)
        starts, network = context.steps == 0, self.model.policy
        frames, lstm = (None, None) if context.memory is None else context.memory
        observations, frames = self.inputs.build(context.observations, starts, frames)
        if lstm is not None:
            lstm = map_leaves(lambda part: np.where(starts[:, None, None], 0, part), lstm)
        elif self._family == "recurrent":
            layers, _, width = network.lstm_hidden_state_shape
            lstm = (np.zeros((len(context), layers, width), np.float32),) * 2
        return observations, frames, lstm

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the env and the buffers, which a worker neither needs nor can unpickle."""
        model = object.__new__(type(self.model))
        vars(model).update({k: v for k, v in vars(self.model).items() if k in _NEEDED_TO_ACT})
        return {**vars(self), "model": model}

    def _is_batch(self, observation: Batch, episode_start: Any) -> bool:
        key, part = next(iter(self.inputs.parts.items()))
        if self.observation_space is not None and part.n_frames > 1:
            return super()._is_batch(observation, episode_start)
        shape, singles = np.shape(by_key(observation).get(key, ())), part.joints
        return shape not in singles and shape[1:] in singles

    def _describe(self) -> str:
        words = [type(self.model).__name__]
        words += ["normalised observations"] * self.inputs.normalised
        words += [f"{self.inputs.n_frames} frames"] * (self.inputs.n_frames > 1)
        samples = self._family != "greedy" or hasattr(self.model, "exploration_rate")
        return ", ".join([*words, "sampling" if samples else "deterministic"])

    def _stacking_remedy(self, space: Space) -> str:
        own, raw = leaf_spaces(self.model.observation_space)[0], leaf_spaces(space)[0]
        for n_frames in range(1, _DEEPEST_STACK + 1):
            if n_frames != self.inputs.n_frames and Input(own, n_frames, None).accepts(raw):
                return (
                    f"If the model reads {n_frames} of these observations at a time, pass "
                    f"as_policy(model, frame_stack={n_frames}). If not, use its own env."
                )
        return ""


def refuse_persistent_noise(model: Any) -> None:
    """gSDE has per-step probabilities only if its noise matrix is redrawn before every step."""
    if not model.use_sde or model.sde_sample_freq == 1:
        return
    if hasattr(model, "train_freq"):
        redrawn = model.train_freq.frequency == 1 and model.train_freq.unit.value == "step"
    else:
        redrawn = model.n_steps == 1
    if not redrawn:
        raise UnknownProbabilitiesError(
            "The model explores with gSDE, whose noise persists from step to step, so its actions "
            "have no per-step probabilities. Use as_policy(model, deterministic=True), with "
            "noise=... to explore, or train with sde_sample_freq=1."
        )


def refuse_nonzero_start(model: Any) -> None:
    for space in [model.action_space, *leaf_spaces(model.observation_space)]:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and any(choices(space)[1]):
            raise PolicyError(
                f"Stable-Baselines3 ignores the start of {space}, so the model's numbers are not "
                "the env's. Wrap the env so that its spaces start at 0, and train on that."
            )
