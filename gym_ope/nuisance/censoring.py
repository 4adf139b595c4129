"""What a log has lost: weights with which other episodes stand for it, and draws for models.

Models learn from the completed rows. The weights undo those draws wherever rows are averaged.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, by_value, is_finite_space, leaves, map_leaves, some_rows, take
from gym_ope.data import Dataset
from gym_ope.errors import LogError
from gym_ope.inference.constants import SUSPICIOUS
from gym_ope.learners.encoder import Encoder
from gym_ope.learners.ridge import Gram
from gym_ope.learners.selection import rank
from gym_ope.nuisance.states import number_rows

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog

_FEWEST_LOSSES = 10
_MOST_ROWS = 20_000  # of each kind, to fit on
_LOSSES_A_COLUMN = 10
_MOST_DONORS = 20_000
_NEAREST = 10
_PENALTIES = np.geomspace(1e-6, 1e4, 6)
Score = Callable[[Array], Array]


class Censoring(NamedTuple):
    """`logs` is what each row adds to its episode's log-weight: -log P(still followed).

    It is -inf where an outcome is unknown. `rivals` are as plausible. `name` says what model
    predicts the losses, and is None where only the step does.
    """

    logs: Array
    rivals: tuple[Array, ...] = ()
    name: str | None = None


def fit_censoring(log: FittedLog) -> Censoring:
    """A model of who is cut off after each step, and one of whose outcome goes unrecorded."""
    data, known = log.data, log.given.rewards_known
    is_lost = np.zeros(data.n_steps, bool)
    is_lost[log.last_rows[log.unfinished]] = True
    at_risk = np.flatnonzero(~data.terminated & (data.steps < data.horizon - 1))
    odds, name = _odds(log, at_risk, is_lost[at_risk], data.steps[at_risk], is_last=False)
    logs, stays = np.zeros((3, data.n_steps)), ~is_lost[at_risk]
    logs[:, at_risk[stays] + 1] = np.log1p(odds[:, stays])
    if known is not None:
        last = log.last_rows[data.finished]
        odds, other = _odds(log, last, ~known[last], np.zeros(len(last), np.int64), is_last=True)
        logs[:, last] += np.where(known[last], np.log1p(odds), -np.inf)
        name = name or other
    rivals = tuple(rival for rival in logs[1:] if not np.array_equal(rival, logs[0]))
    return Censoring(logs[0], rivals, name)


def presence(log: FittedLog) -> tuple[Array, Array]:
    """Each row's inverse chances of reaching its step, and of having a known reward."""
    data, known = log.data, log.given.rewards_known
    if not log.is_censored:
        return np.ones(data.n_steps), np.ones(data.n_steps)
    logs = np.where(np.isinf(log.censoring.logs), 0.0, log.censoring.logs)
    totals = np.cumsum(logs)
    followed = np.exp(totals - (totals - logs)[data.offsets[:-1]].repeat(data.lengths))
    if known is None:
        return followed, np.ones(data.n_steps)
    recorded = np.ones(data.n_steps)
    last = log.last_rows[data.finished]
    recorded[last] = np.exp(log.censoring.logs[last])
    return followed / np.where(recorded > 0, recorded, 1), recorded


def _odds(
    log: FittedLog, rows: Array, is_lost: Array, strata: Array, *, is_last: bool
) -> tuple[Array, str | None]:
    """(3, rows) odds of being lost, `c_t exp(slope * f(x))`, and the name of the score f.

    A row that stays has the weight 1 + odds. Each stratum's c_t makes their odds add up to the
    number lost, so with a slope of 0 the weights are Kaplan and Meier's. The slope is 0 unless
    held-out rows confirm it. The second and third odds are as plausible: they take a slope that
    is a standard error steeper, and the runner-up's score if that is nearly as good.
    """
    n_lost, log_odds, name = np.bincount(strata, is_lost), np.zeros((3, len(rows))), None
    mixed = np.flatnonzero((n_lost > 0)[strata] & (n_lost < np.bincount(strata))[strata])
    lost = is_lost[mixed]
    if min(lost.sum(), (~lost).sum()) >= _FEWEST_LOSSES:
        names, scores = _held_out_scores(log, rows[mixed], lost, is_last)
        slopes, errors = np.transpose([_slope(each, lost, strata[mixed]) for each in scores])
        z = slopes / errors
        best, *others = rank(-z)
        if z[best] > SUSPICIOUS:
            other = others[0] if others and z[others[0]] > z[best] - SUSPICIOUS else best
            name, steeper = names[best], slopes[best] + errors[best]
            factors = np.array([slopes[best], steeper, slopes[other]])
            log_odds[:, mixed] = factors[:, None] * scores[[best, best, other]]
    relative = np.exp(log_odds.clip(-30, 30))
    totals = np.array([np.bincount(strata, each * ~is_lost) for each in relative])
    return relative * (n_lost / np.where(totals > 0, totals, np.inf))[:, strata], name


def _held_out_scores(
    log: FittedLog, rows: Array, lost: Array, is_last: bool
) -> tuple[list[str], Array]:
    """The families' names, and their (families, rows) held-out log-odds of being lost."""
    data, rng = log.data, log.rng("censoring")
    scale = data.rewards.std() or 1.0

    def inputs(places: Array | slice) -> Array:
        own = rows[places]
        seen = [data.observations] + [data.next_observations] * log.given.final_observations_known
        columns = [log.encoder.encode(take(each, own)) for each in seen]
        columns += [each @ log.encoder.ranks for each in columns]
        columns += [] if log.past is None else [log.past.logged[own]]
        paid = 0.0 if is_last else (data.rewards[own] - data.rewards.mean()) / scale
        clock = data.steps[own] / data.lengths.max()
        return np.column_stack(
            [*columns, log.action_basis(data.actions[own]), paid + 0 * clock, clock]
        )

    sparse = partial(_sparse_logistic, lost.sum() // _LOSSES_A_COLUMN)
    families: dict[str, Callable[[Array, Array], Score]] = {"logistic regression": sparse}
    if lost.sum() >= _FEWEST_LOSSES**2:
        families["boosted trees"] = _boosted_trees
    kinds = map(np.flatnonzero, (lost, ~lost))
    sample = np.concatenate([own[some_rows(len(own), _MOST_ROWS, rng)] for own in kinds])
    known, labels, split = inputs(sample), lost[sample], log.folds(3).take(data.episodes[rows])
    if not np.ptp(split.scorer[sample]):  # One fold leaves nothing to hold out.
        return list(families), np.zeros((len(families), len(rows)))

    def learn(examples: tuple[Array, Array]) -> list[Score]:
        if examples[1].all() or not examples[1].any():
            return [lambda x: np.zeros(len(x))] * len(families)
        return [family(*examples) for family in families.values()]

    def predict(fold: int, places: Array) -> Array:
        queries = inputs(places)
        return np.column_stack([score(queries) for score in models[fold]])

    models = split.take(sample).fit(learn, lambda used: (known[used], labels[used]))
    scores = split.held_out(predict, known.shape[1])
    for _, fold in by_value(split.scorer):  # Each fold's models have a level of their own.
        scores[fold] -= scores[fold].mean(axis=0)
    return list(families), scores.T


def _sparse_logistic(most_terms: int, inputs: Array, lost: Array) -> Score:
    """On the columns and squares whose covariance with being lost is most significant."""
    from sklearn.linear_model import LogisticRegression

    terms = np.hstack([inputs, inputs**2 / 2])
    centred, flags = terms - terms.mean(axis=0), lost - lost.mean()
    z = np.abs(flags @ centred) / (np.sqrt(flags**2 @ centred**2) + 1e-9)
    kept = np.argsort(-z)[: np.clip(np.count_nonzero(z > SUSPICIOUS), 1, most_terms)]
    fit = LogisticRegression(solver="newton-cholesky").fit(terms[:, kept], lost)
    return lambda x: np.asarray(fit.decision_function(np.hstack([x, x**2 / 2])[:, kept]))


def _boosted_trees(inputs: Array, lost: Array) -> Score:
    from sklearn.ensemble import HistGradientBoostingClassifier

    trees = HistGradientBoostingClassifier(
        max_iter=30, max_depth=3, l2_regularization=10, max_bins=32, early_stopping=False
    )
    score: Score = trees.fit(inputs, lost).decision_function
    return score


def _slope(scores: Array, lost: Array, strata: Array) -> tuple[float, float]:
    """The slope at which those who stay, weighted by their odds, match the mean score of the
    lost in each stratum; and its standard error.

    The imbalance is `sum (lost - odds) * centred score`. With no dependence its terms have mean 0,
    so `z = sum / sqrt(sum of squares)` is about normal. The error is the slope over that z.
    """
    from scipy.optimize import brentq

    n_lost = np.bincount(strata, lost)

    def centred(slope: float) -> tuple[Array, Array]:
        odds = np.exp((slope * scores).clip(-30, 30)) * ~lost
        odds /= np.bincount(strata, odds)[strata]
        return scores - np.bincount(strata, odds * scores)[strata], odds * n_lost[strata]

    def imbalance(slope: float) -> float:
        return float(centred(slope)[0] @ lost)

    if not np.ptp(scores) or imbalance(0) <= 0:
        return 0.0, 1e-9
    slope = 4.0 if imbalance(4) > 0 else float(brentq(imbalance, 0, 4, xtol=1e-3))
    gaps, odds = centred(0)  # Unlike the fitted slope's, these hold where the lost stand apart.
    z = imbalance(0) / np.sqrt(gaps**2 @ (lost + odds**2))
    return slope, max(slope / z, 1e-9)


def lost_rows(data: Dataset) -> Array:
    """The last rows of cut episodes whose next observation only repeats their own."""
    if data.final_observations_known:
        return np.zeros(0, np.int64)
    last = data.offsets[1:] - 1
    rows = last[~data.terminated[last]]
    pairs = zip(
        *(leaves(take(x, rows)) for x in (data.observations, data.next_observations)), strict=True
    )
    same = [(now == after).all(axis=tuple(range(1, now.ndim))) for now, after in pairs]
    return np.asarray(rows[np.all(same, axis=0)])


def completed(data: Dataset) -> Dataset:
    if len(lost := lost_rows(data)):
        data = _with_successors(data, lost, np.random.default_rng(0))
    if data.rewards_known is not None:
        data = _with_outcomes(data, data.rewards_known, np.random.default_rng(1))
    return data


def _with_successors(data: Dataset, lost: Array, rng: np.random.Generator) -> Dataset:
    """That of a row with the same state and action, or else a regression's with a residual."""
    donors = np.setdiff1d(np.flatnonzero(~data.terminated), lost)
    if len(donors) < 2:
        return data
    some = donors[some_rows(len(donors), _MOST_DONORS, rng)]
    encoder = Encoder(take(data.observations, some), data.observation_space)
    before, after = (
        encoder.encode(take(x, some)) for x in (data.observations, data.next_observations)
    )
    fitted, guesses = _regression(data, some, after - before, lost)
    noise = (after - before - fitted)[rng.integers(len(some), size=len(lost))] * encoder.numeric
    drawn = encoder.decode(encoder.encode(take(data.observations, lost)) + guesses + noise, rng)

    def filled(column: Array, rows: Array, values: Array) -> Array:
        column = column.copy()
        column[rows] = values
        return column

    later = map_leaves(lambda old, new: filled(old, lost, new), data.next_observations, drawn)
    if is_finite_space(data.action_space):
        pairs = number_rows((data.observations, data.actions)).codes
        donors = donors[np.argsort(pairs[donors], kind="stable")]
        first, end = (np.searchsorted(pairs[donors], pairs[lost], x) for x in ("left", "right"))
        twins = donors[rng.integers(first[end > first], end[end > first])]
        later = map_leaves(lambda old: filled(old, lost[end > first], old[twins]), later)
    return replace(data, next_observations=later)


def _with_outcomes(data: Dataset, known: Array, rng: np.random.Generator) -> Dataset:
    """Predictive mean matching: the outcome of an episode with the same expected one."""
    donors, unknown = data.offsets[1:][data.finished] - 1, np.flatnonzero(~known)
    if len(donors) < 2:
        raise LogError(f"Only {len(donors)} episodes have an outcome. Check the outcome's column.")
    donors = donors[some_rows(len(donors), _MOST_DONORS, rng)]
    fitted, guesses = _regression(data, donors, data.rewards[donors], unknown)
    order = np.lexsort((rng.random(len(donors)), fitted.round(9)))
    low, high = (np.searchsorted(fitted[order], guesses + gap) for gap in (-1e-8, 1e-8))
    padding = _NEAREST // 2 * (high - low < _NEAREST)
    places = rng.integers(np.maximum(low - padding, 0), np.minimum(high + padding, len(donors)))
    rewards = data.rewards.copy()
    rewards[unknown] = data.rewards[donors[order[places]]]
    return replace(data, rewards=rewards, rewards_known=None)


def _regression(data: Dataset, rows: Array, targets: Array, asked: Array) -> tuple[Any, Any]:
    """Ridge on the state and action, at the `rows` that it learns from and at those `asked`.

    Each target takes the penalty with the least leave-one-out error.
    """
    parts = (data.observations, data.observation_space), (data.actions, data.action_space)
    both = np.r_[rows, asked]
    inputs = np.hstack([Encoder(take(x, rows), space).encode(take(x, both)) for x, space in parts])
    inputs -= inputs[: len(rows)].mean(axis=0)
    known, centred = inputs[: len(rows)], (targets - targets.mean(axis=0)).reshape(len(rows), -1)
    gram = Gram(known.T @ known)
    errors = sum(some.sum(axis=0) for some in gram.leave_one_out(known, centred, _PENALTIES))
    slopes = gram.solve_evenly(known.T @ centred, _PENALTIES[np.argmin(errors, axis=0)])
    guesses = targets.mean(axis=0) + (inputs @ slopes).reshape(len(both), *targets.shape[1:])
    return guesses[: len(rows)], guesses[len(rows) :]
