"""An ensemble of small networks, one for each member, trained side by side."""

from itertools import pairwise
from typing import Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics import bases
from gym_ope.dynamics.neighbours import Predictor, by_value
from gym_ope.dynamics.ridge import ridge
from gym_ope.dynamics.transitions import Examples, Inputs
from gym_ope.extras import needs_extra
from gym_ope.nuisance.folds import FOLDS
from gym_ope.progress import track

_HIDDEN = (96, 96)
_BATCH = 96
_RATE, _DECAY = 1e-2, 0.1
_ROUNDS, _UPDATES = 24, 50
_PATIENCE = 6  # rounds without progress on held-out folds
_CHECKED_ROWS = 512


def neural(examples: Examples) -> Predictor:
    """A linear fit, plus a network for what it leaves. Squared loss; stops on held-out error."""
    linear, members = ridge(examples, bases.linear), range(len(examples.training))
    joined, n_rows = examples.inputs.joined(), len(examples.groups)
    low, high = joined.min(axis=0), joined.max(axis=0)
    left = [examples.targets - linear(examples.inputs, np.full(n_rows, m)) for m in members]
    layers = _train(examples, np.array(left, np.float32))

    def predict(inputs: Inputs, members: Array) -> Array:
        results, queries = linear(inputs, members), inputs.joined().clip(low, high)
        for member, rows in by_value(members):
            own = [(weights[member], biases[member]) for weights, biases in layers]
            results[rows] += _forward(own, queries[rows].astype(np.float32), np.tanh)
        return results

    return predict


def _forward(layers: list[tuple[Any, Any]], values: Any, tanh: Any) -> Any:
    """Takes arrays or tensors. The activation is x * sigmoid(2 x)."""
    for weights, biases in layers[:-1]:
        values = values @ weights + biases
        values = values * (1 + tanh(values)) / 2
    return values @ layers[-1][0] + layers[-1][1]


def _train(examples: Examples, targets: Array) -> list[tuple[Array, Array]]:
    with needs_extra("sb3", "A neural model"):
        import torch

    rng, count = np.random.default_rng(0), len(targets)
    inputs = torch.from_numpy(examples.inputs.joined().astype(np.float32))
    sizes = (inputs.shape[1], *_HIDDEN, targets.shape[2])
    best = [
        (rng.normal(0, fan_in**-0.5, (count, fan_in, size)), np.zeros((count, 1, size)))
        for fan_in, size in pairwise(sizes)
    ]
    best[-1][0][:] = 0  # so training starts from the linear fit
    layers: list[Any] = [
        tuple(torch.tensor(part, dtype=torch.float32, requires_grad=True) for part in layer)
        for layer in best
    ]
    parameters = [part for layer in layers for part in layer]
    optimiser = torch.optim.AdamW(parameters, _RATE, weight_decay=_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _ROUNDS)

    def losses(pools: list[Array], size: int, draws: np.random.Generator) -> Any:
        rows = np.array([pool[draws.integers(len(pool), size=size)] for pool in pools])
        wanted = torch.from_numpy(targets[np.arange(count)[:, None], rows])
        return (_forward(layers, inputs[rows], torch.tanh) - wanted).square().mean(dim=(1, 2))

    seen = [examples.rows_of(member) for member in range(count)]
    inverted = examples._replace(training=~examples.training)
    unseen = [inverted.rows_of(member) for member in range(count)]
    history: list[float] = []
    with torch.enable_grad():
        for _ in track(range(_ROUNDS + 1), "Training dynamics"):
            checked = losses(unseen, _CHECKED_ROWS, np.random.default_rng(0))
            history.append(checked[1 : 1 + FOLDS].mean().item())
            if history[-1] <= min(history):
                best = [tuple(part.detach().numpy().copy() for part in layer) for layer in layers]
            if len(history) > _ROUNDS or len(history) - np.argmin(history) > _PATIENCE:
                break
            for _ in range(_UPDATES):
                optimiser.zero_grad()
                losses(seen, _BATCH, rng).sum().backward()
                optimiser.step()
            schedule.step()
    return best
