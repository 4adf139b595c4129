"""Dynamics from networks, where each column is left to whatever predicts it best."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from gym_ope.batches import Array, is_finite_space
from gym_ope.dynamics.learned import DeltaTargets, Forecast, LearnedDynamics, TransitionModel
from gym_ope.dynamics.noise import random_share
from gym_ope.dynamics.payoff import PayoffMeans
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs
from gym_ope.learners.designs import Design, deep_design, sparse_design

MOST_CHECKED = 100_000
_OFTEN = 0.05  # the share of steps on which a sticky column does not change
_FEW_REWARDS = 8  # distinct values, which are then categories
_SIZEABLE = 0.01  # of a change's deviation
_APART_ON_NOISE = 0.2  # how far networks differ, as a share of a residual that is all noise
_LEAST_NOISE, _LEAST_OWN_ERROR = 0.5, 0.08
_CLOSE_FIT = 0.05  # of a change's variance
_FEW_INPUTS, _SPARSER = 32, 3.0  # the second is a factor on the lasso
_FAR_BETTER = 0.85  # a share of the simpler model's typical error


class TrainingSet:
    """Every row of the log as networks learn it. The flagged `columns` of the state are learned.

    Where rewards take few values, the ending is learned given the reward, as leaving is given a
    click. Otherwise the reward is learned given the ending. A number that often stays as it is,
    such as a sensor at its limit, has a flag for that, and a change only when it moves.
    """

    def __init__(self, changes: DeltaTargets, columns: Array) -> None:
        self.changes, self.transitions, self.columns = changes, changes.transitions, columns
        data, coordinates = self.transitions.log.data, self.transitions.coordinates
        self._traits = _action_traits(changes)
        is_flag = ~coordinates.numeric | coordinates.binary
        self.numbers, self.flags = (np.flatnonzero(columns & own) for own in (~is_flag, is_flag))
        unchanged = (changes.after == changes.examples.inputs.states).mean(axis=0)
        self.sticky = self.numbers[unchanged[self.numbers] > _OFTEN]
        self.usual = self.transitions.log.step_masks[0]
        self.levels: Array | None = np.unique(data.rewards[self.usual])
        if not 1 < len(self.levels) <= _FEW_REWARDS:
            self.levels = None
        kinds = (data.rewards[self.usual & own] for own in (~data.terminated, data.terminated))
        self.reward_scales = np.array([(x.mean(), x.std()) if len(x) else (0, 0) for x in kinds]).T
        parts = map(self._rows, self.transitions.in_chunks(np.arange(data.n_steps)))
        self.inputs, self.number_targets, self.flag_targets = map(
            np.concatenate, zip(*parts, strict=True)
        )
        count = 0 if self.levels is None else len(self.levels)
        alone = len(self.sticky) + (count or 1)
        self.entries = np.r_[coordinates.entries[self.flags], -2 - np.arange(alone), [-1] * count]

    @property
    def endings(self) -> slice:
        """Flags are the state's, then those of staying, of ending and of the rewards."""
        first = len(self.flags) + len(self.sticky)
        return slice(first, first + (1 if self.levels is None else len(self.levels)))

    def features(self, inputs: Inputs) -> Array:
        ranks = inputs.states @ self.transitions.coordinates.ranks
        parts = [inputs.given(), inputs.actions, ranks, inputs.actions @ self._traits]
        columns = np.hstack(parts, dtype=np.float32)
        if inputs.items is None:
            return columns
        return np.hstack([columns, inputs.items[:, None]], dtype=np.float32)

    def _rows(self, rows: Array) -> tuple[Array, ...]:
        transitions, data = self.transitions, self.transitions.log.data
        inputs, after = transitions.hinted(rows), transitions.after(rows)
        after[~transitions.has_successor[rows]] = np.nan
        if columns := self.changes.gaps:
            after[:, columns.values] += np.where(columns.measured(rows), 0, np.nan)
        off, on = transitions.coordinates.flags
        moves, gaps = (
            self.changes.scaled(inputs.states, after),
            (after - inputs.states)[:, self.sticky],
        )
        moves[:, self.sticky] = np.where(gaps == 0, np.nan, moves[:, self.sticky])
        numbers = [moves[:, self.numbers]]
        flags = [((after - off) / np.where(on > off, on - off, 1))[:, self.flags].clip(0, 1)]
        flags.append(1 - np.abs(np.sign(gaps)))
        ended, rewards = data.terminated[rows, None], data.rewards[rows, None]
        usual = np.where(self.usual[rows, None], 1.0, np.nan)
        if self.levels is None:
            centres, scales = self.reward_scales
            standard = usual * (rewards - centres) / np.maximum(scales, 1e-300)
            numbers.append(np.where((ended == [False, True]) & (scales > 0), standard, np.nan))
            flags.append(usual * ended)
        else:
            paid = rewards == self.levels
            flags += [np.where(paid, usual * ended, np.nan), usual * paid]
        return self.features(inputs), *(np.hstack(x, dtype=np.float32) for x in (numbers, flags))


class Networks:
    """One network for each fold. Member 0 is their mean, and so has learned from every row."""

    def __init__(self, logged: TrainingSet, design: Design) -> None:
        from gym_ope.learners.likelihood import Columns

        self.name, self._logged, transitions = design.name, logged, logged.transitions
        self.is_sticky = np.isin(np.arange(len(logged.columns)), logged.sticky)
        self.columns, self.is_deep = logged.columns, not design.is_sparse
        others = (np.flatnonzero(transitions.groups != fold) for fold in range(FOLDS))
        training_rows = [rows if len(rows) else np.arange(len(logged.inputs)) for rows in others]
        targets = logged.number_targets, logged.flag_targets, logged.entries
        log = transitions.log
        self._fit = Columns(
            logged.inputs,
            *targets,
            training_rows,
            design,
            log.training.device,
            log.seed,
            transitions.n_items,
        )

    def __call__(self, inputs: Inputs, members: Array) -> Forecast:
        logged = self._logged
        means, spreads, chances = self._fit(logged.features(inputs), members)
        changes, deviations = np.zeros_like(inputs.states), np.ones_like(inputs.states)
        count, flags = len(logged.numbers), logged.flags
        changes[:, logged.numbers], deviations[:, logged.numbers] = (
            means[:, :count],
            spreads[:, :count],
        )
        if len(flags):
            off, on = logged.transitions.coordinates.flags
            after = inputs.states.copy()
            after[:, flags] = off[flags] + (on - off)[flags] * chances[:, : len(flags)]
            changes[:, flags] = logged.changes.scaled(inputs.states, after)[:, flags]
        stays = np.zeros_like(changes)
        stays[:, logged.sticky] = chances[:, len(flags) : logged.endings.start]
        return Forecast(changes, deviations, self._payoff(means[:, count:], chances), stays)

    def _payoff(self, standard_rewards: Array, chances: Array) -> PayoffMeans:
        logged, (intercepts, slopes) = self._logged, self._calibration
        endings = expit(intercepts + slopes * _logits(chances[:, logged.endings]))
        if logged.levels is None:
            centres, scales = logged.reward_scales
            return PayoffMeans(endings[:, 0], *(centres + scales * standard_rewards).T)
        joint = chances[:, logged.endings.stop :] * np.array([1 - endings, endings]) + 1e-300
        totals = joint.sum(axis=2)
        return PayoffMeans(totals[1], *(joint @ logged.levels / totals))

    @cached_property
    def _calibration(self) -> Array:
        """The line that best maps held-out logits to endings, which are few and soon overfitted."""
        from sklearn.linear_model import LogisticRegression

        logged, transitions = self._logged, self._logged.transitions
        rows, lines = transitions.some(logged.usual, MOST_CHECKED), []
        chances = self._fit(logged.inputs[rows], transitions.held_out_members[rows])[2]
        for column in range(logged.endings.start, logged.endings.stop):
            known = ~np.isnan(ended := logged.flag_targets[rows, column])
            if len(kinds := np.unique(ended[known])) < 2:
                lines.append((100.0 * kinds.sum() - 50, 0.0))
                continue
            line = LogisticRegression().fit(_logits(chances[known, column, None]), ended[known])
            is_telling = (slope := line.coef_[0, 0]) > 0
            lines.append(
                (line.intercept_[0], slope) if is_telling else (logit(ended[known].mean()), 0)
            )
        return np.transpose(lines)


def _action_traits(changes: DeltaTargets) -> Array:
    """From encoded finite actions to what they have in common: their order, in case they are
    doses, and what they do to the exact columns, such as the genre that an item wears out."""
    transitions, actions = changes.transitions, changes.examples.inputs.actions
    if not is_finite_space(transitions.log.data.action_space):
        return np.zeros((actions.shape[1], 0))
    effects = changes.law.effects(np.eye(actions.shape[1]))
    ranks = transitions.action_ranks, effects * changes.scale @ transitions.coordinates.ranks
    traits = np.hstack([effects, *ranks])
    sizes = (actions @ traits).std(axis=0)
    weights = np.where(np.arange(len(sizes)) < effects.shape[1], 0.4, 1.0)
    return np.asarray((traits * weights / np.maximum(sizes, 1e-3))[:, sizes > 1e-3])


def _logits(chances: Array) -> Array:
    return np.asarray(logit(chances.clip(1e-12, 1 - 1e-12)))


class NeuralDynamics(LearnedDynamics):
    """Exact laws come first. Each other column, the ending and the reward then take the `simple`
    model or one of the `networks`, by held-out error."""

    def __init__(self, simple: LearnedDynamics, networks: Sequence[Networks]) -> None:
        super().__init__(simple.regression, simple.payoff)
        self._law, self._networks = self.regression.changes.law, networks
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
            changes[:, simple] = self.regression.predictor(inputs, members)[:, simple]
        stays = np.zeros_like(changes) if self._is_sticky else None
        payoff: list[Array | None] = [None] * len(self._payoff_choices)
        for place in self._used:
            found, own = self._networks[place - 1](inputs, members), self.choices == place
            changes[:, own], deviations[:, own] = found.changes[:, own], found.deviations[:, own]
            if stays is not None and found.stays is not None:
                stays[:, own] = found.stays[:, own]
            for part in np.flatnonzero(self._payoff_choices == place):
                payoff[part] = found.payoff[part]
        return Forecast(changes, deviations, PayoffMeans(*payoff), stays)

    @property
    def payoff_name(self) -> str:
        names = (None, *(each.name for each in self._networks))
        return self.payoff.usual.named(*(names[place] for place in self._payoff_choices))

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
        changes = self.regression.changes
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
        changes, entries = self.regression.changes, self.coordinates.entries
        examples = changes.examples
        query = examples.inputs, examples.held_out_members
        guesses = [
            self.regression.predictor(*query),
            *(each(*query).mean(changes) for each in self._networks),
        ]
        misses, together = np.abs(list(map(changes.misses, guesses))), entries[:, None] == entries
        errors = (misses.mean(axis=1) @ together) * np.sqrt((misses**2).mean(axis=1) @ together)
        # Where the last networks fit closely they win near ties, so that the columns agree.
        errors[-1] *= np.where(errors[-1] < _CLOSE_FIT, 0.9, 1.0)
        learned = np.array([np.ones(len(entries), bool), *(x.columns for x in self._networks)])
        return np.where(learned, errors, np.inf)

    def _payoff_errors(self) -> Array:
        """(models, 3) held-out squared errors, of the parts of a `PayoffMeans`."""
        transitions, data = self.transitions, self.transitions.log.data
        errors = np.zeros((1 + len(self._networks), len(PayoffMeans._fields)))
        for rows in transitions.in_chunks(
            transitions.some(transitions.log.step_masks[0], MOST_CHECKED)
        ):
            inputs, members = transitions.hinted(rows), transitions.held_out_members[rows]
            simple = self.payoff.usual.means(inputs, transitions.after(rows), members)
            guesses = np.array([simple, *(each(inputs, members).payoff for each in self._networks)])
            ended, rewards = data.terminated[rows], data.rewards[rows]
            counted = np.array([np.ones(len(rows)), ~ended, ended])
            errors += (counted * (guesses - [ended, rewards, rewards]) ** 2).sum(axis=2)
        return errors


def with_networks(simple: LearnedDynamics) -> NeuralDynamics:
    """Small networks come first. Deep ones follow where the error is not mostly noise.

    Otherwise sparser ones follow, without the columns that only distracted the first.
    """
    changes, log = simple.regression.changes, simple.transitions.log
    logged, n_rows = TrainingSet(changes, ~changes.law.columns), log.data.n_steps
    design = sparse_design(n_rows, log.training)
    if not logged.columns.any():
        return NeuralDynamics(simple, [Networks(logged, design._replace(lasso=design.lasso / 2))])
    small = Networks(logged, design)
    examples, residuals = changes.examples, simple.regression.residuals
    left = changes.misses(small(examples.inputs, examples.held_out_members).mean(changes))
    gains = (_typical(left) / _typical(residuals))[logged.numbers]
    if (gains < _FAR_BETTER).any() or leaves_own_error(simple.regression):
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


def leaves_own_error(regression: TransitionModel) -> bool:
    """Whether neighbouring rows share a sizeable error, in any column."""
    examples, residuals = regression.changes.examples, regression.residuals
    is_sizeable = (residuals.std(axis=0) > _SIZEABLE) & ~regression.changes.law.columns
    return bool((is_sizeable & (random_share(examples, residuals) < 0.5)).any())


def _typical(errors: Array) -> Array:
    """Each column's geometric mean, which impacts and other outliers hardly move."""
    return np.asarray(np.exp(np.log(np.abs(errors) + _SIZEABLE / 10).mean(axis=0)))
