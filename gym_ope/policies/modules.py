"""A torch module, plain, TorchScript or exported, as a batched function."""

import copy
import inspect
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from gym_ope.batches import Array, Batch, Space, map_leaves, take
from gym_ope.errors import PolicyError
from gym_ope.extras import private
from gym_ope.policies import validation
from gym_ope.policies.arrays import (
    Method,
    Network,
    NetworkOutputs,
    feature_matrix,
    from_scores,
    from_tensor,
    in_batches,
    shaped,
)
from gym_ope.policies.distributions import ClippedGaussian, Distribution
from gym_ope.policies.randomness import globals_preserved

# The usual names of the method by which an agent acts.
_ACTING_METHODS = ("act", "select_action", "choose_action", "get_action", "predict")


def torchscript() -> Any:
    """What saves and loads TorchScript files, which torch has taken out of its public names."""
    return private(torch.jit, "_serialization")


def module_function(module: Any, action_space: Space, outputs: str | None) -> ModuleFunction:
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    is_exported = isinstance(module, torch.fx.GraphModule) and hasattr(module, "range_constraints")
    return (ExportedFunction if is_exported else ModuleFunction)(module, action_space, outputs)


class ModuleFunction(Network):
    """Runs the module in evaluation mode, without gradients, and reads what it returns."""

    def __init__(self, module: Any, action_space: Space, outputs: str | None) -> None:
        if isinstance(action_space, MultiBinary) and _class(module) in ("Sequential", "Linear"):
            last = _class(list(module.modules())[-1])
            outputs = outputs or {"Sigmoid": "probabilities", "Linear": "logits"}.get(last)
        self._module, self._space = module, action_space
        self.outputs = NetworkOutputs(outputs, action_space)
        steps = (torch.finfo(w.dtype).eps for w in module.parameters() if w.is_floating_point())
        self.rounding = max(self.rounding, 8 * max(steps, default=0))

    def __call__(self, observations: Batch) -> Array | Distribution:
        with _evaluating(self._module), torch.no_grad():
            output = self._first(self._module(self._tensors(observations)))
        if isinstance(output, torch.distributions.Distribution):
            return self._from_distribution(output)
        return self.outputs.read(_array(output))

    @contextmanager
    def acting_methods(self) -> Iterator[dict[str, Method]]:
        names = [n for n in _ACTING_METHODS if inspect.ismethod(getattr(self._module, n, None))]
        # Acting may decay an epsilon, fill a buffer and draw random numbers.
        clone: Any = names and copy.deepcopy(self._module).eval()
        with globals_preserved(), torch.random.fork_rng(devices=[]):
            yield {name: partial(self._act, getattr(clone, name)) for name in names}

    def _act(self, method: Callable[[Any], Any], observation: Batch) -> Array:
        with torch.no_grad():
            try:
                answer = method(self._tensors(observation))
            except Exception:  # It is written for what an env returns.
                answer = method(copy.deepcopy(take(observation, 0)))
        answer = answer[0] if isinstance(answer, tuple) else answer
        action = from_tensor(answer) if torch.is_tensor(answer) else np.asarray(answer)
        return validation.actions(action.reshape(1, *self._space.shape or ()), self._space)

    def _first(self, output: Any) -> Any:
        if not isinstance(output, tuple | list):
            return output
        is_integer = torch.is_tensor(output[0]) and not output[0].is_floating_point()
        return self.outputs.first(output, not is_integer)

    def __getstate__(self) -> dict[str, Any]:
        """TorchScript cannot be pickled, so it goes to a worker in its own format."""
        if not isinstance(self._module, torch.jit.ScriptModule):
            return vars(self)
        torchscript().save(self._module, saved := io.BytesIO())
        return {**vars(self), "_module": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(saved := state["_module"], io.BytesIO):
            self._module = torchscript().load(io.BytesIO(saved.getvalue()))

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


class ExportedFunction(ModuleFunction):
    """A program of `torch.export`, whose mode, types and batch sizes were fixed at export."""

    def __init__(self, module: Any, action_space: Space, outputs: str | None) -> None:
        super().__init__(module, action_space, outputs)
        given = [node.meta["val"] for node in module.graph.nodes if node.op == "placeholder"]
        arguments, keywords = private(module, "_in_spec").unflatten(given)
        if len(arguments) != 1 or keywords:
            raise PolicyError(
                "The exported program must take the observations as its one positional argument. "
                "Export it so, or pass a function that calls it."
            )
        self._inputs = map_leaves(_Input.of, arguments[0])
        size = given[0].shape[0]
        self._fewest = self._most = size
        if not isinstance(size, int):
            limits = module.range_constraints[size.node.expr]
            self._fewest = max(int(limits.lower), 1)
            self._most = int(limits.upper) if limits.upper < 2**31 else None

    def __call__(self, observations: Batch) -> Array | Distribution:
        return self.outputs.read(in_batches(self._run, observations, self._fewest, self._most))

    def __getstate__(self) -> dict[str, Any]:
        """The module can be neither pickled nor saved, but a program made from it can be saved."""
        n_rows, shapes = min(max(self._fewest, 2), self._most or 2**31), None
        if self._fewest != self._most:
            rows = torch.export.Dim("rows", min=n_rows, max=self._most)
            shapes = (map_leaves(lambda _: {0: rows}, self._inputs),)
        example = map_leaves(lambda each: each.zeros(n_rows), self._inputs)
        program = torch.export.export(self._module, (example,), dynamic_shapes=shapes)
        torch.export.save(program, saved := io.BytesIO())
        return {**vars(self), "_module": saved.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=torch.export.load(io.BytesIO(state["_module"])).module())

    def _run(self, observations: Batch) -> Array:
        with torch.no_grad():
            tensors = map_leaves(_Input.tensor, self._inputs, observations)
            return _array(self._first(self._module(tensors)))


@dataclass(frozen=True)
class _Input:
    """One tensor that an exported program reads, without its first axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, example: torch.Tensor) -> _Input:
        sizes: Any = example.shape[1:]
        shape = tuple(size if isinstance(size, int) else size.node.hint for size in sizes)
        return cls(shape, example.dtype, example.device)

    def tensor(self, observations: Batch) -> torch.Tensor:
        return torch.tensor(shaped(observations, self.shape), dtype=self.dtype, device=self.device)

    def zeros(self, n_rows: int) -> torch.Tensor:
        return torch.zeros(n_rows, *self.shape, dtype=self.dtype, device=self.device)


def _array(output: Any) -> Array:
    if not isinstance(output, torch.Tensor):
        raise PolicyError(
            f"The module returned a {type(output).__name__}. Return one tensor or a torch "
            "distribution, or wrap the module in a function that picks the actor's output."
        )
    return from_tensor(output)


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
