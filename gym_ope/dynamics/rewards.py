"""Rewards and other outcomes of a step, learned from the state, the action and the next state."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gym_ope.batches import Array, take
from gym_ope.dynamics.inputs import MOST_ROWS
from gym_ope.dynamics.model import Generator
from gym_ope.dynamics.noise import RewardNoise, random_share, reward_limits
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners import bases
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import Examples, Inputs, Learner
from gym_ope.learners.designs import index_design
from gym_ope.learners.ridge import ridge
from gym_ope.learners.scikit import constant, logistic, scikit
from gym_ope.learners.selection import Candidate, best, viewed
from gym_ope.learners.trees import Tree
from gym_ope.nuisance.columns import AS_IF_LAST
from gym_ope.nuisance.log import FittedLog

_CLOSE_ENOUGH = 1e-3  # a share of the variance of the rewards that do not terminate
_REWARD_ROWS, _RARE_ROWS = 8000, 1000
_FEWEST_OF_A_KIND, _ROWS_FOR_A_NETWORK = 20, 2000
_FAR_BETTER = 0.5  # a share of a mean squared error
_SETTLED = 0.2  # a share of the variance that the state may leave
_EXACT = 1e-9  # a share of the variance that no further family is tried for


class RewardModel:
    """Learns (N, K) `values`, or else the log's rewards, on the rows of `train_mask`.

    A prize or a penalty often replaces the usual reward. So the steps that terminate have a
    `final` rule apart from the `running` one, where that predicts better.
    """

    def __init__(
        self, transitions: Transitions, train_mask: Array, values: Array | None = None
    ) -> None:
        data, fit = transitions.log.data, partial(RewardRule, transitions, values)
        self.running = self.final = joint = fit(train_mask)
        kinds = train_mask & ~data.terminated, train_mask & data.terminated
        if min(counts := [np.count_nonzero(kind) for kind in kinds]) < _FEWEST_OF_A_KIND:
            return
        running, final = ((data.rewards[:, None] if values is None else values)[x] for x in kinds)
        stands_out = np.mean((final - running.mean(axis=0)) ** 2, axis=0) > 9 * running.var(axis=0)
        close = _CLOSE_ENOUGH * running.var(axis=0) + 1e-9 * final.var(axis=0)
        if (is_open := stands_out & (joint.errors > close)).any():
            apart = fit(kinds[0]), fit(kinds[1])
            errors = np.average([rule.errors for rule in apart], axis=0, weights=counts)
            if (errors < 0.9 * joint.errors)[is_open].any():
                self.running, self.final = apart

    def __call__(
        self,
        wide: Inputs,
        ended: Array,
        members: Array,
        rng: Generator = None,
        means: tuple[Array | None, ...] = (None, None),
    ) -> Array:
        """(N, K), for inputs that are `widened` as if no step terminated.

        `ended` holds flags or chances. Another model's (N,) `means` replace those of each rule.
        """
        rewards = self.running(wide, members, rng, means[0])
        if len(rows := np.flatnonzero(ended)):
            (own := wide.take(rows)).states[:, -1] = 1
            final = self.final(own, members[rows], rng, take(means[1], rows))
            rewards[rows] += ended[rows, None] * (final - rewards[rows])
        return rewards


class LastRewards(RewardModel):
    """For the horizon's last step, which each of the `logs` shows once an episode.

    A function such as `success * (step == last)` also says what it would give at the other rows.
    If the state all but settles that, they teach its rule, and show the outcomes that no logged
    episode ended with.
    """

    def __init__(
        self, transitions: Transitions, train_mask: Array, logs: Sequence[FittedLog] = ()
    ) -> None:
        values = np.column_stack([log.data.rewards for log in logs]) if logs else None
        super().__init__(transitions, train_mask, values)
        known = [log.data.infos.get(AS_IF_LAST) for log in logs or [transitions.log]]
        self._places = np.flatnonzero([each is not None for each in known])
        if len(self._places):
            values = np.column_stack([each for each in known if each is not None])
            self._rule = RewardRule(transitions, values, np.ones(len(values), bool))
            self._is_settled = self._rule.errors < _SETTLED * values.var(axis=0)

    def __call__(
        self,
        wide: Inputs,
        ended: Array,
        members: Array,
        rng: Generator = None,
        means: tuple[Array | None, ...] = (None, None),
    ) -> Array:
        rewards = super().__call__(wide, ended, members, rng, means)
        if len(self._places) and self._is_settled.any():
            rows = np.flatnonzero(ended == 0)
            settled = self._rule(wide.take(rows), members[rows])[:, self._is_settled]
            rewards[np.ix_(rows, self._places[self._is_settled])] = settled
        return rewards


class RewardRule:
    """For each outcome, the family with the least held-out mean squared error, its `errors` (K,).

    Only the log's own reward is drawn with noise.
    """

    def __init__(self, transitions: Transitions, values: Array | None, train_mask: Array) -> None:
        data, by_name, is_reward = transitions.log.data, views(transitions), values is None
        values = data.rewards[:, None] if values is None else values
        own = values[train_mask]
        deviations = own.std(axis=0)
        self._centres, self._scales = np.median(own, axis=0), np.where(deviations, deviations, 1.0)
        self._limits = reward_limits(own, data.reward_range if is_reward else None)
        scaled = (values - self._centres) / self._scales
        rare = [data.terminated, (abs(scaled) > 3).any(axis=1)]
        factor = max(min(transitions.most_rows, data.n_steps) // MOST_ROWS, 1)
        sample = sample_rows(transitions, train_mask, rare, factor * _REWARD_ROWS)
        examples = examples_at(transitions, *sample, scaled)
        self._fits = best(examples, _reward_families(transitions, examples, by_name), _EXACT)
        self.errors = np.array([fit.loss for fit in self._fits]) * self._scales**2
        self.name, self._noise = (fit := self._fits[0]).name, None
        if is_reward:
            residuals = fit.residuals(examples)
            read = viewed(examples, fit.columns if len(fit.columns) else by_name["the state"])
            noise = self._scales * random_share(read, residuals) * residuals
            self._noise = RewardNoise(own[:, 0], self._limits, examples.inputs, noise)

    def __call__(
        self, wide: Inputs, members: Array, rng: Generator = None, means: Array | None = None
    ) -> Array:
        means = self._means(wide, members) if means is None else means[:, None]
        means = np.asarray(means.clip(*self._limits))
        return means if rng is None or self._noise is None else self._noise(means, wide, rng)

    def _means(self, wide: Inputs, members: Array) -> Array:
        families = {fit.name: fit for fit in self._fits}
        found = {name: fit.every_target(wide, members) for name, fit in families.items()}
        scaled = np.column_stack([found[fit.name][:, fit.target] for fit in self._fits])
        return np.asarray(self._centres + self._scales * scaled)


def _reward_families(
    transitions: Transitions, examples: Examples, read: dict[str, Array]
) -> Iterator[Candidate]:
    coordinates = transitions.coordinates
    flag = np.array([2 * coordinates.width])
    yield Candidate("a constant", flag[:0], constant)
    if (own := transitions.log.knowledge.regressor) is not None:
        widest = np.r_[list(read.values())[-1], flag]
        yield Candidate(
            type(own).__name__, widest, partial(scikit, regressor=own, seed=transitions.log.seed)
        )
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
        yield Candidate(f"logistic, of degree 2 in {view}", columns, _TwoRewards)
    bumps = partial(bases.radial, width=0.4)
    # Among the many inputs of a NARX model, distances and single thresholds say little.
    is_dense = transitions.is_dense
    for view, columns in list(by_name.items())[: 0 if is_dense else 2]:
        if len(columns) <= 64:
            yield Candidate(f"additive in {view}", columns, _ridge(bases.additive))
        yield Candidate(f"radial in {view}", columns, _ridge(bumps))
    view, columns = list(by_name.items())[-1]
    if is_narrow and not is_dense and len(columns) > 2 * coordinates.width:
        if bases.count_terms(viewed(examples, columns), 2) <= 130:
            costs = _ridge(
                partial(bases.with_moves, make_basis=partial(bases.polynomial, degree=2))
            )
            yield Candidate("degree 2 and the size of each change", columns, costs)
        curves = {"an additive": bases.additive, "a radial": bumps}
        for name, basis in curves.items():
            progress = _ridge(partial(bases.potential_change, make_basis=basis))
            yield Candidate(f"the change in {name} potential", columns, progress)
    if not is_dense:
        yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))
    if has_network := is_dense and len(examples.groups) >= _ROWS_FOR_A_NETWORK:
        yield Candidate(f"a small network on {view}", columns, partial(_Network, transitions.log))
    if examples.inputs.hints is not None:  # They leave no room for whole polynomials.
        # Their products err one way as soon as a rollout strays, and that adds up over its steps.
        share = _FAR_BETTER if has_network else 1.0
        yield Candidate(f"selected terms in {view}", columns, _SelectedTerms, share)


def _ridge(basis: Callable[[Examples], Basis]) -> Learner:
    return partial(ridge, make_basis=basis)


class _SelectedTerms:
    """Their products can grow without limit, so the mean stays among the logged rewards."""

    def __init__(self, examples: Examples) -> None:
        self._limits = examples.targets.min(axis=0), examples.targets.max(axis=0)
        self._means = ridge(examples, bases.stepwise)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return np.asarray(self._means(inputs, members).clip(*self._limits))


class _Network:
    """It finds the sums of lags and averages that stand for a hidden state, and curves of those."""

    def __init__(self, log: FittedLog, examples: Examples) -> None:
        from gym_ope.learners.likelihood import Columns

        inputs, targets = examples.inputs.joined(), examples.targets
        self._limits, rows = (targets.min(axis=0), targets.max(axis=0)), []
        for own in examples.split.training_rows()[1:]:  # Each is drawn as often as it weighs.
            weights = np.ones(len(own)) if examples.weights is None else examples.weights[own]
            rows.append(own.repeat(np.rint(8 * weights).astype(int).clip(1)))
        settings = index_design(log.training), log.training.device, log.seed
        self._fit = Columns(inputs, targets, targets[:, :0], np.zeros(0, int), rows, *settings)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return np.asarray(self._fit(inputs.joined(), members)[0].clip(*self._limits))


class _TwoRewards:
    """The mean of a reward that takes two values, by the chance of the greater."""

    def __init__(self, examples: Examples) -> None:
        self._low, self._high = examples.targets.min(), examples.targets.max()
        flags = examples._replace(targets=1.0 * (examples.targets == self._high))
        self._chances = logistic(flags, bases.polynomial(examples, 2), 1.0)

    def __call__(self, inputs: Inputs, members: Array) -> Array:
        return np.asarray(self._low + (self._high - self._low) * self._chances(inputs, members))


def views(transitions: Transitions) -> dict[str, Array]:
    """The sets of columns that a rule may read, by name. The last is the widest."""
    width = transitions.coordinates.width
    before = {"the state": np.arange(width)}
    if not transitions.log.has_successor.all():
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
    inputs = widened(transitions.inputs(rows), transitions.after(rows), ended)
    examples = transitions.examples(rows, inputs, values[rows].reshape(len(rows), -1).astype(float))
    return examples._replace(weights=weights / weights.mean())


def widened(inputs: Inputs, after: Array, ended: Array | float) -> Inputs:
    """With (N, 2D + 1) states: before the step, after it, and whether it terminated."""
    states = np.empty((len(after), 2 * after.shape[1] + 1))
    states[:, : after.shape[1]], states[:, after.shape[1] : -1] = inputs.states, after
    states[:, -1] = ended
    return inputs._replace(states=states)
