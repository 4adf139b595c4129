"""What a log has lost: weights with which other episodes stand for it, and draws for models.

Models learn from the completed rows. The weights undo those draws wherever rows are averaged.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, chunks, is_finite_space, leaves, map_leaves, some_rows, take
from gym_ope.data import Dataset
from gym_ope.errors import LogError
from gym_ope.inference.constants import SUSPICIOUS
from gym_ope.learners.encoder import Encoder
from gym_ope.learners.ridge import Gram
from gym_ope.nuisance.states import number_rows

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog

_FEWEST_LOSSES = 10
_MOST_ROWS = 20_000  # of each kind, to fit on
_LOSSES_A_COLUMN = 10
_MOST_DONORS = 20_000
_NEAREST = 10
_PENALTIES = np.geomspace(1e-6, 1e4, 6)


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
    """How many rows each one stands for: on reaching its step, and in having a known reward."""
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
    """(3, rows) odds `c_t exp(slope * f(x))`, and their rivals. f is a cross-fitted score.

    Each stratum's c_t makes those who stay stand for exactly all of it, so with a slope of 0
    these are Kaplan and Meier's. The slope is 0 unless held-out rows confirm it.
    """
    n_lost, scores, name = np.bincount(strata, is_lost), np.zeros((3, len(rows))), None
    telling = np.flatnonzero((n_lost > 0)[strata] & (n_lost < np.bincount(strata))[strata])
    lost = is_lost[telling]
    if min(lost.sum(), (~lost).sum()) >= _FEWEST_LOSSES:
        fits = _held_out_scores(log, rows[telling], lost, is_last)
        slopes = {key: _slope(score, lost, strata[telling]) for key, score in fits.items()}
        best, *others = sorted(fits, key=lambda key: -slopes[key][0] / slopes[key][1])
        slope, error = slopes[best]
        if slope > SUSPICIOUS * error:
            name, second = best, others[0] if others else best
            scores[0, telling] = slope * fits[best]
            is_close = slopes[second][0] / slopes[second][1] > slope / error - SUSPICIOUS
            scores[2] = scores[0]
            scores[2, telling] += is_close * (slopes[second][0] * fits[second] - slope * fits[best])
            scores[1, telling] = (slope + error) * fits[best]
    relative = np.exp(scores.clip(-30, 30))
    totals = np.array([np.bincount(strata, each * ~is_lost) for each in relative])
    return relative * (n_lost / np.where(totals > 0, totals, np.inf))[:, strata], name


def _held_out_scores(log: FittedLog, rows: Array, lost: Array, is_last: bool) -> dict[str, Array]:
    """Each family's log-odds, from models that have not seen the row's episode."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    data, rng = log.data, log.rng("censoring")
    scale = data.rewards.std() or 1.0

    def inputs(places: Array | slice) -> Array:
        own = rows[places]
        seen = [data.observations] + [data.next_observations] * log.given.final_observations_known
        columns = [log.encoder.encode(take(each, own)) for each in seen]
        columns += [each @ log.encoder.ranks for each in columns]
        paid = 0.0 if is_last else (data.rewards[own] - data.rewards.mean()) / scale
        clock = data.steps[own] / data.lengths.max()
        return np.column_stack(
            [*columns, log.action_basis(data.actions[own]), paid + 0 * clock, clock]
        )

    kinds = map(np.flatnonzero, (lost, ~lost))
    sample = np.concatenate([own[some_rows(len(own), _MOST_ROWS, rng)] for own in kinds])
    known, labels = inputs(sample), lost[sample]

    def sparse(used: Array) -> Callable[[Array], Array]:
        """On the columns and squares that tell most, as far as there are losses to fit them."""
        terms = np.hstack([known[used], known[used] ** 2 / 2])
        centred, flags = terms - terms.mean(axis=0), labels[used] - labels[used].mean()
        deviates = np.abs(flags @ centred) / (np.sqrt(flags**2 @ centred**2) + 1e-9)
        count = np.clip(np.count_nonzero(deviates > SUSPICIOUS), 1, lost.sum() // _LOSSES_A_COLUMN)
        kept = np.argsort(-deviates)[:count]
        fit = LogisticRegression(solver="newton-cholesky").fit(terms[:, kept], labels[used])
        return lambda x: np.asarray(fit.decision_function(np.hstack([x, x**2 / 2])[:, kept]))

    def boosted(used: Array) -> Callable[[Array], Array]:
        trees = HistGradientBoostingClassifier(
            max_iter=30, max_depth=3, l2_regularization=10, max_bins=32, early_stopping=False
        )
        return trees.fit(known[used], labels[used]).decision_function  # type: ignore[no-any-return]

    families = {"logistic regression": sparse}
    if lost.sum() >= _FEWEST_LOSSES**2:
        families["boosted trees"] = boosted
    folds = log.folds(3).scorer[data.episodes[rows]]
    scores = {name: np.zeros(len(rows)) for name in families}
    for fold in range(folds.max() + 1):
        used, held = folds[sample] != fold, np.flatnonzero(folds == fold)
        if len(np.unique(labels[used])) < 2:
            continue
        fits = {name: family(used) for name, family in families.items()}
        for part in chunks(len(held), known.shape[1]):
            queries = inputs(held[part])
            for name, fit in fits.items():
                scores[name][held[part]] = fit(queries)
        for score in scores.values():
            score[held] -= score[held].mean() if len(held) else 0.0
    return scores


def _slope(scores: Array, lost: Array, strata: Array) -> tuple[float, float]:
    """The slope at which those who stay, weighted by their odds, match the mean score of the
    lost in each stratum; and its standard error."""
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
    gaps = centred(0)[0]  # Under no dependence, which also holds where the lost stand apart.
    surprise = imbalance(0) / np.sqrt(gaps**2 @ (lost + centred(0)[1] ** 2))
    return slope, max(slope / surprise, 1e-9)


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
    room = _NEAREST // 2 * (high - low < _NEAREST)
    places = rng.integers(np.maximum(low - room, 0), np.minimum(high + room, len(donors)))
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
