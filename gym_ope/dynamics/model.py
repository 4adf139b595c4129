"""What a model of a process is, and how one model wraps another."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, count_rows, leaves, take
from gym_ope.data import Dataset
from gym_ope.dynamics.storage import flatten

# Member 0 has learned from every episode, and member m from all but fold m - 1.
type Member = int | Array
# A fitted model takes None for no noise: it then gives means, and the chance of terminating.
type Generator = np.random.Generator | None


class State(NamedTuple):
    """Where N episodes stand. Every array has a row for each.

    Attributes:
        observations: What a policy sees.
        steps: (N,) how many steps each has taken.
        memory: Whatever else the model carries: an array, or a dict or tuple of arrays.
    """

    observations: Batch
    steps: Array
    memory: Batch = None
    # A wrapper sets these for the model inside it. `covariates` (N, H) are further inputs. For
    # each entry of the next observation, (N, E), `fixed` is its value unless NaN, and `quiet`
    # says that it gets no noise.
    covariates: Array | None = None
    fixed: Array | None = None
    quiet: Array | None = None

    def take(self, rows: Array | slice) -> State:
        return State(*take(tuple(self), rows))

    def with_covariates(self, columns: Array) -> State:
        earlier = [] if self.covariates is None else [self.covariates]
        return self._replace(covariates=np.hstack([*earlier, columns]))


class Outcome(NamedTuple):
    """What one step gave: the next observations, (N,) rewards and (N,) flags."""

    observations: Batch
    rewards: Array
    terminated: Array


class Model(ABC):
    """Draws `(s', r, terminated)` given a state and an action, for a batch of episodes.

    Subclass it and write `step`, and also `start` if it has a memory. It holds no log, and keeps
    nothing between calls: all that it remembers of an episode is in the `State`.

    >>> class Counter(Model):
    ...     def step(self, state, actions, rng, member=0):
    ...         after = state.observations + actions
    ...         return State(after, state.steps + 1), Outcome(after, 1.0 * after, after > 9)
    >>> model = Counter()
    >>> model.step(model.start(np.array([0, 9])), np.array([1, 1]), None)[1].terminated
    array([False,  True])
    """

    name: str = "a model"
    # False where the rewards come from the user, and so owe nothing to the log.
    is_fitted: bool = True
    # True where a step costs enough that fewer rollouts should be run.
    is_slow: bool = False
    # True where observations are redrawn from a few components, and so differ from real ones.
    is_drawn: bool = False
    # True where member 0 is the mean of the others, whose spread then shows its error.
    is_ensemble: bool = False
    # The share of its residuals that is known to be its own error, and not noise.
    own_error: float = 0.0
    # The held-out error of each family that it was chosen among.
    families: dict[str, float] | None = None

    def start(self, observations: Batch) -> State:
        """The state of episodes that begin with these observations."""
        return State(observations, np.zeros(count_rows(observations), np.int64))

    @abstractmethod
    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        """One draw for each row. `member` picks one of an ensemble, for all rows or for each."""

    def observe(
        self, state: State, actions: Array, observations: Batch, member: Member = 0
    ) -> State:
        """The state once these `observations` have really followed.

        By default the memory is that which `step` leaves. Override this if yours depends on the
        new observation, as a filter's does.
        """
        memory = state.memory
        if leaves(memory):
            memory = self.step(state, actions, np.random.default_rng(0), member)[0].memory
        return State(observations, state.steps + 1, memory)

    def replay(self, episodes: Dataset, member: Member = 0) -> State:
        """Its state at each logged row, given what that episode had shown so far."""
        running = np.argsort(-episodes.lengths, kind="stable")  # Those still running come first.
        rows = episodes.offsets[running]
        state = self.start(take(episodes.observations, rows))
        if not leaves(state.memory):
            return State(episodes.observations, episodes.steps, state.memory)
        members = np.broadcast_to(member, episodes.n_steps)
        places, memories = [rows], [state.memory]
        for count in np.bincount(episodes.steps)[1:]:
            state, rows = state.take(slice(count)), rows[:count]
            seen = take(episodes.observations, rows + 1)
            state, rows = self.observe(state, episodes.actions[rows], seen, members[rows]), rows + 1
            places.append(rows)
            memories.append(state.memory)
        memory = take(concatenate(memories), np.argsort(np.concatenate(places)))
        return State(episodes.observations, episodes.steps, memory)

    def state_dict(self) -> dict[str, Any]:
        """All that it has learned, as arrays and plain values."""
        return flatten(self)

    def view(self, state: State) -> State:
        """The state as regressions read it: the best estimate of what is observed, with what is
        remembered as `covariates`."""
        return state

    def layer[Layer: Model](self, kind: type[Layer]) -> Layer | None:
        """The model of this kind, among this one and those that it wraps."""
        return self if isinstance(self, kind) else None

    def around(self, model: Model) -> Model:
        """The same wrappers, with `model` in place of the innermost."""
        return model


class Unfitted(Model):
    """What wrappers hold until a model has been fitted to the rows as they show them."""

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        raise RuntimeError("No model has been fitted yet.")


class Wrapper(Model):
    """A model around another, as Gymnasium's wrappers are envs around envs.

    It keeps a memory of its own, beside that of the `model` inside, and uses it to change what
    that model is shown. `note` says what it adds.
    """

    note: str

    def __init__(self, model: Model) -> None:
        self._wrap(model)

    @abstractmethod
    def first_memory(self, observations: Batch) -> Batch:
        """Its own memory at the start of an episode."""

    @abstractmethod
    def next_memory(self, state: State, actions: Array, observations: Batch) -> Batch:
        """Its own memory once these observations have followed."""

    @abstractmethod
    def shown(self, state: State) -> State:
        """What the model inside is given. Here and above, `state.memory` is its own."""

    def start(self, observations: Batch) -> State:
        inside = self.model.start(observations)
        return inside._replace(memory=(self.first_memory(observations), inside.memory))

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        own, inside = self.split(state)
        after, outcome = self.model.step(inside, actions, rng, member)
        memory = self.next_memory(own, actions, after.observations), after.memory
        return after._replace(memory=memory), outcome

    def observe(
        self, state: State, actions: Array, observations: Batch, member: Member = 0
    ) -> State:
        own, inside = self.split(state)
        own = State(observations, state.steps + 1, self.next_memory(own, actions, observations))
        inside = self.model.observe(inside, actions, self.shown(own).observations, member)
        return own._replace(memory=(own.memory, inside.memory))

    def view(self, state: State) -> State:
        return self.model.view(self.split(state)[1])

    def layer[Layer: Model](self, kind: type[Layer]) -> Layer | None:
        return super().layer(kind) or self.model.layer(kind)

    def around(self, model: Model) -> Self:
        wrapper = copy(self)
        wrapper._wrap(self.model.around(model))
        return wrapper

    def split(self, state: State) -> tuple[State, State]:
        """The state with its own memory, and that of the model inside."""
        own = state._replace(memory=state.memory[0])
        return own, self.shown(own)._replace(memory=state.memory[1])

    def _wrap(self, model: Model) -> None:
        self.model = model
        take_after(self, model)


def take_after(model: Model, other: Model) -> None:
    """Give a model the name and traits of the one that does its work."""
    for name in ("name", "is_fitted", "is_slow", "is_drawn", "is_ensemble", "own_error"):
        setattr(model, name, getattr(other, name))


def wrappers_of(model: Model) -> list[Wrapper]:
    """From the innermost outwards."""
    return [*wrappers_of(model.model), model] if isinstance(model, Wrapper) else []


def advanced(state: State, outcome: Outcome) -> tuple[State, Outcome]:
    """What `step` returns, for a model with no memory."""
    return State(outcome.observations, state.steps + 1), outcome


def each_member(state: State, member: Member) -> Array:
    return np.asarray(np.zeros(len(state.steps), np.int64) + member)
