"""The shaping potentials of SCOPE: given, linear or neural."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from gym_ope.batches import Array, Batch
from gym_ope.inference.kernel import Control
from gym_ope.learners.cross_fitting import Split
from gym_ope.learners.designs import POTENTIAL
from gym_ope.nuisance.log import Log
from gym_ope.nuisance.shaping import Design, LinearControl, StateFeatures, least_variance

Phi = Callable[[Batch], Array]


class Shaper(ABC):
    """Fits a potential that lowers the variance of the episodes' scores."""

    def __init__(self, design: Design, features: StateFeatures) -> None:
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
    def __init__(self, design: Design, features: StateFeatures, *, wary: bool) -> None:
        super().__init__(design, features)
        self._linear, self._wary = LinearControl(design, features), wary

    def fit(self, scores: Array, training: Array) -> Phi:
        coefficients = self._coefficients(scores, training)
        return lambda observations: self.features(observations) @ coefficients

    def control(self, scores: Array, split: Split) -> Control:
        fits = [self._coefficients(scores, used) for used in split.training.T]
        return self._linear.control(np.array(fits), split.scorer)

    def _coefficients(self, scores: Array, training: Array) -> Array:
        return least_variance(self._linear.gains[training], scores[training], wary=self._wary)


class NeuralShaper(Shaper):
    def __init__(self, design: Design, features: StateFeatures) -> None:
        super().__init__(design, features)
        self._gains = design.matrix(features).tocsr()
        self._inputs = features(features.places[0])

    def fit(self, scores: Array, training: Array) -> Phi:
        log, episodes = self.design.log, np.flatnonzero(training)
        gains, scores = self._gains[episodes], scores[episodes]
        # The best constant potential is most of the gain, and has a closed form.
        totals = gains.sum(axis=1)
        level = float(least_variance(totals[:, None], scores, wary=False)[0])
        network = _train_potential(log, self._inputs, gains, scores + level * totals)
        return lambda observations: level + network(self.features(observations))


def _train_potential(
    log: Log, inputs: Array, gains: sparse.csr_array, scores: Array
) -> Callable[[Array], Array]:
    """The phi that minimises the variance of `scores + gains @ phi(inputs)` over episodes."""
    from gym_ope.learners.network import Ensemble

    network = Ensemble(1, (inputs.shape[1], 1), POTENTIAL, log.training.device, log.seed)
    order, scale = network.rng.permutation(len(scores)), log.returns.deviation
    held, training = np.split(order, [min(len(order) // 5, 200)])

    def phi(features: Array) -> Array:
        return np.asarray(scale * network(features, np.zeros(len(features), int))[:, 0])

    def restricted(episodes: Array) -> tuple[Array, sparse.csr_array]:
        used = np.unique(gains[episodes].indices)
        return inputs[used], gains[episodes][:, used]

    def loss() -> Any:
        """Linear in the outputs, with the gradient of the variance."""
        episodes = network.rng.permutation(training)[: POTENTIAL.batch]
        features, matrix = restricted(episodes)
        outputs = network.forward(network.tensor(features)[None])[0, :, 0]
        shaped = scores[episodes] + scale * (matrix @ outputs.detach().cpu().numpy())
        slopes = scale * (matrix.T @ (shaped - shaped.mean())) / (len(shaped) * scores.var())
        return outputs @ network.tensor(slopes)

    if len(held) > 1 and scores.var() > 0:
        features, matrix = restricted(held)
        network.fit(loss, "Fitting phi", lambda: (scores[held] + matrix @ phi(features)).var())
    return phi
