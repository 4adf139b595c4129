"""The shaping potentials of SCOPE: given, linear or neural."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.inference.kernel import Control
from gym_ope.nuisance.folds import Split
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
        from gym_ope.nuisance.neural import train_potential

        log, episodes = self.design.log, np.flatnonzero(training)
        gains, scores = self._gains[episodes], scores[episodes]
        # The best constant potential is most of the gain, and has a closed form.
        totals = gains.sum(axis=1)
        level = float(least_variance(totals[:, None], scores, wary=False)[0])
        network = train_potential(
            self._inputs, gains, scores + level * totals, log.returns.deviation, log.rng("phi")
        )
        return lambda observations: level + network(self.features(observations))
