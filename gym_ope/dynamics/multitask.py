"""Networks for the next state, the reward and the ending, which share what they learn."""

from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from gym_ope.batches import Array, is_finite_space
from gym_ope.dynamics.learned import Forecast
from gym_ope.dynamics.motion import Changes
from gym_ope.dynamics.payoff import Given
from gym_ope.learners.cross_fitting import FOLDS, Inputs
from gym_ope.learners.designs import Design

MOST_CHECKED = 100_000
_OFTEN = 0.05  # the share of steps on which a sticky column does not change
_FEW_REWARDS = 8  # distinct values, which are then categories


class TrainingSet:
    """Every row of the log as networks learn it. The flagged `columns` of the state are learned.

    Where rewards take few values, the ending is learned given the reward, as leaving is given a
    click. Otherwise the reward is learned given the ending. A number that often stays as it is,
    such as a sensor at its limit, has a flag for that, and a change only when it moves.
    """

    def __init__(self, changes: Changes, columns: Array) -> None:
        self.changes, self.transitions, self.columns = changes, changes.transitions, columns
        data, coordinates = self.transitions.log.data, self.transitions.coordinates
        self._traits = _action_traits(changes)
        is_flag = ~coordinates.numeric | coordinates.binary
        self.numbers, self.flags = (np.flatnonzero(columns & own) for own in (~is_flag, is_flag))
        unchanged = (changes.after == changes.examples.inputs.states).mean(axis=0)
        self.sticky = self.numbers[unchanged[self.numbers] > _OFTEN]
        self.usual = self.transitions.log.pools[0]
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
        pools = [rows if len(rows) else np.arange(len(logged.inputs)) for rows in others]
        targets = logged.number_targets, logged.flag_targets, logged.entries
        log = transitions.log
        self._fit = Columns(
            logged.inputs,
            *targets,
            pools,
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

    def _payoff(self, standard_rewards: Array, chances: Array) -> Given:
        logged, (intercepts, slopes) = self._logged, self._calibration
        endings = expit(intercepts + slopes * _logits(chances[:, logged.endings]))
        if logged.levels is None:
            centres, scales = logged.reward_scales
            return Given(endings[:, 0], *(centres + scales * standard_rewards).T)
        joint = chances[:, logged.endings.stop :] * np.array([1 - endings, endings]) + 1e-300
        totals = joint.sum(axis=2)
        return Given(totals[1], *(joint @ logged.levels / totals))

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


def _action_traits(changes: Changes) -> Array:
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
