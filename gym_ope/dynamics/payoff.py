"""Termination and reward, learned from the state, the action and the next state."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.dynamics.candidates import widened
from gym_ope.dynamics.endings import Ending
from gym_ope.dynamics.rewards import FEWEST_OF_A_KIND, Reward
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Inputs

_CLOSE_ENOUGH = 1e-3  # a share of the variance of the rewards that do not terminate


class Given(NamedTuple):
    """Another model's chances of ending, and its mean rewards for steps that go on and that end."""

    endings: Array | None = None
    running: Array | None = None
    final: Array | None = None


LEARNED = Given()


class Payoff:
    """The rules of the steps that the flagged rows teach."""

    def __init__(self, transitions: Transitions, teachers: Array) -> None:
        teachers = teachers | ~teachers.any()
        self.ending = Ending(transitions, teachers)
        self._running, self._final = _rewards(transitions, teachers)

    def named(
        self, ending: str | None = None, running: str | None = None, final: str | None = None
    ) -> str:
        """What it is, with these models in place of its own."""
        running, final = running or self._running.name, final or self._final.name
        reward = running if running == final else f"{running}, and at an ending {final}"
        return f"reward: {reward}; termination: {ending or self.ending.fit.name}"

    def __call__(
        self,
        inputs: Inputs,
        after: Array,
        members: Array,
        rng: np.random.Generator | None,
        given: Given = LEARNED,
    ) -> tuple[Array, Array]:
        """Rewards and termination flags; with no `rng`, their means."""
        wide = widened(inputs, after, 0.0)
        chances = self.ending.fit(wide, members) if given.endings is None else given.endings
        ended = chances.clip(0, 1) if rng is None else rng.random(len(chances)) < chances
        rewards = self._running(wide, members, rng, given.running)
        if len(rows := np.flatnonzero(ended)):
            wide.states[:, -1] = 1
            final = self._final(wide.take(rows), members[rows], rng, take(given.final, rows))
            rewards[rows] += ended[rows] * (final - rewards[rows])
        return rewards, ended

    def means(self, inputs: Inputs, after: Array, members: Array) -> Given:
        going, ended = widened(inputs, after, 0.0), widened(inputs, after, 1.0)
        chances = self.ending.fit(going, members).clip(0, 1)
        return Given(chances, self._running(going, members), self._final(ended, members))


def _rewards(transitions: Transitions, teachers: Array) -> tuple[Reward, Reward]:
    """The rules for steps that go on, and for those that terminate.

    A prize or a penalty often replaces the usual reward, and then has a rule of its own.
    """
    data, joint = transitions.log.data, Reward(transitions, teachers)
    kinds = teachers & ~data.terminated, teachers & data.terminated
    counts = [np.count_nonzero(kind) for kind in kinds]
    if min(counts) < FEWEST_OF_A_KIND:
        return joint, joint
    running, final = (data.rewards[kind] for kind in kinds)
    stands_out = np.mean((final - running.mean()) ** 2) > 9 * running.var()
    if not stands_out or joint.error <= _CLOSE_ENOUGH * running.var() + 1e-9 * final.var():
        return joint, joint
    apart = Reward(transitions, kinds[0]), Reward(transitions, kinds[1])
    is_better = np.average([rule.error for rule in apart], weights=counts) < 0.9 * joint.error
    return apart if is_better else (joint, joint)
