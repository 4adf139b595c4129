"""Cross-fitting: which rows each model learns from, and which it scores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, chunks, take
from gym_ope.parallel import spread

FOLDS = 5
_TWO_FOLDS = 50_000  # rows, from which half of them fit about as well as more would
_USUAL_WIDTH = 512  # values that a predictor works with for each row


class Split(NamedTuple):
    """Model f is trained on the rows `training[:, f]`; model `scorer[i]` scores row i.

    A log's split has a row for each episode, and `take(episodes)` gives one for each step.
    """

    training: Array
    scorer: Array

    def take(self, rows: Array) -> Split:
        return Split(self.training[rows], self.scorer[rows])

    def training_rows(self) -> list[Array]:
        """Each model's. One that would have none takes them all."""
        return [np.flatnonzero(used | ~used.any()) for used in self.training.T]

    def fit[Sample, Model](
        self, learn: Callable[[Sample], Model], sample: Callable[[Array], Sample]
    ) -> list[Model]:
        """`learn(sample(training rows))` for each model. Only `learn` runs in the workers."""
        return list(spread(learn, map(sample, self.training_rows())))

    def held_out(self, predict: Callable[[int, Array], Array], width: int) -> Array:
        """(N, ...): `predict(model, rows)` for each row by its scorer.

        It is asked for a few rows at a time, as suits a matrix of this `width`.
        """
        parts = [
            predict(model, rows[part])
            for model, rows in by_value(self.scorer)
            for part in chunks(len(rows), width)
        ]
        by_model = np.concatenate(parts) if parts else np.zeros(0)
        predictions = np.empty_like(by_model)
        predictions[np.argsort(self.scorer, kind="stable")] = by_model
        return predictions

    def own(self, values: Array, rows: Array) -> Array:
        """The held-out entries of (rows, models) values."""
        return np.asarray(values[np.arange(len(rows)), self.scorer[rows]])


def count_folds(n_rows: int, usual: int = FOLDS) -> int:
    return usual if n_rows < _TWO_FOLDS else 2


def random_folds(units: Array, count: int, rng: np.random.Generator) -> Split:
    """Episodes with the same number in `units` share a fold."""
    if count < 2:
        raise ValueError(f"n_folds={count} leaves nothing to fit on. Give at least 2.")
    count = min(count, n_units := int(units.max()) + 1)
    scorer = (rng.permutation(n_units) % count)[units]
    return Split(scorer[:, None] != np.arange(count), scorer)


class Inputs(NamedTuple):
    """What a regression sees. `action_index` numbers the action among few, and is else 0.

    `items` numbers it where there are too many for a column each. `hints` are further columns
    that the user's knowledge gives, such as a simulator's answer.
    """

    states: Array
    actions: Array
    action_index: Array
    items: Array | None = None
    hints: Array | None = None

    def take(self, rows: Array | slice) -> Inputs:
        return Inputs(*take(tuple(self), rows))

    def given(self) -> Array:
        """All but the actions."""
        return self.states if self.hints is None else np.hstack([self.states, self.hints])

    def joined(self) -> Array:
        return np.concatenate([self.given(), self.actions], axis=1)


class Examples(NamedTuple):
    """A regression problem. Member m learns from the rows of the groups `training[m]`.

    Member 0 is fitted on everything, and each of the next leaves one group out.
    """

    inputs: Inputs
    targets: Array
    groups: Array
    training: Array
    n_listed: int
    weights: Array | None = None

    def take(self, rows: Array | slice) -> Examples:
        weights = None if self.weights is None else self.weights[rows]
        picked = self.inputs.take(rows), self.targets[rows], self.groups[rows]
        return Examples(*picked, self.training, self.n_listed, weights)

    def variables(self, inputs: Inputs) -> Array:
        """Listed actions are left out, since each has a fit of its own."""
        return inputs.given() if self.n_listed > 1 else inputs.joined()

    @property
    def split(self) -> Split:
        return Split(self.training.T[self.groups], self.held_out_members)

    def rows_of(self, member: int) -> Array:
        return self.split.training_rows()[member]

    @property
    def held_out_members(self) -> Array:
        return np.asarray(1 + self.groups)


# (inputs, the member for each row) -> (N, targets)
type Predictor = Callable[[Inputs, Array], Array]
type Learner = Callable[[Examples], Predictor]


def held_out(predictor: Predictor, examples: Examples) -> Array:
    """(N, targets) predictions by the members that have not seen these examples."""

    def predict(member: int, rows: Array) -> Array:
        return predictor(examples.inputs.take(rows), np.full(len(rows), member))

    return examples.split.held_out(predict, _USUAL_WIDTH)
