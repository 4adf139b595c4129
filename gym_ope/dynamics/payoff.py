"""Reward and termination, learned from the state, the action and the next state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, by_value, take
from gym_ope.dynamics.base import Query
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners import bases
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner, Predictor
from gym_ope.learners.ridge import ridge
from gym_ope.learners.scikit import constant, logistic, scikit
from gym_ope.learners.selection import Candidate, Chosen, best, viewed
from gym_ope.learners.trees import Tree
from gym_ope.nuisance.log import differ

_CLOSE_ENOUGH = 1e-3  # a share of the variance of the rewards that do not terminate
_ENDING_ROWS = 2000
_REWARD_ROWS = 8000
FEWEST_OF_A_KIND = 20
_EXACT = 1e-9  # a share of the variance that no further family is tried for
_RARE_ROWS = 1000


class PayoffMeans(NamedTuple):
    """Another model's chances of ending, and its mean rewards for steps that go on and that end."""

    endings: Array | None = None
    running: Array | None = None
    final: Array | None = None


LEARNED = PayoffMeans()


class PayoffByStep:
    """Reward and termination at any step. The horizon's last step may have rules of its own."""

    def __init__(self, transitions: Transitions) -> None:
        self._transitions = transitions

    @cached_property
    def usual(self) -> PayoffModel:
        return PayoffModel(self._transitions, self._transitions.log.step_masks[0])

    @cached_property
    def _last_step(self) -> PayoffModel:
        train_mask = self._transitions.log.step_masks[1]
        return self.usual if train_mask.all() else PayoffModel(self._transitions, train_mask)

    def __call__(
        self,
        query: Query,
        inputs: Inputs,
        after: Array,
        rng: np.random.Generator | None,
        given: PayoffMeans = LEARNED,
    ) -> tuple[Array, Array]:
        rewards, ended = self.usual(inputs, after, query.fits, rng, given)
        last = np.flatnonzero(query.steps == self._transitions.log.data.horizon - 1)
        if len(last) and self._last_step is not self.usual:
            last_step = self._last_step(inputs.take(last), after[last], query.fits[last], rng)
            rewards[last], ended[last] = last_step
        return rewards, ended

    def given(
        self, query: Query, after: Batch, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """The same, from observations."""
        transitions = self._transitions
        return self(query, transitions.asked(query), transitions.coordinates.encode(after), rng)


class PayoffModel:
    """Reward and termination, fitted on the rows of `train_mask`."""

    def __init__(self, transitions: Transitions, train_mask: Array) -> None:
        train_mask = train_mask | ~train_mask.any()
        self._ends = bool(transitions.log.data.terminated.any())
        self.ending = TerminationModel(transitions, train_mask)
        self._running, self._final = _rewards(transitions, train_mask)

    def named(
        self, ending: str | None = None, running: str | None = None, final: str | None = None
    ) -> str:
        """What it is, with these models in place of its own."""
        running, final = running or self._running.name, final or self._final.name
        reward = (
            running
            if running == final or not self._ends
            else f"{running}, and at an ending {final}"
        )
        return f"reward: {reward}; termination: {ending or self.ending.fit.name}"

    def __call__(
        self,
        inputs: Inputs,
        after: Array,
        members: Array,
        rng: np.random.Generator | None,
        given: PayoffMeans = LEARNED,
    ) -> tuple[Array, Array]:
        """Rewards and termination flags; with no `rng`, their means."""
        wide = widened(inputs, after, 0.0)
        chances = self.ending.fit(wide, members) if given.endings is None else given.endings
        ended = chances.clip(0, 1) if rng is None else rng.random(len(chances)) < chances
        rewards = self._running(wide, members, rng, given.running)
        if len(rows := np.flatnonzero(ended)):
            wide.states[:, -1] = 1
            final = self._final(wide.take(rows), members[rows], rng, take(given.final, rows))
            rewards[rows] += ended[rows] * (final - rewards[rows])
        return rewards, ended

    def means(self, inputs: Inputs, after: Array, members: Array) -> PayoffMeans:
        going, ended = widened(inputs, after, 0.0), widened(inputs, after, 1.0)
        chances = self.ending.fit(going, members).clip(0, 1)
        return PayoffMeans(chances, self._running(going, members), self._final(ended, members))


def _rewards(transitions: Transitions, train_mask: Array) -> tuple[RewardModel, RewardModel]:
    """The rules for steps that go on, and for those that terminate.

    A prize or a penalty often replaces the usual reward, and then has a rule of its own.
    """
    data, joint = transitions.log.data, RewardModel(transitions, train_mask)
    kinds = train_mask & ~data.terminated, train_mask & data.terminated
    counts = [np.count_nonzero(kind) for kind in kinds]
    if min(counts) < FEWEST_OF_A_KIND:
        return joint, joint
    running, final = (data.rewards[kind] for kind in kinds)
    stands_out = np.mean((final - running.mean()) ** 2) > 9 * running.var()
    if not stands_out or joint.error <= _CLOSE_ENOUGH * running.var() + 1e-9 * final.var():
        return joint, joint
    apart = RewardModel(transitions, kinds[0]), RewardModel(transitions, kinds[1])
    is_better = np.average([rule.error for rule in apart], weights=counts) < 0.9 * joint.error
    return apart if is_better else (joint, joint)


class TerminationModel:
    """`fit` learns from `rows`, each of which stands for `weights` of the flagged ones."""

    def __init__(self, transitions: Transitions, train_mask: Array) -> None:
        data = transitions.log.data
        ended = data.terminated
        close_calls = np.roll(ended, -1) | np.roll(ended, -2) | np.roll(ended, -3)
        self.rows, self.weights = sample_rows(
            transitions, train_mask, [ended, close_calls], _ENDING_ROWS
        )
        examples = examples_at(transitions, self.rows, self.weights, ended)
        most = 2 * self.weights.max() / self.weights.mean()

        def total(errors: Array) -> float:
            """An episode ends once, so one that lingers near an ending cannot outvote the rest."""
            return float(np.bincount(data.episodes[self.rows], errors).clip(max=most).sum())

        (self.fit,) = best(examples, _ending_families(examples, views(transitions)), 0.04, total)


def _ending_families(examples: Examples, by_name: dict[str, Array]) -> Iterator[Candidate]:
    yield Candidate("a constant", np.zeros(0, int), constant)
    for view, columns in by_name.items():
        yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))
    view, columns = next(iter(by_name.items()))
    yield Candidate(f"logistic in {view}", columns, partial(_logistic_ending, bases.linear, 1.0))
    yield Candidate(f"a plane in {view}", columns, partial(_logistic_ending, bases.linear, 1e-4))
    if bases.count_terms(viewed(examples, columns), 2) < 100:
        curved = partial(_logistic_ending, partial(bases.polynomial, degree=2), 1e-4)
        yield Candidate(f"a curved boundary in {view}", columns, curved)
    view, columns = list(by_name.items())[-1]
    smooth = partial(Tree, max_leaf_nodes=8, min_samples_leaf=30)
    yield Candidate(f"a tree on {view}", columns, smooth)


def _logistic_ending(
    basis: Callable[[Examples], Basis], penalty: float, examples: Examples
) -> Predictor:
    return logistic(examples, basis(examples), penalty)


class RewardModel:
    """Fitted on the rows of `train_mask`. `error` is its held-out mean squared error."""

    def __init__(self, transitions: Transitions, train_mask: Array) -> None:
        data, by_name = transitions.log.data, views(transitions)
        rewards = data.rewards[train_mask]
        self._centre, self._scale = float(np.median(rewards)), float(rewards.std()) or 1.0
        scaled = (data.rewards - self._centre) / self._scale
        # A reward that keeps returning to its extreme is taken to be bounded there.
        ends = np.array([rewards.min(), rewards.max()])
        recurs = (rewards[:, None] == ends).mean(axis=0) > max(0.05, 1 / len(rewards))
        self._is_binary = bool(recurs.all() and np.isin(rewards, ends).all())
        padded = ends + np.ptp(ends) * np.array([-3, 3]) * ~recurs
        self._limits = padded.clip(*(data.reward_range or (-np.inf, np.inf)))
        sample = sample_rows(
            transitions, train_mask, [data.terminated, abs(scaled) > 3], _REWARD_ROWS
        )
        examples = examples_at(transitions, *sample, scaled)
        (fit,) = best(examples, _reward_families(transitions, examples, by_name), _EXACT)
        columns = fit.columns if len(fit.columns) else by_name["the state"]
        residuals = fit.residuals(examples)
        share = random_share(viewed(examples, columns), residuals)
        self._fit, self._noise = fit, Noise(examples.inputs, share * residuals)
        self.name, self.error = fit.name, fit.loss * self._scale**2

    def __call__(
        self,
        wide: Inputs,
        members: Array,
        rng: np.random.Generator | None = None,
        means: Array | None = None,
    ) -> Array:
        """With `rng`, a step down or up that stays within the limits and keeps the mean."""
        if means is None:
            means = self._centre + self._scale * self._fit(wide, members)
        means = np.asarray(means.clip(*self._limits))
        if rng is None or not self._noise.size:
            return means
        size = np.inf if self._is_binary else self._scale * abs(np.ravel(self._noise(wide, rng)))
        low, high = self._limits
        down, up = np.minimum(size, means - low), np.minimum(size, high - means)
        rises = rng.random(len(means)) * (down + up) < down
        return np.asarray(means + np.where(rises, up, -down))


class Metrics:
    """The means of several further outcomes (N, K), each by the family that predicts it best.

    An episode's last step has rules of its own, where it plainly differs.
    """

    def __init__(self, transitions: Transitions, values: Array) -> None:
        self._transitions, data = transitions, transitions.log.data
        self._centres, self._scales = values.mean(axis=0), np.maximum(values.std(axis=0), 1e-300)
        scaled = (values - self._centres) / self._scales
        self._limits = (
            scaled.min(axis=0) - np.ptp(scaled, axis=0),
            scaled.max(axis=0) + np.ptp(scaled, axis=0),
        )
        is_last = self._is_last(data.terminated, data.steps)

        def fit(among: Array) -> list[Chosen]:
            sample = sample_rows(transitions, among, [(abs(scaled) > 3).any(axis=1)], _REWARD_ROWS)
            examples = examples_at(transitions, *sample, scaled)
            widest = dict([views(transitions).popitem()])
            return best(examples, _reward_families(transitions, examples, widest), _EXACT)

        is_apart = min(is_last.sum(), (~is_last).sum()) >= FEWEST_OF_A_KIND and (
            data.terminated.any() or any(differ(x[is_last], x[~is_last]) for x in scaled.T)
        )
        self._fits = [fit(~is_last), fit(is_last)] if is_apart else [fit(is_last | True)] * 2

    def __call__(self, query: Query, successors: Batch, terminated: Array) -> Array:
        transitions, results = self._transitions, np.empty((len(terminated), len(self._scales)))
        kinds = self._is_last(terminated, query.steps)
        for kind, own in by_value(1 * kinds):
            for rows in transitions.in_chunks(own):
                after = transitions.coordinates.encode(take(successors, rows))
                wide = widened(transitions.asked(query.take(rows)), after, terminated[rows])
                fits = self._fits[kind]
                for name in {fit.name for fit in fits}:
                    targets = [fit.target for fit in fits if fit.name == name]
                    found = fits[targets[0]].every_target(wide, query.fits[rows])
                    results[rows[:, None], targets] = found[:, targets]
        return np.asarray(self._centres + self._scales * results.clip(*self._limits))

    def _is_last(self, terminated: Array, steps: Array) -> Array:
        log = self._transitions.log
        return np.asarray(terminated | ((steps == log.data.horizon - 1) & (log.span is None)))


def _reward_families(
    transitions: Transitions, examples: Examples, read: dict[str, Array]
) -> Iterator[Candidate]:
    coordinates = transitions.coordinates
    flag = np.array([2 * coordinates.width])
    yield Candidate("a constant", flag[:0], constant)
    if (own := transitions.log.knowledge.regressor) is not None:
        widest = np.r_[list(read.values())[-1], flag]
        yield Candidate(type(own).__name__, widest, partial(scikit, regressor=own, seed=0))
    yield Candidate("set by action and termination", flag, _ridge(bases.linear))
    by_name = {view: np.r_[columns, flag] for view, columns in read.items()}
    curves: dict[str, Callable[[Examples], Basis]] = {"linear": bases.linear}
    is_narrow = not coordinates.is_reduced and coordinates.width <= 32
    if is_narrow:
        curves["exponential"] = partial(bases.exponential, scales=coordinates.scale)
    for name, basis in curves.items():
        for view, columns in by_name.items():
            yield Candidate(f"{name} in {view}", columns, _ridge(basis))
    for degree in (2, 3):
        for view, columns in by_name.items():
            if bases.count_terms(viewed(examples, columns), degree) <= 130:
                learner = _ridge(partial(bases.polynomial, degree=degree))
                yield Candidate(f"degree {degree} in {view}", columns, learner)
    view, columns = next(iter(by_name.items()))
    is_binary = examples.targets.shape[1] == 1 and len(np.unique(examples.targets)) == 2
    if is_binary and bases.count_terms(viewed(examples, columns), 2) <= 130:
        yield Candidate(f"logistic, of degree 2 in {view}", columns, _logistic_reward)
    bumps = partial(bases.radial, width=0.4)
    for view, columns in list(by_name.items())[:2]:
        if len(columns) <= 64:
            yield Candidate(f"additive in {view}", columns, _ridge(bases.additive))
        yield Candidate(f"radial in {view}", columns, _ridge(bumps))
    view, columns = list(by_name.items())[-1]
    if is_narrow and len(columns) > 2 * coordinates.width:
        if bases.count_terms(viewed(examples, columns), 2) <= 130:
            costs = _ridge(
                partial(bases.with_moves, make_basis=partial(bases.polynomial, degree=2))
            )
            yield Candidate("degree 2 and the size of each change", columns, costs)
        curves = {"an additive": bases.additive, "a radial": bumps}
        for name, basis in curves.items():
            progress = _ridge(partial(bases.potential_change, make_basis=basis))
            yield Candidate(f"the change in {name} potential", columns, progress)
    yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))


def _ridge(basis: Callable[[Examples], Basis]) -> Learner:
    return partial(ridge, make_basis=basis)


def _logistic_reward(examples: Examples) -> Predictor:
    low, high = examples.targets.min(), examples.targets.max()
    flags = examples._replace(targets=1.0 * (examples.targets == high))
    chances = logistic(flags, bases.polynomial(examples, 2), 1.0)
    return lambda inputs, members: np.asarray(low + (high - low) * chances(inputs, members))


def views(transitions: Transitions) -> dict[str, Array]:
    """The sets of columns that a rule may read, by name. The last is the widest."""
    width = transitions.coordinates.width
    before = {"the state": np.arange(width)}
    if not transitions.has_successor.all():
        return before
    return {
        "the next state": width + np.arange(width),
        **before,
        "both states": np.arange(2 * width),
    }


def sample_rows(
    transitions: Transitions, train_mask: Array, rare: list[Array], usual: int
) -> tuple[Array, Array]:
    """Rows that favour the rare kinds, and how many rows each one stands for."""
    samples, weights, left = [], [], train_mask
    quotas = [(kind, max(_RARE_ROWS, int(usual * kind.mean()))) for kind in rare]
    for kind, most in [*quotas, (left, usual)]:
        rows = transitions.some(left & kind, most)
        samples.append(rows)
        weights.append(np.full(len(rows), (left & kind).sum() / max(len(rows), 1)))
        left = left & ~kind
    return np.concatenate(samples), np.concatenate(weights)


def examples_at(transitions: Transitions, rows: Array, weights: Array, values: Array) -> Examples:
    ended = transitions.log.data.terminated[rows]
    inputs = widened(transitions.hinted(rows), transitions.after(rows), ended)
    examples = transitions.examples(rows, inputs, values[rows].reshape(len(rows), -1).astype(float))
    return examples._replace(weights=weights / weights.mean())


def widened(inputs: Inputs, after: Array, ended: Array | float) -> Inputs:
    states = np.empty((len(after), 2 * after.shape[1] + 1))
    states[:, : after.shape[1]], states[:, after.shape[1] : -1] = inputs.states, after
    states[:, -1] = ended
    return inputs._replace(states=states)
