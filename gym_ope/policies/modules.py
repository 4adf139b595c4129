"""A plain torch module as a batched function."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from gym_ope.batches import Array, Batch, Space, map_leaves
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.distributions import ClippedGaussian, Distribution, from_logits
from gym_ope.policies.distributions.discrete import choices, off_and_on, split_components
from gym_ope.policies.features import feature_matrix

_OUTPUTS = ("logits", "probabilities", "actions")


class ModuleFunction:
    """Runs the module in evaluation mode, without gradients, and reads what it returns.

    `outputs` says what a tensor holds. If it is None, the first batch settles it.
    """

    def __init__(self, module: torch.nn.Module, action_space: Space, outputs: str | None) -> None:
        if outputs not in (None, *_OUTPUTS):
            raise PolicyError(f"outputs={outputs!r} is unknown. Give one of {_OUTPUTS}.")
        self._module, self._space, self._outputs = module, action_space, outputs
        layers = (m for m in module.modules() if next(m.parameters(False), None) is not None)
        self._first_layer = next(layers, None)

    def __call__(self, observations: Batch) -> Array | Distribution:
        with _evaluating(self._module), torch.no_grad():
            output = self._module(self._tensors(observations))
        if isinstance(output, torch.distributions.Distribution):
            return self._from_distribution(output)
        if not isinstance(output, torch.Tensor):
            raise PolicyError(
                f"The module returned a {type(output).__name__}. Return one tensor or a torch "
                "distribution, or wrap the module in a function that picks the actor's output."
            )
        if isinstance(self._space, Box) or not output.is_floating_point():
            return np.asarray(output.cpu().numpy())
        values = _numpy(output)
        self._outputs = self._outputs or self._recognise(values)
        return values if self._outputs == "actions" else self._from_scores(values, self._outputs)

    def _tensors(self, observations: Batch) -> Any:
        layer = self._first_layer
        weights = next(self._module.parameters(), torch.zeros(()))
        is_state = isinstance(observations, np.ndarray) and observations.ndim == 1
        if is_state and isinstance(layer, torch.nn.Linear):
            observations = feature_matrix(observations, layer.in_features)

        def convert(leaf: Array) -> torch.Tensor:
            indexes = leaf.dtype.kind in "iu" and isinstance(layer, torch.nn.Embedding)
            dtype = torch.long if indexes else weights.dtype
            return torch.as_tensor(leaf).to(weights.device, dtype)

        return map_leaves(convert, observations)

    def _recognise(self, values: Array) -> str:
        if isinstance(self._space, MultiBinary):
            last = list(self._module.modules())[-1]
            if isinstance(last, torch.nn.Sigmoid | torch.nn.Linear) and isinstance(
                self._module, torch.nn.Sequential | torch.nn.Linear
            ):
                return "probabilities" if isinstance(last, torch.nn.Sigmoid) else "logits"
            raise PolicyError(
                "The module's floats could be the logits, the probabilities or the values of "
                f"MultiBinary actions. Say which with as_policy(..., outputs=...): {_OUTPUTS}."
            )
        blocks = split_components(self._columns(values), self._space)
        sums = np.array([block.sum(axis=1) for block in blocks])
        normalised = (values >= 0).all() and (abs(sums - 1) <= validation.SUM_TOLERANCE).all()
        return "probabilities" if normalised else "logits"

    def _columns(self, values: Array) -> Array:
        sizes = choices(self._space)[0]
        width = len(sizes) if isinstance(self._space, MultiBinary) else sum(sizes)
        if values.ndim < 2 or math.prod(values.shape[1:]) != width:
            raise PolicyError(
                f"The module returned the shape {values.shape}, but {self._space} needs {width} "
                "logits or probabilities for each observation. Return those, or integer actions."
            )
        return values.reshape(len(values), width)

    def _from_scores(self, values: Array, kind: str) -> Distribution:
        values, bits = self._columns(values), isinstance(self._space, MultiBinary)
        if kind == "logits":
            logits = off_and_on(values) if bits else values
            for block in split_components(logits, self._space):
                validation.finite(block.max(axis=1))  # -inf rules one action out, which is fine.
            return from_logits(logits, self._space)
        if bits:
            values = np.stack([1 - values, values], axis=-1).reshape(len(values), -1)
        return validation.from_probabilities(split_components(values, self._space), self._space)

    def _from_distribution(self, output: torch.distributions.Distribution) -> Distribution:
        kinds, space = torch.distributions, self._space
        while isinstance(output, kinds.Independent):
            output = output.base_dist
        if isinstance(output, kinds.Normal) and isinstance(space, Box):
            mean, std = (_numpy(p) for p in (output.loc, output.scale))
            if mean[0].size == space.low.size:
                shape = (len(mean), *space.shape)
                return ClippedGaussian(
                    validation.finite(mean).reshape(shape), std.reshape(shape), space
                )
        elif isinstance(output, kinds.Categorical | kinds.Bernoulli) and not isinstance(space, Box):
            return self._from_scores(_numpy(output.probs), "probabilities")
        raise PolicyError(
            f"The module returned {output}, which does not fit {space}. Return a Categorical, "
            "a Bernoulli or a Normal with one entry for each action dimension."
        )


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


def _numpy(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()
