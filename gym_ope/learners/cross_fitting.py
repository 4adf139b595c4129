"""Which rows each member of a fit learns from, and which it scores."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from gym_ope.batches import Array, take

FOLDS = 5
_TWO_FOLDS = 50_000  # rows, from which half of them fit about as well as more would


class Split(NamedTuple):
    """Model f is trained on the episodes `training[:, f]`; model `scorer[i]` scores episode i."""

    training: Array
    scorer: Array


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

    def take(self, rows: Array | slice) -> "Inputs":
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

    def take(self, rows: Array | slice) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        picked = self.inputs.take(rows), self.targets[rows], self.groups[rows]
        return Examples(*picked, self.training, self.n_listed, weights)

    def variables(self, inputs: Inputs) -> Array:
        """Listed actions are left out, since each has a fit of its own."""
        return inputs.given() if self.n_listed > 1 else inputs.joined()

    def rows_of(self, member: int) -> Array:
        """Falls back on every row where the member would have none."""
        rows = np.flatnonzero(self.training[member, self.groups])
        return rows if len(rows) else np.arange(len(self.groups))

    def member_rows(self) -> list[Array]:
        return [self.rows_of(member) for member in range(len(self.training))]

    @property
    def held_out_members(self) -> Array:
        return np.asarray(1 + self.groups)


# (inputs, the member for each row) -> (N, targets)
Predictor: TypeAlias = Callable[[Inputs, Array], Array]
Learner: TypeAlias = Callable[[Examples], Predictor]


def held_out(predictor: Predictor, examples: Examples, rows: Array | None = None) -> Array:
    """Predictions by the members that have not seen these examples."""
    rows = np.arange(len(examples.groups)) if rows is None else rows
    members = examples.held_out_members
    parts = np.array_split(rows, len(rows) // 2048 + 1)
    return np.concatenate([predictor(examples.inputs.take(part), members[part]) for part in parts])
