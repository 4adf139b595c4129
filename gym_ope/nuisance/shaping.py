"""Control variates that minimise the variance of the score: potentials, and MRDR's linear term."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, Batch, chunks, concatenate, count_rows, take
from gym_ope.inference.kernel import Control
from gym_ope.inference.weights import Weights
from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.designs import POTENTIAL
from gym_ope.learners.ridge import Gram
from gym_ope.nuisance.features import RadialBasis
from gym_ope.nuisance.states import number_rows

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_MOST_STATES = 128
_MOST_BUMPS = 32
_MOST_COEFFICIENTS = 512
_FEWEST_EPISODES = 5
_PENALTIES = np.geomspace(1e2, 1e-9, 23)
Phi = Callable[[Batch], Array]


@dataclass(frozen=True)
class StateFeatures:
    """psi: a function of a batch of observations. Where states recur, it is asked once for each."""

    log: FittedLog
    function: Callable[[Batch], Array]

    def __call__(self, observations: Batch) -> Array:
        size = count_rows(observations)
        features = np.asarray(self.function(observations), float)
        if features.shape[:1] != (size,) or not np.isfinite(features).all():
            raise ValueError(
                f"Given a batch of {size} observations, the function returned shape "
                f"{features.shape} or a value that is not finite. Return one finite row for each."
            )
        return features.reshape(size, -1)

    @cached_property
    def places(self) -> tuple[Batch, Array]:
        """The distinct observations, and which of them each point of the log has."""
        if (states := self.log.states) is None:
            return self.log.points, np.arange(count_rows(self.log.points))
        return take(self.log.points, states.examples), states.codes

    @cached_property
    def width(self) -> int:
        return int(self(take(self.log.points, slice(2))).shape[1])

    def blocks(self) -> Any:
        """(slice of the places, their features), a few megabytes at a time."""
        observations = self.places[0]
        for rows in chunks(count_rows(observations), self.width):
            yield rows, self(take(observations, rows))


def state_features(log: FittedLog, function: Callable[[Batch], Array] | None) -> StateFeatures:
    return log.state_features if function is None else StateFeatures(log, function)


def default_features(log: FittedLog) -> StateFeatures:
    """A constant and a flag for each common state; or, if states do not recur, radial features."""
    if (states := log.states) is None:
        encode = log.encoder.encode
        basis = RadialBasis(
            log.encoder.sample, min(len(log.data) // 10, _MOST_BUMPS), log.rng("psi")
        )
        return StateFeatures(log, lambda observations: basis(encode(observations)))
    common = np.argsort(-np.bincount(states.codes), kind="stable")[:_MOST_STATES]
    known = take(log.points, states.examples[common])

    def flags(observations: Batch) -> Array:
        codes = number_rows(concatenate([known, observations])).codes
        one_hot = codes[len(common) :, None] == codes[: len(common)]
        return np.column_stack([np.ones(len(one_hot)), one_hot])

    return StateFeatures(log, flags)


class ScoreDesign:
    """How a control variate on the log's points moves each episode's score.

    Collecting the terms of `v_0 + sum_t gamma^t w_t (gamma v_{t+1} - q_t)` by step, the score gains
    `sum_t gamma^t (w_{t-1} v_t - w_t q_t)`, with w_{-1} = 1. Its mean is 0, as w_t / w_{t-1} turns
    the mean of q_t into v_t. `before` and `after` hold `gamma^t w_{t-1}` and `gamma^t w_t`.
    """

    def __init__(self, log: FittedLog, weights: Weights) -> None:
        data, self.log = log.data, log
        scale = weights.scale
        self.after = weights.scaled * (scale * log.discounts[: len(scale)])[data.steps]
        self.before = np.zeros(data.n_steps + len(log.open_ends))
        self.before[1 : data.n_steps] = log.gamma * self.after[:-1]
        self.before[data.offsets[:-1]] = 1
        self.before[log.cut_points] = log.gamma * self.after[log.last_rows[log.unfinished]]
        self.episodes = np.r_[data.episodes, data.episodes[log.open_ends]]

    def matrix(self, features: StateFeatures, v: Any = 1.0, q: Any = 1.0) -> sparse.csc_array:
        """(episodes, places): the gain for each unit of a function of the place, times v or q."""
        gains, (observations, codes) = self.before * v, features.places
        gains[: len(self.after)] -= self.after * q
        shape = (len(self.log.data), count_rows(observations))
        return sparse.csc_array((gains, (self.episodes, codes)), shape)

    def control(self, v: Array, q: Array | None = None) -> Control:
        """From values at the points, and at the logged actions if those differ."""
        log, cut = self.log, np.zeros(len(self.log.data))
        cut[log.unfinished] = v[log.cut_points]
        logged = v[: log.data.n_steps]
        return Control(logged if q is None else q, logged, cut)


class LinearControl:
    """phi(s) = beta . psi(s); with `problem`, Q(s, a) = beta . (psi(s) x action features)."""

    def __init__(
        self, design: ScoreDesign, features: StateFeatures, problem: Problem | None = None
    ) -> None:
        self.design, self.features, log = design, features, design.log
        self._means, self._logged = np.ones((1, 1)), np.ones((1, 1))
        if problem is not None:
            basis, most = log.action_basis, max(_MOST_COEFFICIENTS // features.width, 2)
            self._means = basis.mean(problem.target_at_points, log.rng("shaping"))[:, :most]
            self._logged = basis(log.data.actions)[:, :most]
        pairs = zip(self._means.T, self._logged.T, strict=True)
        matrices = [design.matrix(features, *pair) for pair in pairs]
        self.gains: Any = sum(
            np.hstack([matrix[:, rows] @ block for matrix in matrices])
            for rows, block in features.blocks()
        )

    def control(self, coefficients: Array, models: Array) -> Control:
        """Episode i is scored with the coefficients `coefficients[models[i]]`."""
        flat = coefficients.reshape(-1, self.features.width).T
        by_place = np.concatenate([block @ flat for _, block in self.features.blocks()])
        by_place = by_place.reshape(len(by_place), len(coefficients), -1)
        own = by_place[self.features.places[1], models[self.design.episodes]]
        q = (own[: len(self.design.after)] * self._logged).sum(axis=1)
        return self.design.control((own * self._means).sum(axis=1), q)


def least_variance(gains: Array, scores: Array, *, one_se_rule: bool) -> Array:
    """beta = -(Cov(D, D) + penalty)^-1 Cov(D, Y), for gains D (n, K) and scores Y (n,).

    Var(Y + D beta) is the squared error of regressing -Y on D, so this is that ridge regression.
    Leave-one-out error picks the penalty. Scores that already have a control variate call for
    the `one_se_rule`: the largest penalty, infinity included, within a standard error of the best.
    """
    size, count = max(gains.max(initial=0), -gains.min(initial=0)), len(scores)
    if count < _FEWEST_EPISODES or size < 1e-9:
        return np.zeros(gains.shape[1])
    centred, targets = gains - gains.mean(axis=0), (scores - scores.mean())[:, None] / size
    centred /= size
    gram = Gram(centred.T @ centred)
    if (largest := gram.spectrum[0].max()) <= 0:
        return np.zeros(gains.shape[1])
    penalties = largest * np.r_[np.inf, _PENALTIES]
    errors = np.concatenate(list(gram.leave_one_out(centred, targets, penalties)))[:, :, 0]
    errors -= errors[:, [errors.mean(axis=0).argmin()]]
    means = errors.mean(axis=0)
    variances = np.maximum(np.einsum("np,np->p", errors, errors) / count - means**2, 0)
    as_good = means <= one_se_rule * np.sqrt(variances / count)
    return -gram.solve_evenly(centred.T @ targets, penalties[as_good.argmax()]).ravel()


class Shaper(ABC):
    """Fits a potential that lowers the variance of the episodes' scores."""

    def __init__(self, design: ScoreDesign, features: StateFeatures) -> None:
        self.design, self.features = design, features

    @abstractmethod
    def fit(self, scores: Array, training: Array) -> Phi:
        """The potential for the episodes that `training` flags."""

    def control(self, scores: Array, split: Split) -> Control:
        """Each episode shaped by the potential of the model that scores it."""
        observations, codes = self.features.places
        by_place = np.array([self.fit(scores, used)(observations) for used in split.training.T])
        return self.design.control(by_place[split.scorer[self.design.episodes], codes])


class GivenShaper(Shaper):
    """The user's own potential, which is the one feature."""

    def fit(self, scores: Array, training: Array) -> Phi:
        if self.features.width != 1:
            raise ValueError(
                "A potential returns one number an observation. Did you mean features?"
            )
        return lambda observations: self.features(observations)[:, 0]


class LinearShaper(Shaper):
    def __init__(self, design: ScoreDesign, features: StateFeatures, *, one_se_rule: bool) -> None:
        super().__init__(design, features)
        self._linear, self._one_se_rule = LinearControl(design, features), one_se_rule

    def fit(self, scores: Array, training: Array) -> Phi:
        coefficients = self._coefficients(scores, training)
        return lambda observations: self.features(observations) @ coefficients

    def control(self, scores: Array, split: Split) -> Control:
        fits = [self._coefficients(scores, used) for used in split.training.T]
        return self._linear.control(np.array(fits), split.scorer)

    def _coefficients(self, scores: Array, training: Array) -> Array:
        return least_variance(
            self._linear.gains[training], scores[training], one_se_rule=self._one_se_rule
        )


class NeuralShaper(Shaper):
    def __init__(self, design: ScoreDesign, features: StateFeatures) -> None:
        super().__init__(design, features)
        self._gains = design.matrix(features).tocsr()
        self._inputs = features(features.places[0])

    def fit(self, scores: Array, training: Array) -> Phi:
        log, episodes = self.design.log, np.flatnonzero(training)
        gains, scores = self._gains[episodes], scores[episodes]
        # The best constant potential is most of the gain, and has a closed form.
        totals = gains.sum(axis=1)
        level = float(least_variance(totals[:, None], scores, one_se_rule=False)[0])
        network = _train_potential(log, self._inputs, gains, scores + level * totals)
        return lambda observations: level + network(self.features(observations))


def _train_potential(
    log: FittedLog, inputs: Array, gains: sparse.csr_array, scores: Array
) -> Callable[[Array], Array]:
    """The phi that minimises the variance of `scores + gains @ phi(inputs)` over episodes."""
    from gym_ope.learners.network import Ensemble

    network = Ensemble(1, (inputs.shape[1], 1), POTENTIAL, log.training.device, log.seed)
    order, scale = network.rng.permutation(len(scores)), log.returns.deviation
    held, training = np.split(order, [min(len(order) // 5, 200)])

    def phi(features: Array) -> Array:
        return np.asarray(scale * network.predict(features, np.zeros(len(features), int))[:, 0])

    def restricted(episodes: Array) -> tuple[Array, sparse.csr_array]:
        used = np.unique(gains[episodes].indices)
        return inputs[used], gains[episodes][:, used]

    def loss() -> Any:
        """Linear in the outputs, with the gradient of the variance."""
        episodes = network.rng.permutation(training)[: POTENTIAL.batch]
        features, matrix = restricted(episodes)
        outputs = network(network.tensor(features)[None])[0, :, 0]
        shaped = scores[episodes] + scale * (matrix @ outputs.detach().cpu().numpy())
        slopes = scale * (matrix.T @ (shaped - shaped.mean())) / (len(shaped) * scores.var())
        return outputs @ network.tensor(slopes)

    if len(held) > 1 and scores.var() > 0:
        features, matrix = restricted(held)
        network.fit(loss, "Fitting phi", lambda: (scores[held] + matrix @ phi(features)).var())
    return phi
