"""A regression for the next state, joined to learned rules for reward and termination."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.dynamics.base import Dynamics, Outcome, Query
from gym_ope.dynamics.motion import Changes, Motion
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.payoff import LEARNED, Given, Payoff
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners.cross_fitting import Examples, Inputs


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
        self,
        query: Query,
        inputs: Inputs,
        after: Array,
        rng: np.random.Generator | None,
        given: Given = LEARNED,
    ) -> tuple[Array, Array]:
        rewards, ended = self.usual(inputs, after, query.fits, rng, given)
        last = np.flatnonzero(query.steps == self._transitions.log.data.horizon - 1)
        if len(last) and self._closing is not self.usual:
            closing = self._closing(inputs.take(last), after[last], query.fits[last], rng)
            rewards[last], ended[last] = closing
        return rewards, ended

    def given(
        self, query: Query, after: Batch, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """The same, from observations."""
        transitions = self._transitions
        return self(query, transitions.asked(query), transitions.coordinates.encode(after), rng)


class Forecast(NamedTuple):
    """The mean scaled changes, the units of their noise, and what is known of the payoff.

    A column that `stays` exactly as it is with some chance has that change only otherwise.
    """

    changes: Array
    deviations: Array | float = 1.0
    payoff: Given = LEARNED
    stays: Array | None = None

    def mean(self, changes: Changes) -> Array:
        if self.stays is None:
            return self.changes
        return np.asarray(self.changes + self.stays * (changes.none - self.changes))


class LearnedDynamics(Dynamics):
    def __init__(self, motion: Motion, rules: Rules) -> None:
        super().__init__(motion.changes.transitions)
        self.motion, self.rules = motion, rules
        self.name, self.is_slow = motion.family.name, motion.family.is_slow
        self.is_drawn = self.coordinates.is_reduced
        self.is_slow |= self.transitions.log.knowledge.simulator is not None

    def predict(self, query: Query) -> Outcome:
        return self._outcome(query, None)

    def sample(self, query: Query, rng: np.random.Generator) -> Outcome:
        return self._outcome(query, rng)

    def mean_states(self, query: Query) -> Array:
        inputs, changes = self.transitions.asked(query), self.motion.changes
        return changes.apply(inputs.states, self.step(inputs, query.fits).mean(changes)[None])

    def step(self, inputs: Inputs, members: Array) -> Forecast:
        return Forecast(self.motion.predictor(inputs, members))

    @property
    def payoff_name(self) -> str:
        return self.rules.usual.named()

    @cached_property
    def noise(self) -> Noise:
        motion, coordinates = self.motion, self.coordinates
        examples = motion.changes.examples
        if motion.family.interpolates:
            return Noise(examples.inputs, np.zeros((1, 1)))
        step = self.step(examples.inputs, examples.held_out_members)
        residuals = motion.changes.misses(step.changes) / step.deviations
        for column in [] if step.stays is None else np.flatnonzero(step.stays.any(axis=0)):
            moved = np.abs(examples.targets[:, column] - motion.changes.none[column]) > 1e-9
            residuals[~moved, column] = np.resize(residuals[moved, column], (~moved).sum())
        shares = self.noise_shares(examples, motion.changes.misses(step.mean(motion.changes)))
        return Noise(
            examples.inputs, shares * coordinates.numeric * ~coordinates.binary * residuals
        )

    def noise_shares(self, examples: Examples, residuals: Array) -> Array:
        return random_share(examples, residuals)

    def _outcome(self, query: Query, rng: np.random.Generator | None) -> Outcome:
        coordinates, inputs, changes = (
            self.coordinates,
            self.transitions.asked(query),
            self.motion.changes,
        )
        step = self.step(inputs, query.fits)
        noise = 0.0 if rng is None else step.deviations * self.noise(inputs, rng, changes.n_draws)
        if changes.gaps:  # What is not measured brings no news.
            counts, has_news = changes.gaps.after(query, rng)
            noise = noise * has_news
        after = changes.apply(inputs.states, step.changes[None] + noise)
        if step.stays is not None:
            draws = 0.5 if rng is None else rng.random(after.shape)
            after = np.where(draws < step.stays, inputs.states, after)
        if changes.gaps:
            after[:, changes.gaps.counts] = counts
        observations = coordinates.decode(after, rng)
        if not coordinates.is_reduced:
            after = coordinates.encode(observations)
        return Outcome(observations, *self.rules(query, inputs, after, rng, step.payoff))
