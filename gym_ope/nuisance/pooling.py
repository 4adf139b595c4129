"""What a table says about the state-action pairs that its log never shows."""

import numpy as np

from gym_ope.batches import Array

_MOST_ACTION_EFFECTS = 32
_SHRINKAGE = 2.0  # in pairs


class Pooling:
    """Q(s, a) = the state's level + beta . x(s, a), fitted on the seen pairs of each model.

    x holds the action, the target's probability of it and its share of the state's visits, so an
    unseen action counts as no better than the like of it are elsewhere. An unseen state takes the
    level of the rarely seen ones.
    """

    def __init__(self, visits: Array, policy: Array) -> None:
        """`visits` is (S, A, F) and `policy` is (S, A)."""
        self.unseen = visits == 0
        self._sees_all = not self.unseen.any()
        visits = np.moveaxis(visits, 2, 0)
        totals = visits.sum(axis=2)
        self._known = totals > 0
        rarity = self._known / np.maximum(totals, 1)
        self.rarity = rarity / np.maximum(rarity.sum(axis=1, keepdims=True), 1e-300)
        # A pair's value has noise that visits average out, and a part that they do not.
        precision = visits / (visits + 1)
        self._shares = precision / np.maximum(precision.sum(axis=2, keepdims=True), 1e-300)
        self._traits = [policy[None], visits / np.maximum(totals, 1)[:, :, None]]
        if policy.shape[1] <= _MOST_ACTION_EFFECTS:
            self._traits += list(np.eye(policy.shape[1])[:, None, None])
        models, states, actions = self._seen = np.nonzero(visits)
        centred = np.column_stack(
            [
                np.broadcast_to(trait, visits.shape)[self._seen] - self._mean(trait)[models, states]
                for trait in self._traits
            ]
        )
        self._solvers = []
        for model in range(len(visits)):
            own = models == model
            weighted = centred[own].T * precision[self._seen][own]
            gram = weighted @ centred[own] + _SHRINKAGE * np.eye(len(self._traits))
            self._solvers.append((states[own], actions[own], np.linalg.solve(gram, weighted)))

    def fill(self, q: Array) -> Array:
        """(S, A, F) values, with the unseen ones predicted."""
        if self._sees_all:
            return q
        by_model = q.transpose(2, 0, 1)
        betas = np.array(
            [
                solver @ values[states, actions]
                for values, (states, actions, solver) in zip(by_model, self._solvers, strict=True)
            ]
        )[:, :, None, None]
        effects = betas[:, 0] * self._traits[0] + betas[:, 1] * self._traits[1]
        if len(self._traits) > 2:
            effects += betas[:, None, 2:, 0, 0]
        levels = self._mean(by_model - effects)
        levels = np.where(self._known, levels, (self.rarity * levels).sum(axis=1, keepdims=True))
        guesses = (levels[:, :, None] + effects).transpose(1, 2, 0)
        low = q.min(axis=(0, 1), where=~self.unseen, initial=np.inf)
        high = q.max(axis=(0, 1), where=~self.unseen, initial=-np.inf)
        guesses = np.where(low <= high, np.minimum(np.maximum(guesses, low), high), 0.0)
        return np.where(self.unseen, guesses, q)

    def _mean(self, values: Array) -> Array:
        return np.asarray((self._shares * values).sum(axis=2))
