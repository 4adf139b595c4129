"""A regression for the next state, joined to learned rules for reward and termination."""

from functools import cached_property

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.motion import Motion
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.payoff import Payoff
from gym_ope.dynamics.transitions import Inputs, Transitions


class Rules:
    """Reward and termination at any step. The horizon's last step may have rules of its own."""

    def __init__(self, transitions: Transitions) -> None:
        self._transitions = transitions

    @cached_property
    def usual(self) -> Payoff:
        return Payoff(self._transitions, self._transitions.log.pools[0])

    @cached_property
    def _closing(self) -> Payoff:
        teachers = self._transitions.log.pools[1]
        return self.usual if teachers.all() else Payoff(self._transitions, teachers)

    def __call__(
        self, query: Query, inputs: Inputs, after: Array, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        rewards, ended = self.usual(inputs, after, query.fits, rng)
        last = np.flatnonzero(query.steps == self._transitions.log.data.horizon - 1)
        if len(last) and self._closing is not self.usual:
            closing = self._closing(inputs.take(last), after[last], query.fits[last], rng)
            rewards[last], ended[last] = closing
        return rewards, ended

    def given(
        self, query: Query, after: Batch, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """The same, from observations."""
        encode = self._transitions.coordinates.encode
        inputs = self._transitions.inputs(encode(query.observations), query.actions)
        return self(query, inputs, encode(after), rng)


class LearnedDynamics(Dynamics):
    def __init__(self, motion: Motion, rules: Rules) -> None:
        super().__init__(motion.changes.transitions)
        self.motion, self.rules = motion, rules
        self.name, self.is_slow = motion.family.name, motion.family.is_slow
        self.is_drawn = self.coordinates.is_reduced

    def predict(self, query: Query) -> Outcome:
        return self._outcome(query, None)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._outcome(query, rng)

    def mean_states(self, query: Query) -> Array:
        return self.motion(self._inputs(query), query.fits)

    @cached_property
    def noise(self) -> Noise:
        motion = self.motion
        examples = motion.changes.examples.take(motion.checked)
        if motion.family.interpolates:
            return Noise(examples.inputs, np.zeros((1, 1)))
        share = random_share(examples, motion.residuals) * self.coordinates.numeric
        return Noise(examples.inputs, share * motion.residuals)

    def _inputs(self, query: Query) -> Inputs:
        return self.transitions.inputs(self.coordinates.encode(query.observations), query.actions)

    def _outcome(self, query: Query, rng: np.random.Generator | None) -> Outcome:
        coordinates, inputs = self.coordinates, self._inputs(query)
        noise = 0.0 if rng is None else self.noise(inputs, rng, self.motion.changes.n_draws)
        after = self.motion(inputs, query.fits, noise)
        observations = coordinates.decode(after, rng)
        if not coordinates.is_reduced:
            after = coordinates.encode(observations)
        return Outcome(observations, *self.rules(query, inputs, after, rng))
