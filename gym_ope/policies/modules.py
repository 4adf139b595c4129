"""A torch module, plain or TorchScript, as a batched function."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from gym_ope.batches import Array, Batch, Space, map_leaves
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.arrays import NetworkOutputs, feature_matrix, from_scores, from_tensor
from gym_ope.policies.distributions import ClippedGaussian, Distribution


class ModuleFunction:
    """Runs the module in evaluation mode, without gradients, and reads what it returns."""

    def __init__(self, module: torch.nn.Module, action_space: Space, outputs: str | None) -> None:
        if isinstance(action_space, MultiBinary) and _class(module) in ("Sequential", "Linear"):
            last = _class(list(module.modules())[-1])
            outputs = outputs or {"Sigmoid": "probabilities", "Linear": "logits"}.get(last)
        self._module, self._space = module, action_space
        self._outputs = NetworkOutputs(outputs, action_space)

    def __call__(self, observations: Batch) -> Array | Distribution:
        with _evaluating(self._module), torch.no_grad():
            output = self._module(self._tensors(observations))
        if isinstance(output, tuple | list):
            is_integer = torch.is_tensor(output[0]) and not output[0].is_floating_point()
            output = self._outputs.first(output, not is_integer)
        if isinstance(output, torch.distributions.Distribution):
            return self._from_distribution(output)
        if not isinstance(output, torch.Tensor):
            raise PolicyError(
                f"The module returned a {type(output).__name__}. Return one tensor or a torch "
                "distribution, or wrap the module in a function that picks the actor's output."
            )
        return self._outputs.read(from_tensor(output))

    def __getstate__(self) -> dict[str, Any]:
        """TorchScript cannot be pickled, so it goes to a worker in its own format."""
        if not isinstance(self._module, torch.jit.ScriptModule):
            return vars(self)
        torch.jit.save(self._module, saved := io.BytesIO())
        return {**vars(self), "_module": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(saved := state["_module"], io.BytesIO):
            self._module = torch.jit.load(io.BytesIO(saved.getvalue()))

    def _tensors(self, observations: Batch) -> Any:
        modules = self._module.modules()
        layer: Any = next((m for m in modules if next(m.parameters(False), None) is not None), None)
        weights = next(self._module.parameters(), torch.zeros(()))
        is_state = isinstance(observations, np.ndarray) and observations.ndim == 1
        if is_state and _class(layer) == "Linear":
            observations = feature_matrix(observations, layer.weight.shape[1])

        def convert(leaf: Array) -> torch.Tensor:
            indexes = leaf.dtype.kind in "iu" and _class(layer) == "Embedding"
            dtype = torch.long if indexes else weights.dtype
            return torch.as_tensor(leaf).to(weights.device, dtype)

        return map_leaves(convert, observations)

    def _from_distribution(self, output: torch.distributions.Distribution) -> Distribution:
        kinds, space = torch.distributions, self._space
        while isinstance(output, kinds.Independent):
            output = output.base_dist
        if isinstance(output, kinds.Normal) and isinstance(space, Box):
            mean, std = (from_tensor(p) for p in (output.loc, output.scale))
            if mean[0].size == space.low.size:
                shape = (len(mean), *space.shape)
                return ClippedGaussian(
                    validation.finite(mean).reshape(shape), std.reshape(shape), space
                )
        elif isinstance(output, kinds.Categorical | kinds.Bernoulli) and not isinstance(space, Box):
            return from_scores(from_tensor(output.probs), "probabilities", space)
        raise PolicyError(
            f"The module returned {output}, which does not fit {space}. Return a Categorical, "
            "a Bernoulli or a Normal with one entry for each action dimension."
        )


def _class(module: Any) -> str:
    """The name of the torch class that the module extends, or was compiled from."""
    own = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("torch."))
    return str(getattr(module, "original_name", next(own, "")))


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if getattr(part, "training", False)]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True
