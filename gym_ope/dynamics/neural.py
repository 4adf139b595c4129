"""Dynamics from networks, where each column is left to whatever predicts it best."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.learned import Forecast, LearnedDynamics
from gym_ope.dynamics.motion import Motion
from gym_ope.dynamics.multitask import MOST_CHECKED, Networks, TrainingSet
from gym_ope.dynamics.noise import random_share
from gym_ope.dynamics.payoff import Given
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs
from gym_ope.learners.designs import deep_design, sparse_design

_SIZEABLE = 0.01  # of a change's deviation
_APART_ON_NOISE = 0.2  # how far networks differ, as a share of a residual that is all noise
_LEAST_NOISE, _LEAST_OWN_ERROR = 0.5, 0.08
_CLOSE_FIT = 0.05  # of a change's variance
_FEW_INPUTS, _SPARSER = 32, 3.0  # the second is a factor on the lasso
_FAR_BETTER = 0.85  # a share of the simpler model's typical error


class NeuralDynamics(LearnedDynamics):
    """Exact laws come first. Each other column, the ending and the reward then take the `simple`
    model or one of the `networks`, by held-out error."""

    def __init__(self, simple: LearnedDynamics, networks: Sequence[Networks]) -> None:
        super().__init__(simple.motion, simple.rules)
        self._law, self._networks = self.motion.changes.law, networks
        self.errors = self._column_errors()
        self.choices = self.errors.argmin(axis=0)
        self._payoff_choices = self._payoff_errors().argmin(axis=0)
        self._used = np.setdiff1d(np.r_[self.choices, self._payoff_choices], 0)
        self._is_sticky = any(
            each.is_sticky[self.choices == place].any() for place, each in enumerate(networks, 1)
        )
        names = [simple.name, *(each.name for each in networks)]
        self.name = " and ".join(names[place] for place in np.unique(self.choices)[::-1])
        self.is_ensemble = len(self._used) > 0
        self.is_slow = simple.is_slow or any(networks[place - 1].is_deep for place in self._used)

    def step(self, inputs: Inputs, members: Array) -> Forecast:
        changes, deviations = self._law(inputs), np.ones_like(inputs.states)
        if (simple := (self.choices == 0) & ~self._law.columns).any():
            changes[:, simple] = self.motion.predictor(inputs, members)[:, simple]
        stays = np.zeros_like(changes) if self._is_sticky else None
        payoff: list[Array | None] = [None] * len(self._payoff_choices)
        for place in self._used:
            found, own = self._networks[place - 1](inputs, members), self.choices == place
            changes[:, own], deviations[:, own] = found.changes[:, own], found.deviations[:, own]
            if stays is not None and found.stays is not None:
                stays[:, own] = found.stays[:, own]
            for part in np.flatnonzero(self._payoff_choices == place):
                payoff[part] = found.payoff[part]
        return Forecast(changes, deviations, Given(*payoff), stays)

    @property
    def payoff_name(self) -> str:
        names = (None, *(each.name for each in self._networks))
        return self.rules.usual.named(*(names[place] for place in self._payoff_choices))

    def noise_shares(self, examples: Examples, residuals: Array) -> Array:
        """Some of a network's own error is kept: rollouts without any are smoother than life."""
        own = np.clip(1 - self._own_errors, _LEAST_NOISE, 1)
        return np.where(self.choices > 0, own, random_share(examples, residuals))

    @cached_property
    def own_error(self) -> float:
        shares = np.where(self.choices > 0, self._own_errors, 0)[~self._law.columns]
        return max(float(shares.sum() / max(len(shares), 1)), _LEAST_OWN_ERROR * self.is_ensemble)

    @cached_property
    def _own_errors(self) -> Array:
        """Networks that have seen different episodes differ where they err, but not on noise."""
        changes = self.motion.changes
        examples = changes.examples
        guesses = np.array(
            [
                self.step(examples.inputs, np.full(len(examples.groups), 1 + fold)).mean(changes)
                for fold in range(FOLDS)
            ]
        )
        residuals = changes.misses(guesses[examples.groups, np.arange(len(examples.groups))])
        apart = _typical(guesses.std(axis=0, ddof=1)) / _typical(residuals)
        return np.asarray(np.clip(apart - _APART_ON_NOISE, 0, 1))

    def _column_errors(self) -> Array:
        """(models, columns) held-out errors, absolute times root mean square, by whole category."""
        changes, entries = self.motion.changes, self.coordinates.entries
        examples = changes.examples
        query = examples.inputs, examples.held_out_members
        guesses = [
            self.motion.predictor(*query),
            *(each(*query).mean(changes) for each in self._networks),
        ]
        misses, together = np.abs(list(map(changes.misses, guesses))), entries[:, None] == entries
        errors = (misses.mean(axis=1) @ together) * np.sqrt((misses**2).mean(axis=1) @ together)
        # Where the last networks fit closely they win near ties, so that the columns agree.
        errors[-1] *= np.where(errors[-1] < _CLOSE_FIT, 0.9, 1.0)
        learned = np.array([np.ones(len(entries), bool), *(x.columns for x in self._networks)])
        return np.where(learned, errors, np.inf)

    def _payoff_errors(self) -> Array:
        """(models, 3) held-out squared errors, of the parts of a `Given`."""
        transitions, data = self.transitions, self.transitions.log.data
        errors = np.zeros((1 + len(self._networks), len(Given._fields)))
        for rows in transitions.in_chunks(transitions.some(transitions.log.pools[0], MOST_CHECKED)):
            inputs, members = transitions.hinted(rows), transitions.held_out_members[rows]
            simple = self.rules.usual.means(inputs, transitions.after(rows), members)
            guesses = np.array([simple, *(each(inputs, members).payoff for each in self._networks)])
            ended, rewards = data.terminated[rows], data.rewards[rows]
            counted = np.array([np.ones(len(rows)), ~ended, ended])
            errors += (counted * (guesses - [ended, rewards, rewards]) ** 2).sum(axis=2)
        return errors


def with_networks(simple: LearnedDynamics) -> NeuralDynamics:
    """Small networks come first. Deep ones follow where the error is not mostly noise.

    Otherwise sparser ones follow, without the columns that only distracted the first.
    """
    changes, log = simple.motion.changes, simple.transitions.log
    logged, n_rows = TrainingSet(changes, ~changes.law.columns), log.data.n_steps
    design = sparse_design(n_rows, log.training)
    if not logged.columns.any():
        return NeuralDynamics(simple, [Networks(logged, design._replace(lasso=design.lasso / 2))])
    small = Networks(logged, design)
    examples, residuals = changes.examples, simple.motion.residuals
    left = changes.misses(small(examples.inputs, examples.held_out_members).mean(changes))
    gains = (_typical(left) / _typical(residuals))[logged.numbers]
    if (gains < _FAR_BETTER).any() or leaves_own_error(simple.motion):
        deep = Networks(logged, deep_design(n_rows, logged.inputs.shape[1], log.training))
        return NeuralDynamics(simple, [small, deep])
    # Even an overfitted network has found something where it departs the way that the data do.
    products, entries = residuals * (residuals - left), simple.coordinates.entries
    ridge_noise = logged.inputs.shape[1] * residuals.var(axis=0)
    finds = products.sum(axis=0) - ridge_noise > SURPRISING * np.sqrt((products**2).sum(axis=0))
    helped = logged.columns & np.isin(entries, entries[finds])
    if (helped == logged.columns).all() and logged.inputs.shape[1] <= _FEW_INPUTS:
        return NeuralDynamics(simple, [small])
    sparser = design._replace(name="sparser networks", lasso=_SPARSER * design.lasso)
    fewer = TrainingSet(changes, helped)
    fewer.inputs = logged.inputs  # They are the same, and large.
    return NeuralDynamics(simple, [small, Networks(fewer, sparser)])


def leaves_own_error(motion: Motion) -> bool:
    """Whether neighbouring rows share a sizeable error, in any column."""
    examples, residuals = motion.changes.examples, motion.residuals
    is_sizeable = (residuals.std(axis=0) > _SIZEABLE) & ~motion.changes.law.columns
    return bool((is_sizeable & (random_share(examples, residuals) < 0.5)).any())


def _typical(errors: Array) -> Array:
    """Each column's geometric mean, which impacts and other outliers hardly move."""
    return np.asarray(np.exp(np.log(np.abs(errors) + _SIZEABLE / 10).mean(axis=0)))
