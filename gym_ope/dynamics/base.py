"""The protocol that every dynamics model follows."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, take
from gym_ope.dynamics.transitions import Query as Query
from gym_ope.dynamics.transitions import Transitions
from gym_ope.nuisance.log import Fits


class Outcome(NamedTuple):
    """What follows a query. `terminated` is a chance from `predict` and a flag from `sample`."""

    observations: Batch
    rewards: Array
    terminated: Array


class Deviations(NamedTuple):
    """Amounts for the next state (N, D), in standard coordinates, and for the reward (N,)."""

    states: Array
    rewards: Array


class Dynamics(Fits, ABC):
    """A batched model of one step. `name` says what it is, in a few words."""

    name: str
    # False for a user's own function that gives rewards too, and so owes nothing to the log.
    is_fitted: bool = True
    # True where a prediction costs enough that fewer rollouts should be run.
    is_slow: bool = False
    # True where observations are redrawn from a few components, and so differ from real ones.
    is_drawn: bool = False
    # True where member 0 is the mean of the others, whose spread then shows its error.
    is_ensemble: bool = False

    def __init__(self, transitions: Transitions) -> None:
        self.transitions, self.coordinates = transitions, transitions.coordinates

    @abstractmethod
    def predict(self, query: Query) -> Outcome:
        """The noise-free next observation, the mean reward and the chance of termination."""

    @abstractmethod
    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        """One draw for each row, with as much noise as the log shows."""

    @cached_property
    def own_error(self) -> float:
        """The share of its residuals that is known to be its own error, and not noise."""
        return 0.0

    def mean_states(self, query: Query) -> Array:
        """The mean next state in standard coordinates, which need not be a valid observation."""
        return self.coordinates.encode(self.predict(query).observations)

    def spread(self, query: Query, draws: int = 16) -> Deviations:
        """The standard deviation of `sample`, from this many draws."""
        rng = self.transitions.log.rng("spread")
        outcomes = [self.sample(query, rng) for _ in range(draws)]
        states = [self.coordinates.encode(outcome.observations) for outcome in outcomes]
        rewards = [outcome.rewards for outcome in outcomes]
        return Deviations(np.std(states, axis=0, ddof=1), np.std(rewards, axis=0, ddof=1))

    def held_out(self, rows: Array) -> Query:
        """These logged rows, each put to a refit that has not seen its episode."""
        return self.transitions.logged(rows)._replace(
            members=self.transitions.held_out_members[rows]
        )

    @cached_property
    def residuals(self) -> Deviations:
        """Logged minus held-out prediction, at every logged row; 0 where no next state is known."""
        data, encode = self.transitions.log.data, self.coordinates.encode
        states, rewards = [], []
        for rows in self.transitions.in_chunks(np.arange(data.n_steps)):
            guess = self.predict(self.held_out(rows))
            errors = encode(take(data.next_observations, rows)) - encode(guess.observations)
            states.append(errors * self.transitions.has_successor[rows, None])
            rewards.append(data.rewards[rows] - guess.rewards)
        return Deviations(np.concatenate(states), np.concatenate(rewards))
