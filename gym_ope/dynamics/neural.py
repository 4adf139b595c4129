"""Dynamics from networks, where each column is left to whatever predicts it best."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from gym_ope.batches import Array, is_finite_space
from gym_ope.dynamics.learned import Changes, Forecast, LearnedModel
from gym_ope.dynamics.noise import random_share
from gym_ope.dynamics.payoff import PayoffMeans
from gym_ope.dynamics.transitions import Transitions
from gym_ope.inference.constants import SURPRISING
from gym_ope.learners.cross_fitting import FOLDS, Examples, Inputs, Split
from gym_ope.learners.designs import Design, deep_design, sparse_design
from gym_ope.learners.selection import rank

MOST_CHECKED = 100_000
_OFTEN = 0.05  # the share of steps on which a sticky column does not change
_FEW_REWARDS = 8  # distinct values, which are then categories
_SIZEABLE = 0.01  # of a change's deviation
_APART_ON_NOISE = 0.2  # how far networks differ, as a share of a residual that is all noise
_LEAST_NOISE, _LEAST_OWN_ERROR = 0.5, 0.08
_CLOSE_FIT = 0.05  # of a change's variance
_FEW_INPUTS, _SPARSER = 32, 3.0  # the second is a factor on the lasso
_FAR_BETTER = 0.85  # a share of the simpler model's typical error


class Heads:
    """What a network reads and predicts. The flagged `columns` of the state are learned.

    Where rewards take few values, the ending is learned given the reward, as leaving is given a
    click. Otherwise the reward is learned given the ending. A number that often stays as it is,
    such as a sensor at its limit, has a flag for that, and a change only when it moves.
    """

    def __init__(self, changes: Changes, columns: Array) -> None:
        log, coordinates = changes.transitions.log, changes.transitions.coordinates
        self.coordinates, self.scaling, self.columns = coordinates, changes.scaling, columns
        self._traits = _action_traits(changes)
        is_flag = ~coordinates.numeric | coordinates.binary
        self.numbers, self.flags = (np.flatnonzero(columns & own) for own in (~is_flag, is_flag))
        unchanged = (changes.after == changes.examples.inputs.states).mean(axis=0)
        self.sticky = self.numbers[unchanged[self.numbers] > _OFTEN]
        data, usual = log.data, log.step_masks[0]
        self.levels: Array | None = np.unique(data.rewards[usual])
        if not 1 < len(self.levels) <= _FEW_REWARDS:
            self.levels = None
        kinds = (data.rewards[usual & own] for own in (~data.terminated, data.terminated))
        self.reward_scales = np.array([(x.mean(), x.std()) if len(x) else (0, 0) for x in kinds]).T
        count = 0 if self.levels is None else len(self.levels)
        alone = len(self.sticky) + (count or 1)
        self.entries = np.r_[coordinates.entries[self.flags], -2 - np.arange(alone), [-1] * count]

    @property
    def endings(self) -> slice:
        """Flags are the state's, then those of staying, of ending and of the rewards."""
        first = len(self.flags) + len(self.sticky)
        return slice(first, first + (1 if self.levels is None else len(self.levels)))

    def features(self, inputs: Inputs) -> Array:
        ranks = inputs.states @ self.coordinates.ranks
        parts = [inputs.given(), inputs.actions, ranks, inputs.actions @ self._traits]
        columns = np.hstack(parts, dtype=np.float32)
        if inputs.items is None:
            return columns
        return np.hstack([columns, inputs.items[:, None]], dtype=np.float32)

    def examples(self, transitions: Transitions, rows: Array) -> tuple[Array, ...]:
        """The features, numbers and flags of these logged rows. NaN is unknown."""
        log, data = transitions.log, transitions.log.data
        inputs, after = transitions.inputs(rows), transitions.after(rows)
        after[~log.has_successor[rows, None] | transitions.unmeasured(rows)] = np.nan
        off, on = self.coordinates.flags
        moves = self.scaling.scaled(inputs.states, after)
        gaps = (after - inputs.states)[:, self.sticky]
        moves[:, self.sticky] = np.where(gaps == 0, np.nan, moves[:, self.sticky])
        numbers = [moves[:, self.numbers]]
        flags = [((after - off) / np.where(on > off, on - off, 1))[:, self.flags].clip(0, 1)]
        flags.append(1 - np.abs(np.sign(gaps)))
        ended, rewards = data.terminated[rows, None], data.rewards[rows, None]
        usual = np.where(log.step_masks[0][rows, None], 1.0, np.nan)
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

    def __init__(self, transitions: Transitions, heads: Heads, design: Design) -> None:
        from gym_ope.learners.likelihood import Columns

        log, every = transitions.log, np.arange(transitions.log.data.n_steps)
        self.name, self.heads, self.is_deep = design.name, heads, not design.is_sparse
        parts = (heads.examples(transitions, rows) for rows in transitions.in_chunks(every))
        inputs, numbers, flags = map(np.concatenate, zip(*parts, strict=True))
        training_rows = Split(
            log.row_folds[:, None] != np.arange(FOLDS), log.row_folds
        ).training_rows()
        settings = design, log.training.device, log.seed, transitions.encoder.n_items
        self._fit = Columns(inputs, numbers, flags, heads.entries, training_rows, *settings)
        rows = transitions.some(log.step_masks[0], MOST_CHECKED)
        chances = self._fit(inputs[rows], transitions.members[rows])[2]
        pairs = zip(chances[:, heads.endings].T, flags[rows, heads.endings].T, strict=True)
        self._calibration = np.transpose([_calibration(*pair) for pair in pairs])

    def __call__(self, inputs: Inputs, members: Array) -> Forecast:
        heads = self.heads
        means, spreads, chances = self._fit(heads.features(inputs), members)
        changes, deviations = np.zeros_like(inputs.states), np.ones_like(inputs.states)
        count, flags = len(heads.numbers), heads.flags
        changes[:, heads.numbers] = means[:, :count]
        deviations[:, heads.numbers] = spreads[:, :count]
        if len(flags):
            off, on = heads.coordinates.flags
            after = inputs.states.copy()
            after[:, flags] = off[flags] + (on - off)[flags] * chances[:, : len(flags)]
            changes[:, flags] = heads.scaling.scaled(inputs.states, after)[:, flags]
        stays = np.zeros_like(changes)
        stays[:, heads.sticky] = chances[:, len(flags) : heads.endings.start]
        return Forecast(changes, deviations, self._payoff(means[:, count:], chances), stays)

    def _payoff(self, standard_rewards: Array, chances: Array) -> PayoffMeans:
        heads, (intercepts, slopes) = self.heads, self._calibration
        endings = expit(intercepts + slopes * _logits(chances[:, heads.endings]))
        if heads.levels is None:
            centres, scales = heads.reward_scales
            return PayoffMeans(endings[:, 0], *(centres + scales * standard_rewards).T)
        joint = chances[:, heads.endings.stop :] * np.array([1 - endings, endings]) + 1e-300
        totals = joint.sum(axis=2)
        return PayoffMeans(totals[1], *(joint @ heads.levels / totals))


def _calibration(chances: Array, ended: Array) -> tuple[float, float]:
    """The line that best maps held-out logits to endings, which are few and soon overfitted."""
    from sklearn.linear_model import LogisticRegression

    chances, ended = chances[known := ~np.isnan(ended)], ended[known]
    if len(kinds := np.unique(ended)) < 2:
        return 100.0 * kinds.sum() - 50, 0.0
    line = LogisticRegression().fit(_logits(chances[:, None]), ended)
    slope = line.coef_[0, 0]
    return (line.intercept_[0], slope) if slope > 0 else (logit(ended.mean()), 0.0)


def _action_traits(changes: Changes) -> Array:
    """From encoded finite actions to what they have in common: their order, in case they are
    doses, and what they do to the exact columns, such as the genre that an item wears out."""
    transitions, actions = changes.transitions, changes.examples.inputs.actions
    if not is_finite_space(transitions.log.data.action_space):
        return np.zeros((actions.shape[1], 0))
    effects = changes.law.effects(np.eye(actions.shape[1]))
    ranks = (
        transitions.encoder.action_ranks,
        effects * changes.scaling.scale @ transitions.coordinates.ranks,
    )
    traits = np.hstack([effects, *ranks])
    sizes = (actions @ traits).std(axis=0)
    weights = np.where(np.arange(len(sizes)) < effects.shape[1], 0.4, 1.0)
    return np.asarray((traits * weights / np.maximum(sizes, 1e-3))[:, sizes > 1e-3])


def _logits(chances: Array) -> Array:
    return np.asarray(logit(chances.clip(1e-12, 1 - 1e-12)))


class NeuralModel(LearnedModel):
    """Exact laws come first. Each other column, the ending and the reward then take the `simple`
    model or one of the `networks`, by held-out error."""

    def __init__(
        self, changes: Changes, simple: LearnedModel, networks: Sequence[Networks]
    ) -> None:
        self.encoder, self.scaling, self.payoff = simple.encoder, simple.scaling, simple.payoff
        self.predictor, self._law, self._networks = simple.predictor, changes.law, list(networks)
        self._interpolates, self.noise, self.is_drawn = False, None, simple.is_drawn
        self._choices = np.array([rank(own)[0] for own in self._column_errors(changes).T])
        self._payoff_choices = np.array(
            [rank(x)[0] for x in self._payoff_errors(changes.transitions).T]
        )
        self._used = np.setdiff1d(np.r_[self._choices, self._payoff_choices], 0)
        self._is_sticky = any(
            (self._choices[each.heads.sticky] == place).any()
            for place, each in enumerate(networks, 1)
        )
        names = [simple.name, *(each.name for each in networks)]
        self.name = " and ".join(names[place] for place in np.unique(self._choices)[::-1])
        self.is_ensemble = len(self._used) > 0
        self.is_slow = simple.is_slow or any(networks[place - 1].is_deep for place in self._used)
        self._own_errors = self._shares_of_own_error(changes)
        shares = np.where(self._choices > 0, self._own_errors, 0)[~self._law.columns]
        least = _LEAST_OWN_ERROR * self.is_ensemble
        self.own_error = max(float(shares.sum() / max(len(shares), 1)), least)

    def forecast(self, inputs: Inputs, members: Array) -> Forecast:
        changes, deviations = self._law(inputs), np.ones_like(inputs.states)
        if (simple := (self._choices == 0) & ~self._law.columns).any():
            changes[:, simple] = self.predictor(inputs, members)[:, simple]
        stays = np.zeros_like(changes) if self._is_sticky else None
        payoff: list[Array | None] = [None] * len(self._payoff_choices)
        for place in self._used:
            found, own = self._networks[place - 1](inputs, members), self._choices == place
            changes[:, own], deviations[:, own] = found.changes[:, own], found.deviations[:, own]
            if stays is not None and found.stays is not None:
                stays[:, own] = found.stays[:, own]
            for part in np.flatnonzero(self._payoff_choices == place):
                payoff[part] = found.payoff[part]
        return Forecast(changes, deviations, PayoffMeans(*payoff), stays)

    @property
    def payoff_name(self) -> str:
        names = (None, *(each.name for each in self._networks))
        return self.payoff.named(*(names[place] for place in self._payoff_choices))

    def _noise_shares(self, examples: Examples, residuals: Array) -> Array:
        """Some of a network's own error is kept: rollouts without any are smoother than life."""
        own = np.clip(1 - self._own_errors, _LEAST_NOISE, 1)
        return np.where(self._choices > 0, own, random_share(examples, residuals))

    def _shares_of_own_error(self, changes: Changes) -> Array:
        """(D,). Networks that have seen different episodes differ where they err, not on noise."""
        inputs, folds = changes.examples.inputs, changes.examples.groups
        members = (np.full(len(folds), 1 + fold) for fold in range(FOLDS))
        guesses = np.array([self.forecast(inputs, own).mean(self.scaling) for own in members])
        residuals = changes.misses(guesses[folds, np.arange(len(folds))])
        apart = _typical(guesses.std(axis=0, ddof=1)) / _typical(residuals)
        return np.asarray(np.clip(apart - _APART_ON_NOISE, 0, 1))

    def _column_errors(self, changes: Changes) -> Array:
        """(models, columns) held-out errors, absolute times root mean square, by whole category."""
        entries, query = self.encoder.coordinates.entries, changes.held_out
        guesses = [self.predictor(*query), *(x(*query).mean(self.scaling) for x in self._networks)]
        misses, together = np.abs(list(map(changes.misses, guesses))), entries[:, None] == entries
        errors = (misses.mean(axis=1) @ together) * np.sqrt((misses**2).mean(axis=1) @ together)
        # Where the last networks fit closely they win near ties, so that the columns agree.
        errors[-1] *= np.where(errors[-1] < _CLOSE_FIT, 0.9, 1.0)
        learned = np.array(
            [np.ones(len(entries), bool), *(x.heads.columns for x in self._networks)]
        )
        return np.where(learned, errors, np.inf)

    def _payoff_errors(self, transitions: Transitions) -> Array:
        """(models, 3) held-out squared errors, of the parts of a `PayoffMeans`."""
        data, checked = (
            transitions.log.data,
            transitions.some(transitions.log.step_masks[0], MOST_CHECKED),
        )
        errors = np.zeros((1 + len(self._networks), len(PayoffMeans._fields)))
        for rows in transitions.in_chunks(checked):
            inputs, members = transitions.inputs(rows), transitions.members[rows]
            simple = self.payoff.means(inputs, transitions.after(rows), members)
            guesses = np.array([simple, *(each(inputs, members).payoff for each in self._networks)])
            ended, rewards = data.terminated[rows], data.rewards[rows]
            counted = np.array([np.ones(len(rows)), ~ended, ended])
            errors += (counted * (guesses - [ended, rewards, rewards]) ** 2).sum(axis=2)
        return errors


def with_networks(changes: Changes, simple: LearnedModel) -> NeuralModel:
    """Small networks come first. Deep ones follow where the error is not mostly noise.

    Otherwise sparser ones follow, without the columns that only distracted the first.
    """
    transitions, heads = changes.transitions, Heads(changes, ~changes.law.columns)
    training, n_rows = transitions.log.training, transitions.log.data.n_steps
    design = sparse_design(n_rows, training)
    if not heads.columns.any():
        payoff_only = Networks(transitions, heads, design._replace(lasso=design.lasso / 2))
        return NeuralModel(changes, simple, [payoff_only])
    small, residuals = Networks(transitions, heads, design), simple.residuals(changes)
    left = changes.misses(small(*changes.held_out).mean(changes.scaling))
    n_inputs = heads.features(changes.examples.inputs.take(slice(1))).shape[1]
    gains = (_typical(left) / _typical(residuals))[heads.numbers]
    if (gains < _FAR_BETTER).any() or leaves_own_error(changes, residuals):
        design = deep_design(n_rows, n_inputs, int(heads.columns.sum()), training)
        deep = Networks(transitions, heads, design)
        return NeuralModel(changes, simple, [small, deep])
    # Even an overfitted network has found something where it departs the way that the data do.
    products, entries = residuals * (residuals - left), heads.coordinates.entries
    ridge_noise = n_inputs * residuals.var(axis=0)
    finds = products.sum(axis=0) - ridge_noise > SURPRISING * np.sqrt((products**2).sum(axis=0))
    helped = heads.columns & np.isin(entries, entries[finds])
    if (helped == heads.columns).all() and n_inputs <= _FEW_INPUTS:
        return NeuralModel(changes, simple, [small])
    sparser = design._replace(name="sparser networks", lasso=_SPARSER * design.lasso)
    return NeuralModel(
        changes, simple, [small, Networks(transitions, Heads(changes, helped), sparser)]
    )


def leaves_own_error(changes: Changes, residuals: Array) -> bool:
    """Whether neighbouring rows share a sizeable residual, in any column."""
    is_sizeable = (residuals.std(axis=0) > _SIZEABLE) & ~changes.law.columns
    return bool((is_sizeable & (random_share(changes.examples, residuals) < 0.5)).any())


def _typical(errors: Array) -> Array:
    """Each column's geometric mean, which impacts and other outliers hardly move."""
    return np.asarray(np.exp(np.log(np.abs(errors) + _SIZEABLE / 10).mean(axis=0)))
