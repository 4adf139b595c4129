"""States and actions as the numbers that a regression of the dynamics reads."""

from functools import partial

import numpy as np

from gym_ope.batches import Array, concatenate, leaves, some_rows, take
from gym_ope.dynamics.functions import FunctionModel
from gym_ope.dynamics.model import State
from gym_ope.learners.cross_fitting import Inputs
from gym_ope.learners.encoder import MOST_LEVELS, Encoder
from gym_ope.nuisance.features import narrow_encoder, telling_columns
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import count_actions, number_actions

MOST_ROWS = 20_000  # that a regression learns from
_MOST_LISTED = 8
_SAMPLE_VALUES = 2**23


class InputEncoder:
    """Fitted to a log, of which it keeps only means, scales and categories.

    Attributes:
        coordinates: Encodes observations as (N, D) standard coordinates.
        n_listed: How many actions have a fit each; 1 where they are many, or not finite.
        n_items: How many actions there are, if too many for a column each; otherwise 0.
        simulator: The user's imperfect model, whose standardised answers are further inputs.
    """

    def __init__(self, log: FittedLog) -> None:
        data, knowledge = log.data, log.knowledge
        most = max(_SAMPLE_VALUES // sum(leaf[0].size for leaf in leaves(data.observations)), 256)
        rows = some_rows(data.n_steps, min(most, 50_000) // 2, log.rng("coordinates"))
        sample = concatenate([take(data.observations, rows), take(data.next_observations, rows)])
        screen = partial(telling_columns, log)
        self.coordinates = Encoder(sample, data.observation_space, screen=screen)
        self._space, self._described = data.action_space, knowledge.action_features
        self._actions = narrow_encoder(data.actions, data.action_space, log.rng("actions"))
        count = count_actions(data.action_space) or 0
        self.n_listed = count if 0 < count <= _MOST_LISTED and self._described is None else 1
        self.n_items = count if count > MOST_LEVELS else 0
        self.simulator = None
        if knowledge.simulator is not None:
            self.simulator = FunctionModel(knowledge.simulator, log)
            rows = rows[:: len(rows) // 2000 + 1]
            logged = State(data.observations, data.steps).take(rows), data.actions[rows]
            answers = self.simulator.mean_answers(*logged, self.coordinates)
            self._usual_answers = answers.mean(axis=0), answers.std(axis=0)

    def __call__(self, state: State, actions: Array) -> Inputs:
        """All that a regression is given."""
        inputs = self.pairs(self.coordinates.encode(state.observations), actions)
        return inputs._replace(hints=self.hints(state, actions))

    def pairs(self, states: Array, actions: Array) -> Inputs:
        """Encoded states with their actions, and no hints."""
        if self.n_listed > 1:
            index = number_actions(actions, self._space)
            return Inputs(states, np.eye(self.n_listed)[index], index)
        items = number_actions(actions, self._space) if self.n_items else None
        if self._described is None:
            encoded = self._actions.encode(actions)
        else:
            encoded = self._described[number_actions(actions, self._space)]
        return Inputs(states, encoded, np.zeros(len(states), np.int64), items)

    def hints(self, state: State, actions: Array) -> Array | None:
        if self.simulator is not None:
            answers = self.simulator.mean_answers(state, actions, self.coordinates)
            mean, scale = self._usual_answers
            state = state.with_covariates((answers - mean)[:, scale > 1e-6] / scale[scale > 1e-6])
        return state.covariates

    @property
    def action_ranks(self) -> Array:
        """The matrix from encoded finite actions to their places in order, from -2 to 2."""
        if self._described is not None:
            return self._described.T[:, :0]
        return self._actions.ranks if self.n_listed == 1 else np.linspace([-2], [2], self.n_listed)
