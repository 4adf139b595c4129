"""Small torch networks: a Q-function for fitted Q, and a potential trained on the variance."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from gym_ope.batches import Array
from gym_ope.extras import needs_extra
from gym_ope.nuisance.learners import Learner, Sample

if TYPE_CHECKING:
    from gym_ope.nuisance.log import Log

with needs_extra("sb3", "A neural model"):
    import torch

_WIDTH = 64
_BATCH = 256
_HELD_OUT = 0.2


class Network:
    """Two hidden layers. It starts at 0 everywhere, and leaves torch's global generator alone."""

    def __init__(self, n_inputs: int, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            last = torch.nn.Linear(_WIDTH, 1)
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(n_inputs, _WIDTH),
                torch.nn.SiLU(),
                torch.nn.Linear(_WIDTH, _WIDTH),
                torch.nn.SiLU(),
                last,
            )
        torch.nn.init.zeros_(last.weight)
        torch.nn.init.zeros_(last.bias)
        self._optimiser = torch.optim.Adam(self.layers.parameters(), lr=3e-3, fused=True)

    def __call__(self, inputs: Array) -> Array:
        with torch.no_grad():
            return np.asarray(self._forward(inputs).numpy(), float)

    def descend(self, inputs: Array, slope: Callable[[Array], Array]) -> None:
        """One step down a loss, given its gradient with respect to the outputs."""
        with torch.enable_grad():
            outputs = self._forward(inputs)
            self._optimiser.zero_grad()
            gradient = slope(outputs.detach().numpy())
            outputs.backward(torch.as_tensor(gradient, dtype=torch.float32))
        self._optimiser.step()

    def train(
        self, step: Callable[[], None], error: Callable[[], float], rounds: int, patience: int
    ) -> None:
        """Take ten steps a round until the held-out error stops falling, and keep the best."""
        best, kept, waited = error(), deepcopy(self.layers.state_dict()), 0
        for _ in range(rounds):
            for _ in range(10):
                step()
            waited += 1
            if (now := error()) < best:
                waited *= now > 0.99 * best
                best, kept = now, deepcopy(self.layers.state_dict())
            if waited >= patience:
                break
        self.layers.load_state_dict(kept)

    def _forward(self, inputs: Array) -> Any:
        return self.layers(torch.as_tensor(inputs, dtype=torch.float32))[:, 0]


class NeuralLearner(Learner):
    """Squared loss. Each step's network starts from that of the step after it."""

    name = "a neural network"

    def __init__(self, log: Log, sample: Sample) -> None:
        super().__init__(log, sample)
        self._inputs = self.for_actions(sample.states, sample.actions)[0][0].astype(np.float32)
        models = range(sample.weights[0].shape[1])
        self._networks = [Network(self._inputs.shape[1], log.seed + model) for model in models]
        self._order = self.rng.permutation(len(self._inputs))

    def fit(self, targets: Array, pool: int) -> list[tuple[Network, float, float]]:
        columns = zip(self._networks, targets.T, self.sample.weights[pool].T, strict=True)
        return [self._fit_one(*column) for column in columns]

    def predict(self, model: list[tuple[Network, float, float]], inputs: Any) -> Array:
        values = np.zeros((len(inputs[0][1]), len(model)))
        for features, weights in inputs:
            used = weights > 0
            for column, (network, mean, scale) in enumerate(model):
                values[used, column] += weights[used] * (mean + scale * network(features[used]))
        return values

    def _fit_one(
        self, network: Network, targets: Array, weights: Array
    ) -> tuple[Network, float, float]:
        rows = self._order[weights[self._order] > 0]
        if len(rows) < 5:
            return network, float(targets[rows].sum()) / max(len(rows), 1), 0.0
        held, training = np.split(rows, [min(int(_HELD_OUT * len(rows)), 2000)])
        mean, scale = float(targets[rows].mean()), float(targets[rows].std())
        standard = (targets - mean) / max(scale, 1e-300)

        def step() -> None:
            batch = self.rng.choice(training, _BATCH)
            network.descend(self._inputs[batch], lambda out: (out - standard[batch]) / _BATCH)

        def error() -> float:
            return float(np.mean((network(self._inputs[held]) - standard[held]) ** 2))

        patience = int(np.clip(60 // self.log.data.horizon, 2, 10))
        network.train(step, error, rounds=100, patience=patience)
        return network, mean, scale


def train_potential(
    inputs: Array, gains: sparse.csr_array, scores: Array, scale: float, rng: np.random.Generator
) -> Callable[[Array], Array]:
    """The phi that minimises the variance of `scores + gains @ phi(inputs)` over episodes."""
    network = Network(inputs.shape[1], int(rng.integers(2**31)))
    order = rng.permutation(len(scores))
    held, training = np.split(order, [min(int(_HELD_OUT * len(order)), 200)])
    spread = float(scores.var())

    def restricted(episodes: Array) -> tuple[Array, sparse.csr_array]:
        used = np.unique(gains[episodes].indices)
        return inputs[used], scale * gains[episodes][:, used]

    def step() -> None:
        episodes = rng.choice(training, min(len(training), 64), replace=False)
        features, matrix = restricted(episodes)

        def slope(outputs: Array) -> Array:
            shaped = scores[episodes] + matrix @ outputs
            return np.asarray(matrix.T @ (shaped - shaped.mean()) / (len(shaped) * spread))

        network.descend(features, slope)

    if len(held) > 1 and spread > 0:
        features, matrix = restricted(held)
        network.train(step, lambda: (scores[held] + matrix @ network(features)).var(), 40, 4)
    return lambda batch: scale * network(batch)
