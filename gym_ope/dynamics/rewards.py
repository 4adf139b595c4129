"""The reward of a step, with its noise, and the means of further outcomes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gym_ope.batches import Array, Batch, by_value, take
from gym_ope.dynamics.base import Query
from gym_ope.dynamics.candidates import examples_at, sample_rows, views, widened
from gym_ope.dynamics.noise import Noise, random_share
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners import bases
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner, Predictor
from gym_ope.learners.ridge import Basis, ridge
from gym_ope.learners.scikit import constant, logistic, scikit
from gym_ope.learners.selection import Candidate, Chosen, best, viewed
from gym_ope.learners.trees import Tree
from gym_ope.nuisance.log import differ

_USUAL_ROWS = 8000
FEWEST_OF_A_KIND = 20
_EXACT = 1e-9  # a share of the variance that no further family is tried for


class Reward:
    """The rule that the flagged rows teach. `error` is its held-out mean squared error."""

    def __init__(self, transitions: Transitions, teachers: Array) -> None:
        data, by_name = transitions.log.data, views(transitions)
        rewards = data.rewards[teachers]
        self._centre, self._scale = float(np.median(rewards)), float(rewards.std()) or 1.0
        scaled = (data.rewards - self._centre) / self._scale
        # A reward that keeps returning to its extreme is taken to be bounded there.
        ends = np.array([rewards.min(), rewards.max()])
        recurs = (rewards[:, None] == ends).mean(axis=0) > max(0.05, 1 / len(rewards))
        self._is_binary = bool(recurs.all() and np.isin(rewards, ends).all())
        padded = ends + np.ptp(ends) * np.array([-3, 3]) * ~recurs
        self._limits = padded.clip(*(data.reward_range or (-np.inf, np.inf)))
        sample = sample_rows(transitions, teachers, [data.terminated, abs(scaled) > 3], _USUAL_ROWS)
        examples = examples_at(transitions, *sample, scaled)
        (fit,) = best(examples, _families(transitions, examples, by_name), _EXACT)
        columns = fit.columns if len(fit.columns) else by_name["the state"]
        share = random_share(viewed(examples, columns), fit.residuals)
        self._fit, self._noise = fit, Noise(examples.inputs, share * fit.residuals)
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
            sample = sample_rows(transitions, among, [(abs(scaled) > 3).any(axis=1)], _USUAL_ROWS)
            examples = examples_at(transitions, *sample, scaled)
            widest = dict([views(transitions).popitem()])
            return best(examples, _families(transitions, examples, widest), _EXACT)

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


def _families(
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
        yield Candidate(f"logistic, of degree 2 in {view}", columns, _logistic)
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
            progress = _ridge(partial(bases.difference, make_basis=basis))
            yield Candidate(f"the change in {name} potential", columns, progress)
    yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))


def _ridge(basis: Callable[[Examples], Basis]) -> Learner:
    return partial(ridge, make_basis=basis)


def _logistic(examples: Examples) -> Predictor:
    low, high = examples.targets.min(), examples.targets.max()
    flags = examples._replace(targets=1.0 * (examples.targets == high))
    chances = logistic(flags, bases.polynomial(examples, 2).features, 1.0)
    return lambda inputs, members: np.asarray(low + (high - low) * chances(inputs, members))
