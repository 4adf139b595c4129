"""A cross-fitted, calibrated model of the behaviour policy, for logs without propensities."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy.special import log_softmax, logsumexp

from gym_ope.batches import Array, chunks, some_rows, take
from gym_ope.learners.designs import sparse_design
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.states import count_actions, number_actions, number_rows
from gym_ope.policies import ClippedGaussian

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log

_MOST_ROWS = 50_000
_MOST_FOR_TREES = 100_000  # rows times actions
_MOST_CLASSES = 128
_FOLDS = 3
_REPEATED_ROWS, _MOST_REPEATS = 6000, 6
_PLAUSIBLE_GAP = 0.02  # in log-likelihood a step


class Behaviour(NamedTuple):
    """Held-out log-propensities from the best model, and from its mix with the runner-up."""

    name: str
    log_propensities: Array
    rival: Array


def fit_behaviour(log: Log) -> Behaviour:
    """Fit several families, and rank them by held-out likelihood."""
    data = log.data
    if isinstance(data.action_space, spaces.Box):
        fits = dict(_densities(log))
    else:
        fits = _probabilities(log, _inputs(log, slice(None)))
    best, second = sorted(fits, key=lambda name: -fits[name].sum())[:2]
    gap = max(float(np.mean(fits[best] - fits[second])), 1e-12)
    share = float(np.clip(_PLAUSIBLE_GAP / gap, 0.02, 0.99))
    rival = np.logaddexp(np.log1p(-share) + fits[best], np.log(share) + fits[second])
    return Behaviour(best, fits[best], rival)


def _inputs(log: Log, rows: Array | slice) -> Array:
    clock = log.data.steps[rows] / log.data.lengths.max()
    return np.column_stack([log.encoder.encode(take(log.data.observations, rows)), clock])


def _held_out(log: Log, predict: Callable[[Array, Array], Array]) -> Array:
    """`predict(training rows, other rows)` for each fold, put back in row order.

    A small log is split several times and the results averaged, so that no seed matters.
    """
    repeats, total = int(np.clip(_REPEATED_ROWS // log.data.n_steps, 1, _MOST_REPEATS)), 0.0
    for repeat in range(repeats):
        fold, parts = log.folds(_FOLDS, repeat).scorer[log.data.episodes], []
        for held in range(fold.max() + 1):
            training = np.flatnonzero(fold != held) if fold.any() else np.arange(len(fold))
            training = training[some_rows(len(training), _MOST_ROWS, log.rng("behaviour"))]
            parts.append(predict(training, np.flatnonzero(fold == held)))
        predictions = np.empty_like(stacked := np.concatenate(parts))
        predictions[np.argsort(fold, kind="stable")] = stacked
        total = total + predictions
    return np.asarray(total / repeats)


def _probabilities(log: Log, inputs: Array) -> dict[str, Array]:
    """Where joint actions are too many to list, each component is given the ones before it."""
    data = log.data
    listed = count_actions(data.action_space)
    parts = (
        [number_actions(data.actions, data.action_space)]
        if listed is not None and (listed <= 64 or data.actions.ndim == 1)
        else list(data.actions.reshape(data.n_steps, -1).T)
    )
    masks = data.masks if isinstance(data.action_space, spaces.Discrete) else None
    fits: dict[str, Array] = {}
    for index, part in enumerate(parts):
        labels, within = _classes(part)
        given, allowed = np.column_stack([inputs, *parts[:index]]), np.ones(labels.max() + 1, bool)
        if masks is not None and not within.any():
            allowed = masks[:, np.unique(part)]
        for name, logits in _classifiers(log, given, labels, parts[:index]):
            fits[name] = fits.get(name, 0) + within + _calibrated(logits, labels, allowed)
    return fits


def _classes(actions: Array) -> tuple[Array, Array]:
    """Each action's class, and its log share of that class. The rarest of many share one."""
    _, labels, counts = np.unique(actions, return_inverse=True, return_counts=True)
    if len(counts) <= _MOST_CLASSES:
        return labels, np.zeros(len(labels))
    classes = np.argsort(np.argsort(-counts, kind="stable")).clip(max=_MOST_CLASSES)[labels]
    return classes, np.log(counts[labels] / np.bincount(classes)[classes])


def _classifiers(
    log: Log, inputs: Array, labels: Array, earlier: list[Array]
) -> Iterator[tuple[str, Array]]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    n_classes = int(labels.max()) + 1

    def classify(model: Any, training: Array, rows: Array) -> Array:
        shares = (np.bincount(labels[training], minlength=n_classes) + 0.5) / len(training)
        chances = np.tile(shares * min(3 / np.sqrt(len(training)), 0.01), (len(rows), 1))
        if np.ptp(labels[training]) == 0:
            return np.asarray(np.log(np.tile(shares, (len(rows), 1))))
        model.fit(inputs[training], labels[training])
        chances[:, model.classes_] += model.predict_proba(inputs[rows])
        return np.log(chances)

    linear = LogisticRegression(max_iter=500, tol=1e-3)
    yield "logistic regression", _held_out(log, lambda *rows: classify(linear, *rows))
    if (states := log.states) is not None:
        seen = (states.codes[: len(labels)], *earlier)
        for name, key in (("state", seen), ("state and step", (*seen, log.data.steps))):
            yield f"counts by {name}", _counts(log, number_rows(key).codes, labels)
        return
    if len(labels) * n_classes > _MOST_FOR_TREES:
        yield "small networks", _network_logits(log, inputs, labels)
        return
    trees = HistGradientBoostingClassifier(
        max_iter=40, learning_rate=0.15, max_leaf_nodes=12, l2_regularization=5.0
    )
    trees.set_params(early_stopping=False, random_state=0)
    yield "boosted trees", _held_out(log, lambda *rows: classify(trees, *rows))


def _network_logits(log: Log, inputs: Array, labels: Array) -> Array:
    """One network serves all the actions, where boosting needs trees for each."""
    from gym_ope.learners.likelihood import Columns

    folds, n_classes = log.folds().scorer[log.data.episodes], int(labels.max()) + 1
    pools = [np.flatnonzero((folds != fold) | (not folds.any())) for fold in range(folds.max() + 1)]
    design, flags = (
        sparse_design(len(labels), log.training),
        labels[:, None] == np.arange(n_classes),
    )
    inputs = np.hstack([inputs, inputs[:, : log.encoder.width] @ log.encoder.ranks]).clip(-20, 20)
    targets = inputs[:, :0], flags.astype(np.float32), np.zeros(n_classes, int)
    networks = Columns(inputs, *targets, pools, design, log.training.device, log.seed)
    floor = flags.mean(axis=0) * min(3 / np.sqrt(len(labels)), 0.01)
    return np.asarray(np.log(networks(inputs, 1 + folds)[2] + floor))


def _counts(log: Log, groups: Array, labels: Array) -> Array:
    """Counts from the other folds, shrunk to the overall shares by the likeliest amount."""
    n_classes, split = int(labels.max()) + 1, log.folds(20)
    fold = split.scorer[log.data.episodes]

    def tally(keys: Array) -> Array:
        cells = np.bincount(keys * n_classes + labels, minlength=(keys.max() + 1) * n_classes)
        return cells.reshape(-1, n_classes)[keys]

    counts = tally(groups) - tally(number_rows((groups, fold)).codes)
    shares, totals = np.bincount(labels) / len(labels), counts.sum(axis=1)
    own = counts[np.arange(len(labels)), labels]
    prior = max(
        np.geomspace(0.05, 5000, 16),
        key=lambda size: np.log((own + size * shares[labels]) / (totals + size)).sum(),
    )
    return np.asarray(np.log(counts + prior * shares))


def _calibrated(logits: Array, labels: Array, allowed: Array) -> Array:
    """The labels' log-probabilities with the logits drawn towards the overall shares, or away,
    by the likeliest amount."""
    shares = np.log(np.bincount(labels) / len(labels))

    def at(sharpness: float, rows: slice) -> Array:
        usable = np.broadcast_to(allowed, logits.shape)[rows]
        chances = log_softmax(
            np.where(usable, shares + sharpness * (logits[rows] - shares), -1e3), axis=1
        )
        return np.asarray(np.take_along_axis(chances, labels[rows, None], axis=1)[:, 0])

    sample = slice(None, None, max(len(labels) // _MOST_ROWS, 1))
    return at(max(np.linspace(0, 2, 41), key=lambda s: at(s, sample).sum()), slice(None))


def mean_actions(log: Log) -> Array:
    """(N, A): the behaviour's mean Box action at each row, by cross-fitted ridge regression."""
    from sklearn.linear_model import RidgeCV

    data, rng = log.data, log.rng("densities")
    actions = data.actions.reshape(data.n_steps, -1).astype(float)
    sample = _inputs(log, some_rows(data.n_steps, 5000, rng))
    basis = RadialBasis(sample, min(data.n_steps // 30, 100), rng)

    def regress(training: Array, rows: Array) -> Array:
        training = training if len(training) > 1 else np.r_[training, training]
        ridge = RidgeCV(np.geomspace(1e-6, 1e3, 10)).fit(
            basis(_inputs(log, training)), actions[training]
        )
        parts = [ridge.predict(basis(_inputs(log, rows[part]))) for part in chunks(len(rows), 256)]
        return np.concatenate(parts).reshape(len(rows), -1)

    return _held_out(log, regress)


def _densities(log: Log) -> Iterator[tuple[str, Array]]:
    """Mixtures of clipped Gaussians for the held-out errors of `mean_actions`."""
    from sklearn.mixture import GaussianMixture

    data, means = log.data, log.mean_actions
    assert isinstance(data.action_space, spaces.Box)
    actions = data.actions.reshape(means.shape).astype(float)
    sample = some_rows(data.n_steps, 5000, log.rng("densities"))
    scale = np.maximum((actions - means).std(axis=0), 1e-6)
    errors = np.tile((actions - means)[sample] / scale, (1 if len(sample) > 4 else 5, 1))
    for count in (1, 4):
        mixture = GaussianMixture(
            count, covariance_type="diag", reg_covar=0.02, init_params="random", random_state=0
        ).fit(errors)
        terms = [
            np.log(share)
            + ClippedGaussian(
                (means + scale * offset).reshape(data.actions.shape),
                np.broadcast_to(scale * np.sqrt(variance), means.shape).reshape(data.actions.shape),
                data.action_space,
            ).log_prob(data.actions)
            for share, offset, variance in zip(
                mixture.weights_, mixture.means_, mixture.covariances_, strict=True
            )
        ]
        yield f"regression with {count} Gaussian{'s' * (count > 1)}", logsumexp(terms, axis=0)
