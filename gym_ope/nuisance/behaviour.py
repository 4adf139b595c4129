"""A cross-fitted, calibrated model of the behaviour policy, for logs without propensities."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

from gym_ope.batches import Array, concatenate, leaves, some_rows, take
from gym_ope.inference.constants import ENOUGH_EPISODES, SURPRISING, SUSPICIOUS
from gym_ope.learners.cross_fitting import count_folds
from gym_ope.learners.designs import sparse_design
from gym_ope.learners.encoder import MOST_LEVELS
from gym_ope.learners.ridge import Balance, GCVRidge
from gym_ope.learners.scikit import seeded_clone
from gym_ope.learners.selection import rank
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.states import count_actions, number_actions, number_rows
from gym_ope.nuisance.traces import Filters, Past
from gym_ope.policies import ClippedGaussian, Context

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog

_MOST_ROWS = 50_000
_MOST_FOR_TREES = 100_000  # rows times actions; two actions need only one tree a round
_FOLDS = 3
_FEW_INPUTS = 8  # beyond which the lasso grows
_REPEATED_ROWS, _MOST_REPEATS = 6000, 6
_PLAUSIBLE_GAP = 0.02  # in log-likelihood a step


type Predict = Callable[[Context], Array]
type Model = Callable[[Array], Array]


class Fit(NamedTuple):
    """A model's outputs at the logged rows, each held out, and its way to those at any others.

    Nothing in it refers to the log, so that a policy made of it can go to a worker.
    """

    held_out: Array
    predict: Predict

    def then(self, function: Callable[[Array], Array]) -> Fit:
        predict = self.predict
        return Fit(function(self.held_out), lambda context: function(predict(context)))


class BehaviourFit(NamedTuple):
    """(N,) held-out log-propensities from the best model; `rival` mixes in the runner-up.

    `logits` are that model's, for each of the `classes` that the listed actions fall in.
    """

    name: str
    log_propensities: Array
    rival: Array
    logits: Fit | None = None
    classes: Array | None = None
    # For Box actions, the `means`. Either model reads the memory of these `filters`, if any.
    means: Fit | None = None
    filters: Filters | None = None


def fit_behaviour(log: FittedLog) -> BehaviourFit:
    """It reads the episode's past too, if that predicts held-out episodes' actions better."""
    plain = _best_family(log, None)
    if len(log.data) < ENOUGH_EPISODES or log.past is None or not _may_remember(log, log.past):
        return plain
    wider = _best_family(log, log.past)
    wider = wider._replace(name=f"{wider.name}, given the past", filters=log.past.filters)
    losses = [-np.bincount(log.data.episodes, x.log_propensities) for x in (plain, wider)]
    return (plain, wider)[rank(np.array(losses), standard_errors=SUSPICIOUS)[0]]


def _may_remember(log: FittedLog, past: Past) -> bool:
    """Whether a ridge on the past explains more of the actions than chance would.

    K columns of noise explain a chi-squared number of rows' worth, with K degrees of freedom.
    """
    data, rng = log.data, log.rng("behaviour")
    rows = some_rows(data.n_steps, _MOST_ROWS // 5, rng)
    inputs = _reader(log)(_logged(log, None).take(rows))
    present = RadialBasis(inputs[:: len(rows) // 2000 + 1], min(len(rows) // 40, 48), rng)(inputs)
    actions = log.action_basis(data.actions[rows])[:, 1:33]
    plain, wider = (
        (actions - Balance(each, np.ones(len(rows))).fitted(actions)).var(axis=0) + 1e-12
        for each in (present, np.hstack([present, past.logged[rows]]))
    )
    count = past.logged.shape[1]
    explained = len(rows) * np.log(plain / wider).max(initial=0)
    return bool(explained > count + SURPRISING * np.sqrt(2 * count))


def _best_family(log: FittedLog, past: Past | None) -> BehaviourFit:
    """Fit several families, and rank them by held-out likelihood."""
    models, classes, means = dict[str, Fit](), None, None
    if isinstance(log.data.action_space, spaces.Box):
        means = log.mean_actions if past is None else mean_actions(log, past)
        fits = dict(_densities(log, means.held_out))
    else:
        fits, models, classes = _probabilities(log, past)
    names, likelihoods = list(fits), list(fits.values())
    best, second = rank([-each.sum() for each in likelihoods])[:2]
    if log.knowledge.classifier is not None and best != (given := len(fits) - 1):
        best, second = given, best
    # The runner-up's share is small where it is plainly worse, and nearly all in a tie.
    gap = max(float(np.mean(likelihoods[best] - likelihoods[second])), 1e-12)
    share = float(np.clip(_PLAUSIBLE_GAP / gap, 0.02, 0.99))
    mixed = np.logaddexp(np.log1p(-share) + likelihoods[best], np.log(share) + likelihoods[second])
    logits = models.get(names[best])
    return BehaviourFit(names[best], likelihoods[best], mixed, logits, classes, means)


def _reader(log: FittedLog) -> Predict:
    """The encoded observation, the clock, and the context's `memory` if it has one."""
    encode, longest = log.encoder.encode, log.data.lengths.max()
    pace = 0.0 if log.is_endless else 1 / longest
    return lambda context: np.column_stack(
        [encode(context.observations), pace * context.steps, *leaves(context.memory)]
    )


def _logged(log: FittedLog, past: Past | None) -> Context:
    return Context(log.data.observations, log.data.steps, memory=past and past.logged)


def _cross_fit(
    log: FittedLog, fit: Callable[[tuple[Array, Array]], Model], inputs: Array, targets: Array
) -> Fit:
    """`fit` takes some of the `inputs` with their `targets`, and its model predicts the others.

    A small log is split several times and the results averaged, so that no seed matters.
    """
    repeats, read = int(np.clip(_REPEATED_ROWS // len(inputs), 1, _MOST_REPEATS)), _reader(log)

    def sample(rows: Array) -> tuple[Array, Array]:
        rows = rows[some_rows(len(rows), _MOST_ROWS, log.rng("behaviour"))]
        return take(inputs, rows), targets[rows]

    def once(repeat: int) -> Fit:
        split = log.folds(count_folds(len(inputs), _FOLDS), repeat).take(log.data.episodes)
        models = split.fit(fit, sample)

        def predict(context: Context) -> Array:
            queries = read(context)
            return np.asarray(np.mean([model(queries) for model in models], axis=0))

        return Fit(split.held_out(lambda fold, rows: models[fold](take(inputs, rows)), 64), predict)

    fits = list(map(once, range(repeats)))
    return Fit(np.mean([each.held_out for each in fits], axis=0), fits[-1].predict)


def _probabilities(
    log: FittedLog, past: Past | None
) -> tuple[dict[str, Array], dict[str, Fit], Array | None]:
    """Each family's (N,) log-propensities and its model of the logits, and each row's class.

    Where joint actions are too many to list, each component is given the ones before it. There
    are then no logits or classes.
    """
    data, inputs = log.data, _reader(log)(_logged(log, past))
    listed = count_actions(data.action_space)
    is_listed = listed is not None and (listed <= 64 or data.actions.ndim == 1)
    parts = (
        [number_actions(data.actions, data.action_space)]
        if is_listed
        else list(data.actions.reshape(data.n_steps, -1).T)
    )
    masks = data.masks if isinstance(data.action_space, spaces.Discrete) else None
    fits, models = dict[str, Any](), dict[str, Fit]()
    for index, part in enumerate(parts):
        labels, within = _classes(part)
        given, allowed = np.column_stack([inputs, *parts[:index]]), np.ones(labels.max() + 1, bool)
        if masks is not None and not within.any():
            allowed = masks[:, np.unique(part)]
        for name, fit in _classifiers(log, given, labels, parts[:index], past is not None):
            models[name] = fit = fit.then(_calibration(fit.held_out, labels, allowed))
            fits[name] = fits.get(name, 0) + within + _chosen(fit.held_out, labels, allowed)
    return (fits, models, labels) if is_listed else (fits, {}, None)


def _classes(actions: Array) -> tuple[Array, Array]:
    """Each action's class, and its log share of that class. The rarest of many share one."""
    _, labels, counts = np.unique(actions, return_inverse=True, return_counts=True)
    if len(counts) <= MOST_LEVELS:
        return labels, np.zeros(len(labels))
    classes = np.argsort(np.argsort(-counts, kind="stable")).clip(max=MOST_LEVELS)[labels]
    return classes, np.log(counts[labels] / np.bincount(classes)[classes])


def _classifiers(
    log: FittedLog, inputs: Array, labels: Array, earlier: list[Array], remembers: bool
) -> Iterator[tuple[str, Fit]]:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    n_classes = int(labels.max()) + 1

    def classified(model: Any) -> Fit:
        return _cross_fit(log, partial(_classifier, model, n_classes), inputs, labels)

    yield "logistic regression", classified(LogisticRegression(max_iter=500, tol=1e-3))
    if (own := log.knowledge.classifier) is not None:
        yield type(own).__name__, classified(own)
    elif log.states is not None and not remembers:
        yield "counts by state", _counts(log, labels, earlier, by_step=False)
        if not log.is_endless:
            yield "counts by state and step", _counts(log, labels, earlier, by_step=True)
    elif n_classes > 2 and len(labels) * n_classes > _MOST_FOR_TREES:
        yield "small networks", _networks(log, inputs, labels)
    else:
        rate = float(np.clip(len(labels) / 300_000, 0.15, 0.3))  # Many rows allow longer steps.
        trees = HistGradientBoostingClassifier(
            max_iter=round(6 / rate),
            learning_rate=rate,
            max_leaf_nodes=12,
            l2_regularization=5.0,
            early_stopping=False,
        )
        yield "boosted trees", classified(trees)


def _classifier(model: Any, n_classes: int, examples: tuple[Array, Array]) -> Model:
    """It gives logits, with a floor under the chances of the actions that it has not seen."""
    labels = examples[1]
    shares = (np.bincount(labels, minlength=n_classes) + 0.5) / len(labels)
    if np.ptp(labels) == 0:
        return lambda queries: np.log(np.tile(shares, (len(queries), 1)))
    fitted = seeded_clone(model, 0).fit(*examples)
    floor = shares * min(3 / np.sqrt(len(labels)), 0.01)

    def logits(queries: Array) -> Array:
        chances = np.tile(floor, (len(queries), 1))
        if hasattr(fitted, "predict_proba"):
            chances[:, fitted.classes_] += fitted.predict_proba(queries)
        else:
            chances[np.arange(len(queries)), fitted.predict(queries)] += 1
        return np.asarray(np.log(chances))

    return logits


def _networks(log: FittedLog, inputs: Array, labels: Array) -> Fit:
    """One network serves all the actions, where boosting needs trees for each."""
    from gym_ope.learners.likelihood import Columns

    split, n_classes = log.folds().take(log.data.episodes), int(labels.max()) + 1
    flags = labels[:, None] == np.arange(n_classes)
    design = sparse_design(len(labels), log.training)
    design = design._replace(lasso=design.lasso * max(np.sqrt(inputs.shape[1] / _FEW_INPUTS), 1))
    ranks, read = log.encoder.ranks, _reader(log)
    floor = flags.mean(axis=0) * min(3 / np.sqrt(len(labels)), 0.01)

    def ranked(columns: Array) -> Array:
        return np.hstack([columns, columns[:, : len(ranks)] @ ranks], dtype=np.float32)

    targets = inputs[:, :0], flags.astype(np.float32), np.zeros(n_classes, int)
    networks = Columns(
        ranked(inputs), *targets, split.training_rows(), design, log.training.device, log.seed
    )

    def logits(columns: Array, members: Array) -> Array:
        return np.asarray(np.log(networks(ranked(columns), members)[2] + floor))

    held_out = logits(inputs, 1 + split.scorer)
    return Fit(held_out, lambda context: logits(read(context), 0 * context.steps))


def _counts(log: FittedLog, labels: Array, earlier: list[Array], *, by_step: bool) -> Fit:
    """`(count + m * share) / (total + m)` from the other folds, with the likeliest m.

    That is the posterior mean under a Dirichlet prior of m rows at the actions' overall shares.
    """
    assert log.states is not None
    data, n_classes = log.data, int(labels.max()) + 1
    examples, groups = number_rows(
        (log.states.codes[: len(labels)], *earlier, by_step * data.steps)
    )

    def tally(keys: Array) -> Array:
        cells = np.bincount(keys * n_classes + labels, minlength=(keys.max() + 1) * n_classes)
        return cells.reshape(-1, n_classes)

    in_fold = number_rows((groups, log.folds(20).scorer[data.episodes])).codes
    table = tally(groups)
    counts = table[groups] - tally(in_fold)[in_fold]
    shares, totals = np.bincount(labels) / len(labels), counts.sum(axis=1)
    own = counts[np.arange(len(labels)), labels]
    prior = shares * max(
        np.geomspace(0.05, 5000, 16),
        key=lambda size: np.log((own + size * shares[labels]) / (totals + size)).sum(),
    )
    known = take(data.observations, examples), by_step * data.steps[examples]
    logits = np.log(np.vstack([table + prior, prior]))

    def predict(context: Context) -> Array:
        asked = context.observations, by_step * context.steps
        first, codes = number_rows(concatenate([known, asked]))
        return np.asarray(logits[np.minimum(first[codes[len(table) :]], len(table))])

    return Fit(np.log(counts + prior), predict)


def _calibration(logits: Array, labels: Array, allowed: Array) -> Model:
    """Temperature scaling: `log shares + c * (logits - log shares)`, with the likeliest c."""
    shares = np.log(np.bincount(labels) / len(labels))
    rows = slice(None, None, max(len(labels) * len(shares) // (4 * _MOST_ROWS), 1))
    sample = labels[rows], np.asfortranarray(np.broadcast_to(allowed, logits.shape)[rows])
    gaps = np.asfortranarray(logits[rows] - shares)
    sharpness = minimize_scalar(
        lambda x: -_chosen(shares + x * gaps, *sample).sum(), bounds=(0, 2), options={"xatol": 0.02}
    ).x
    return lambda raw: np.asarray(shares + sharpness * (raw - shares))


def _chosen(logits: Array, labels: Array, allowed: Array) -> Array:
    """(N,) log-probabilities of the `labels`, from (N, classes) logits."""
    chances = log_softmax(np.where(allowed, logits, -1e3), axis=1)
    return np.asarray(np.take_along_axis(chances, labels[:, None], axis=1)[:, 0])


def mean_actions(log: FittedLog, past: Past | None = None) -> Fit:
    """(N, A): the behaviour's mean Box action, by cross-fitted ridge regression."""
    data, rng, inputs = log.data, log.rng("densities"), _reader(log)(_logged(log, past))
    sample = inputs[some_rows(data.n_steps, 5000, rng)]
    basis = RadialBasis(sample, min(data.n_steps // 30, 100), rng)

    def fit(examples: tuple[Array, Array]) -> Model:
        ridge = GCVRidge(np.geomspace(1e-6, 1e3, 10)).fit(basis(examples[0]), examples[1])
        return lambda queries: ridge.predict(basis(queries))

    return _cross_fit(log, fit, inputs, data.actions.reshape(data.n_steps, -1).astype(float))


def _densities(log: FittedLog, means: Array) -> Iterator[tuple[str, Array]]:
    """Mixtures of clipped Gaussians for the held-out errors of the `means`."""
    from sklearn.mixture import GaussianMixture

    data = log.data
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
