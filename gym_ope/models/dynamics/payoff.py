"""Termination and reward, learned from the state, the action and the next state."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.models.dynamics import bases
from gym_ope.models.dynamics.learners import constant, logistic
from gym_ope.models.dynamics.motion import Learner, held_out
from gym_ope.models.dynamics.neighbours import Predictor
from gym_ope.models.dynamics.noise import Noise, random_share
from gym_ope.models.dynamics.ridge import Basis, ridge
from gym_ope.models.dynamics.transitions import Examples, Inputs, Transitions
from gym_ope.models.dynamics.trees import boosted, tree

_RARE_ROWS = 1000
_USUAL_ROWS = 8000
_ENDING_ROWS = 2000
_ROWS_FOR_BOOSTING = 300
_POOR_FIT = 0.1  # a share of the reward's variance
_EXACT = 1e-9  # a share of the variance that no further family is tried for


class Candidate(NamedTuple):
    """A family, and which of the columns (before, after, terminated) it reads."""

    name: str
    columns: Array
    learner: Learner


class Chosen(NamedTuple):
    name: str
    columns: Array
    predictor: Predictor
    residuals: Array

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return self.predictor(_reading(inputs, self.columns), members)[:, 0]


class Payoff:
    """The rules of the steps that the flagged rows teach."""

    def __init__(self, transitions: Transitions, teachers: Array) -> None:
        self._transitions, width = transitions, transitions.coordinates.width
        self._views = {"the state": np.arange(width)}
        if transitions.has_successor.all():
            both = {"both states": np.arange(2 * width)}
            self._views = {"the next state": width + np.arange(width), **self._views, **both}
        teachers = transitions.usable & (teachers | ~(teachers & transitions.usable).any())
        self.ending = self._fit_ending(teachers)
        self.reward = self._fit_reward(teachers)

    def __call__(
        self, inputs: Inputs, after: Array, members: Array, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """Rewards and termination flags; with no `rng`, their means."""
        wide = _widened(inputs, after, 0.0)
        chances = self.ending(wide, members).clip(0, 1)
        if rng is not None:
            wide.states[:, -1] = ended = rng.random(len(chances)) < chances
            rewards = self._paid(self.reward(wide, members))
            if self._noise.size:
                rewards = self._scattered(rewards, self._noise(wide, rng), rng)
            return rewards, ended
        rewards = self.reward(wide, members)
        if chances.any():
            rewards += chances * (self.reward(_widened(inputs, after, 1.0), members) - rewards)
        return self._paid(rewards), chances

    def _paid(self, scaled: Array) -> Array:
        return np.asarray((self._centre + self._scale * scaled).clip(*self._limits))

    def _scattered(self, means: Array, noise: Array | float, rng: np.random.Generator) -> Array:
        """A step down or up that stays within the limits and, unlike clipping, keeps the mean."""
        size = self._scale * np.abs(np.ravel(noise))
        down, up = (
            np.minimum(size, means - self._limits[0]),
            np.minimum(size, self._limits[1] - means),
        )
        rises = rng.random(len(means)) * (down + up) < down
        return np.asarray(means + np.where(rises, up, -down))

    def _sample(self, teachers: Array, rare: list[Array], usual: int) -> tuple[Array, Array]:
        """Rows that favour the rare kinds, and how many rows each one stands for."""
        samples, weights, left = [], [], teachers
        quotas = [(kind, max(_RARE_ROWS, int(usual * kind.mean()))) for kind in rare]
        for kind, most in [*quotas, (left, usual)]:
            rows = self._transitions.some(left & kind, most)
            samples.append(rows)
            weights.append(np.full(len(rows), (left & kind).sum() / max(len(rows), 1)))
            left = left & ~kind
        return np.concatenate(samples), np.concatenate(weights)

    def _examples(self, rows: Array, weights: Array, values: Array) -> Examples:
        transitions = self._transitions
        ended = transitions.log.data.terminated[rows]
        inputs = _widened(transitions.before(rows), transitions.after(rows), ended)
        examples = transitions.examples(rows, inputs, values[rows, None].astype(float))
        return examples._replace(weights=weights / weights.mean())

    def _fit_ending(self, teachers: Array) -> Chosen:
        ended = self._transitions.log.data.terminated
        close_calls = np.roll(ended, -1) | np.roll(ended, -2) | np.roll(ended, -3)
        self.ending_sample = self._sample(teachers, [ended, close_calls], _ENDING_ROWS)
        examples = self._examples(*self.ending_sample, ended)
        return _best(examples, self._ending_families(examples), good_enough=0.04)

    def _fit_reward(self, teachers: Array) -> Chosen:
        data = self._transitions.log.data
        rewards = data.rewards[teachers]
        self._centre, self._scale = float(np.median(rewards)), float(rewards.std()) or 1.0
        scaled = (data.rewards - self._centre) / self._scale
        # A reward that keeps returning to its extreme is taken to be bounded there.
        ends = np.array([rewards.min(), rewards.max()])
        recurs = (rewards[:, None] == ends).mean(axis=0) > max(0.05, 1 / len(rewards))
        padded = ends + np.ptp(ends) * np.array([-3, 3]) * ~recurs
        self._limits = padded.clip(*(data.reward_range or (-np.inf, np.inf)))
        rare = [data.terminated, np.abs(scaled) > 3]
        examples = self._examples(*self._sample(teachers, rare, _USUAL_ROWS), scaled)
        chosen = _best(examples, self._reward_families(examples), _EXACT)
        if len(examples.groups) >= _ROWS_FOR_BOOSTING and chosen.residuals.var() > _POOR_FIT:
            chosen = self._boosted_if_better(examples, chosen)
        columns = chosen.columns if len(chosen.columns) else self._views["the state"]
        share = random_share(_viewed(examples, columns), chosen.residuals)
        self._noise = Noise(examples.inputs, share * chosen.residuals)
        return chosen

    def _boosted_if_better(self, examples: Examples, chosen: Chosen) -> Chosen:
        """Slow to fit, but it finds the few columns that matter in a noisy reward."""
        view, columns = list(self._views.items())[-1]
        flagged = np.r_[columns, 2 * self._transitions.coordinates.width]
        rival = _best(examples, [Candidate(f"boosted trees on {view}", flagged, boosted)], 0.0)
        return min(chosen, rival, key=lambda fit: examples.weights @ fit.residuals[:, 0] ** 2)

    def _ending_families(self, examples: Examples) -> Iterator[Candidate]:
        yield Candidate("a constant", np.zeros(0, int), constant)
        for view, columns in self._views.items():
            yield Candidate(f"thresholds on {view}", columns, partial(tree, max_leaf_nodes=32))
        view, columns = next(iter(self._views.items()))
        yield Candidate(f"logistic in {view}", columns, partial(_logistic, bases.linear, 1.0))
        yield Candidate(f"a plane in {view}", columns, partial(_logistic, bases.linear, 1e-4))
        if bases.count_terms(_viewed(examples, columns), 2) < 100:
            curved = partial(_logistic, partial(bases.polynomial, degree=2), 1e-4)
            yield Candidate(f"a curved boundary in {view}", columns, curved)
        view, columns = list(self._views.items())[-1]
        smooth = partial(tree, max_leaf_nodes=8, min_samples_leaf=30)
        yield Candidate(f"a tree on {view}", columns, smooth)

    def _reward_families(self, examples: Examples) -> Iterator[Candidate]:
        coordinates = self._transitions.coordinates
        flag = np.array([2 * coordinates.width])
        yield Candidate("a constant", flag[:0], constant)
        yield Candidate("set by action and termination", flag, _ridge(bases.linear))
        views = {view: np.r_[columns, flag] for view, columns in self._views.items()}
        curves: dict[str, Callable[[Examples], Basis]] = {"linear": bases.linear}
        if not coordinates.is_reduced and coordinates.width <= 32:
            curves["exponential"] = partial(bases.exponential, scales=coordinates.scale)
        for name, basis in curves.items():
            for view, columns in views.items():
                yield Candidate(f"{name} in {view}", columns, _ridge(basis))
        for degree in (2, 3):
            for view, columns in views.items():
                if bases.count_terms(_viewed(examples, columns), degree) <= 130:
                    learner = _ridge(partial(bases.polynomial, degree=degree))
                    yield Candidate(f"degree {degree} in {view}", columns, learner)
        for view, columns in list(views.items())[:2]:
            if len(columns) <= 64:
                yield Candidate(f"additive in {view}", columns, _ridge(bases.additive))
            bumps = _ridge(partial(bases.radial, width=0.4))
            yield Candidate(f"radial in {view}", columns, bumps)
        view, columns = list(views.items())[-1]
        yield Candidate(f"thresholds on {view}", columns, partial(tree, max_leaf_nodes=32))


def _ridge(basis: Callable[[Examples], Basis]) -> Learner:
    return partial(ridge, make_basis=basis)


def _logistic(basis: Callable[[Examples], Basis], penalty: float, examples: Examples) -> Predictor:
    return logistic(examples, basis(examples).features, penalty)


def _best(examples: Examples, candidates: Iterable[Candidate], good_enough: float) -> Chosen:
    """The first candidate is the constant, whose loss the others are measured against.

    Candidates come simplest first, and a later one must win by more than chance.
    """
    fits: list[tuple[float, Chosen]] = []
    for name, columns, learner in candidates:
        viewed = _viewed(examples, columns)
        predictor = learner(viewed)
        residuals = viewed.targets - held_out(predictor, viewed)
        loss = float(np.average(residuals[:, 0] ** 2, weights=examples.weights))
        if not fits or loss * (1 + 0.5 / len(residuals) ** 0.5) < fits[-1][0]:
            fits.append((loss, Chosen(name, columns, predictor, residuals)))
        if loss <= good_enough * fits[0][0]:
            break
    return fits[-1][1]


def _widened(inputs: Inputs, after: Array, ended: Array | float) -> Inputs:
    states = np.empty((len(after), 2 * after.shape[1] + 1))
    states[:, : after.shape[1]], states[:, after.shape[1] : -1] = inputs.states, after
    states[:, -1] = ended
    return Inputs(states, inputs.actions, inputs.cells)


def _reading(inputs: Inputs, columns: Array) -> Inputs:
    return Inputs(inputs.states[:, columns], inputs.actions, inputs.cells)


def _viewed(examples: Examples, columns: Array) -> Examples:
    return examples._replace(inputs=_reading(examples.inputs, columns))
