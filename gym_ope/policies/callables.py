"""Policies given as a function of the observation, and of the step, mask or history."""

import copy
import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from gym_ope.batches import Array, Batch, Space, count_rows, map_leaves, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.agreement import check_network
from gym_ope.policies.arrays import NamedInputs, Network, check_outputs, from_scores, from_tensor
from gym_ope.policies.base import Context, Decision, Policy
from gym_ope.policies.batching import ROWS_AT_ONCE, require_memory, unstack
from gym_ope.policies.distributions import Distribution, Sampled, point_mass
from gym_ope.policies.distributions.discrete import choices
from gym_ope.policies.randomness import RandomnessProbe

if TYPE_CHECKING:
    from gym_ope.data import Dataset

_EXTRAS = ("step", "mask", "history")


class CallablePolicy(Policy):
    """A function that returns an action, a score for each, or (if batched) a `Distribution`.

    With `samples_only=None`, one that returns actions is asked again to see if it samples them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        action_space: Space,
        batched: bool = False,
        samples_only: bool | None = None,
        name: str | None = None,
        outputs: str | None = None,
        made_greedy: bool = False,
    ) -> None:
        check_outputs(outputs, action_space)
        self.action_space = action_space
        self._function, self._batched, self._outputs = function, batched, outputs
        self._made_greedy = made_greedy
        self._extras, self._takes_observation = _parameters(function)
        self.uses_step, self.uses_mask, self.uses_memory = (n in self._extras for n in _EXTRAS)
        self.samples_only = bool(samples_only)
        self._probe = RandomnessProbe() if samples_only is None else None
        self._name = name or f"function {getattr(function, '__name__', type(function).__name__)}"
        self.description = f"{self._name}, {'deterministic' if outputs == 'values' else 'sampling'}"

    def for_log(self, data: Dataset) -> Policy:
        super().for_log(data)
        policy = self
        if isinstance(self._function, NamedInputs) and data.layout is not None:
            policy = copy.copy(self)
            policy._function = self._function.reading(data.layout, data.observation_space)
        if isinstance(self._function, Network) and not self.samples_only:
            check_network(self._function, policy._distribution, data, self._made_greedy)
        return policy

    def decide(self, context: Context) -> Decision:
        inputs, memory = self._inputs(context)
        if not self.samples_only:
            answer = self._call(inputs)
            if isinstance(answer, Distribution):
                return Decision(answer, memory)
            if not self._turns_out_random(inputs, answer, context.visits):
                self.description = f"{self._name}, deterministic"
                return Decision(point_mass(answer, self.action_space), memory)
            self.samples_only, self.description = True, f"{self._name}, sampling"
        return Decision(Sampled(self._draw, inputs), memory)

    def _distribution(self, observations: Batch) -> Distribution:
        answer = self._call({"observation": observations})
        return answer if isinstance(answer, Distribution) else point_mass(answer, self.action_space)

    def _turns_out_random(self, inputs: Batch, actions: Array, visits: Array | None) -> bool:
        if self._probe is None or not len(actions):
            return False
        return self._probe.finds_randomness(self._act, inputs, actions, visits)

    def _inputs(self, context: Context) -> tuple[dict[str, Batch], Batch]:
        inputs, memory = {"observation": context.observations}, None
        if self.uses_step:
            inputs["step"] = context.steps
        if self.uses_mask:
            inputs["mask"] = self._masks(context)
        if self.uses_memory:
            inputs["history"], memory = _histories(context)
        return inputs, memory

    def _masks(self, context: Context) -> Array:
        masks = validation.masks(context.masks, len(context), self.action_space)
        if masks is None:
            return np.ones((len(context), sum(choices(self.action_space)[0])), bool)
        return masks

    def _draw(self, inputs: Batch) -> Array:
        firsts = range(0, max(count_rows(inputs), 1), ROWS_AT_ONCE)
        return np.concatenate([self._act(take(inputs, slice(i, i + ROWS_AT_ONCE))) for i in firsts])

    def _act(self, inputs: Batch) -> Array:
        answer = self._call(inputs)
        return answer.sample(self._rng) if isinstance(answer, Distribution) else answer

    def _call(self, inputs: Batch) -> Array | Distribution:
        n_rows = count_rows(inputs)
        if n_rows == 0:
            return np.zeros((0, *(self.action_space.shape or ())), self.action_space.dtype)
        inputs = map_leaves(np.array, inputs)  # The function may write to what it is given.
        if not self._batched:
            rows = enumerate(unstack(inputs))
            answers = [self._numbers(self._apply(one), row) for row, one in rows]
            return self._read(self._stack(answers))
        answer = self._apply(inputs)
        if isinstance(answer, Distribution):
            return answer
        values = self._numbers(answer)
        if values.shape[:1] != (n_rows,):
            raise PolicyError(
                f"The batched function returned the shape {values.shape} for {n_rows} "
                "observations. Return one row for each, or drop batched=True."
            )
        return self._read(values)

    def _apply(self, inputs: dict[str, Any]) -> Any:
        observation = inputs.pop("observation")
        if self._takes_observation:
            return self._function(observation, **inputs)
        return self._function(**inputs)

    def _numbers(self, answer: Any, row: int = 0) -> Array:
        if hasattr(answer, "detach"):  # a torch tensor
            answer = from_tensor(answer)
        try:
            # An array is copied, since the function may reuse its output buffer.
            values = np.array(answer) if isinstance(answer, np.ndarray) else np.asarray(answer)
        except ValueError:
            values = np.array(None)
        if values.dtype.kind not in "biuf":
            raise validation.RowError(
                f"The function returned {answer!r:.100}. {self._remedy()} If it calls "
                "model.predict, which returns a pair, pass the model itself.",
                row,
            )
        return values

    def _stack(self, answers: list[Array]) -> Array:
        """One array, in which actions become one-hot if other rows gave probabilities."""
        space = self.action_space
        if len({answer.shape for answer in answers}) > 1:
            for row, answer in enumerate(answers):
                with validation.rows_of(range(row, row + 1)):
                    read = self._read(answer[None])
                if isinstance(read, np.ndarray) and isinstance(space, Discrete):
                    answers[row] = np.arange(space.n) + space.start == read
                elif isinstance(read, np.ndarray):
                    answers[row] = read[0]
                else:
                    answers[row] = answer.ravel()
        return np.array(answers)

    def _read(self, values: Array) -> Array | Distribution:
        space, size = self.action_space, values[0].size
        shape = space.shape or ()
        if self._outputs not in (None, "actions"):
            return from_scores(values, self._outputs, space)
        if isinstance(space, Discrete) and size == space.n > 1 and self._outputs is None:
            return validation.from_probabilities([values.reshape(-1, size)], space)
        if size != math.prod(shape):
            raise validation.RowError(
                f"The function returned the shape {values.shape[1:]} for one observation. "
                + self._remedy()
            )
        return validation.actions(values.reshape(len(values), *shape), space)

    def _remedy(self) -> str:
        space = self.action_space
        if isinstance(space, Discrete):
            return f"Return an action of {space}, or {space.n} probabilities."
        kind = "floats" if isinstance(space, Box) else "integers"
        return f"Return an action of {space}: {kind} of shape {space.shape}."


def _parameters(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """The extras that `function` names, and whether it also takes the observation."""
    try:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    except ValueError:  # Some built-ins have no signature.
        return set(), True
    extras = set(signature.parameters).intersection(_EXTRAS)
    takes_observation = next(iter(signature.parameters), None) not in extras
    try:
        signature.bind(*[None] * takes_observation, **dict.fromkeys(extras))
    except TypeError as error:
        raise PolicyError(
            f"The function cannot be called as a policy: {error}. Give it one parameter for the "
            "observation, then any of step, mask and history."
        ) from None
    return extras, takes_observation


class Step(NamedTuple):
    observation: Any
    action: Any


class EpisodeHistory(Sequence[Step]):
    """The earlier (observation, action) pairs of an episode, oldest first.

    The histories of one episode share a list, so each step adds constant time and memory.
    """

    def __init__(self, steps: list[Step]) -> None:
        self._steps, self._length = steps, len(steps)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        picked = range(self._length)[index]
        return [self._steps[i] for i in picked] if isinstance(index, slice) else self._steps[picked]

    def extended(self, step: Step) -> EpisodeHistory:
        branches = len(self._steps) > self._length
        steps = self._steps[: self._length] if branches else self._steps
        steps.append(step)
        return EpisodeHistory(steps)


def _histories(context: Context) -> tuple[Array, Batch]:
    """Each row's history, and the memory from which the next one is built."""
    histories = np.fromiter((EpisodeHistory([]) for _ in range(len(context))), object)
    if (rows := np.flatnonzero(context.steps)).size:
        require_memory(context)
        past = context.take(rows)
        earlier, observations = past.memory
        steps = map(Step, unstack(observations), unstack(past.previous_actions), strict=True)
        histories[rows] = np.fromiter(
            map(EpisodeHistory.extended, earlier, steps, strict=True), object
        )
    return histories, (histories, map_leaves(np.array, context.observations))
