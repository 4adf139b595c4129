"""Fitted action values, whatever represents them."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.inference.kernel import Control

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog


class Occupancy(NamedTuple):
    """For each logged row, sums over the steps t at which the target may take its transition.

    With w_t the marginal ratio `gamma^t d_t(s, a) / (logged visits to (s, a) an episode)`, these
    are the sums of w_t, w_t Q_t(s, a), w_t V_t(s) and w_t gamma V_{t+1}(s').
    """

    ratio: Array
    q: Array
    v: Array
    next_v: Array

    def residuals(self, rewards: Array) -> Array:
        """Each row's Bellman residual, weighted by how much the target relies on it."""
        return np.asarray(self.ratio * rewards + self.next_v - self.q)


class Fitted:
    """Q_t and V_t at the logged rows, each from the model of a `Split` that scores its episode."""

    name: str
    control: Control

    def action_values(self, rows: Array, actions: Array) -> Array:
        """Q at some logged rows, for any actions."""
        raise NotImplementedError


class Values(Fitted, ABC):
    """The same for any state and step, with the target's occupancy."""

    @abstractmethod
    def state_values(self, observations: Batch, step: int) -> Array:
        """The first model's V at one step."""

    @property
    @abstractmethod
    def occupancy(self) -> Occupancy:
        """Each row as seen by the model that scores its episode."""


def empty_control(log: FittedLog) -> Control:
    return Control(np.zeros(log.data.n_steps), np.zeros(log.data.n_steps), np.zeros(len(log.data)))


def bellman_residuals(log: FittedLog, control: Control) -> Array:
    """`r_t + gamma v_{t+1} - q_t` at each row."""
    following = np.roll(control.v, -1)
    following[log.last_rows] = control.cut
    return np.asarray(log.data.rewards + log.gamma * following - control.q)
