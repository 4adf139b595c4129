"""scikit-learn estimators, ONNX models and d3rlpy algorithms as batched functions."""

from collections.abc import Sequence
from functools import cached_property, reduce
from importlib import import_module
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from gym_ope.batches import Array, Batch, Space, leaves
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.arrays import (
    NamedInputs,
    Network,
    NetworkOutputs,
    feature_matrix,
    in_batches,
    shaped,
)
from gym_ope.policies.distributions import Categorical, Distribution
from gym_ope.policies.distributions.discrete import choices, from_parts

if TYPE_CHECKING:
    from gym_ope.data.layout import Layout

# d3rlpy pins a Gymnasium older than ours, so its other requirements are installed apart.
_INSTALL_D3RLPY = (
    "pip install --no-deps d3rlpy && "
    "pip install click colorama dataclasses-json gym h5py structlog tqdm"
)
_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class EstimatorFunction(NamedInputs):
    """Samples from `predict_proba`, or else follows `predict`, which is always the greedy action.

    A classifier's classes are actions, or the labels of a table's action columns.
    """

    def __init__(self, estimator: Any, action_space: Space, deterministic: bool) -> None:
        from sklearn.exceptions import NotFittedError
        from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(estimator)
        except NotFittedError as error:
            raise PolicyError(
                f"The {type(estimator).__name__} is not fitted. Fit it to observations and actions."
            ) from error
        self._estimator, self._space = estimator, action_space
        if hasattr(estimator, "feature_names_in_"):
            self.names = list(estimator.feature_names_in_)
        last, has_chances = _last_step(estimator), hasattr(estimator, "predict_proba")
        # Such a classifier's probabilities are risks, to which it applies its threshold.
        has_threshold = isinstance(last, FixedThresholdClassifier | TunedThresholdClassifierCV)
        self._samples = has_chances and not deterministic and not has_threshold
        # Platt scaling is fitted apart from an SVC's predict, so they differ near the boundary.
        self._is_platt_scaled = getattr(last, "probability", None) is True
        is_choice = has_chances or isinstance(action_space, Discrete | MultiDiscrete)
        classes = getattr(estimator, "classes_", []) if is_choice else []
        self._classes: list[Array] = classes if isinstance(classes, list) else [classes]
        self._sizes, starts = ([], []) if isinstance(action_space, Box) else choices(action_space)
        self._numbers = [range(a, a + n) for n, a in zip(self._sizes, starts, strict=True)]
        self._codes = self._positions_in(self._numbers)

    def __call__(self, observations: Batch) -> Array | Distribution:
        import pandas as pd

        if self._classes and self._codes is None:
            raise PolicyError(
                f"The classifier's classes {self._estimator.classes_} are not actions of "
                f"{self._space}. Fit it on the env's action numbers, or on the labels of the table "
                "that it is scored on. To act by those labels, use policy.for_log(data)."
            )
        features = self._features(observations)
        predicted = np.asarray(self._estimator.predict(features))
        if self._codes is None:
            return predicted
        columns = predicted.reshape(len(predicted), -1).T
        picks = [pd.Index(c).get_indexer(p) for c, p in zip(self._classes, columns, strict=True)]
        validation.refuse_rows(
            np.column_stack(picks) < 0,
            lambda row: (
                f"The classifier predicted {predicted[row]}, which is none of its classes. "
                "Pass a function that turns its prediction into an action."
            ),
        )
        greedy = [codes[picked] for codes, picked in zip(self._codes, picks, strict=True)]
        if isinstance(self._space, Discrete):  # which may hold every combination of the columns
            greedy = [np.ravel_multi_index(greedy, self._sizes)]
        if not self._samples:
            return np.asarray(np.column_stack(greedy) + choices(self._space)[1])
        pairs = zip(self._tables(features, self._codes), greedy, strict=True)
        return from_parts([self._categorical(*pair) for pair in pairs], self._space)

    def reading(self, layout: Layout, space: Space) -> Self:
        """A classifier whose classes are the table's own action labels is read by those."""
        clone = super().reading(layout, space)
        pairs = zip(layout.actions, chain(self._numbers, repeat(())), strict=False)
        labels = [column.labels or numbers for column, numbers in pairs]
        if (codes := self._positions_in(labels)) is None:
            return clone
        as_numbers = self._positions_in(self._numbers) or codes
        is_ambiguous = not all(map(np.array_equal, codes, as_numbers, strict=True))
        if is_ambiguous and self.names is None:
            raise PolicyError(
                f"The classes {self._estimator.classes_} may be the table's labels {labels} or "
                "their numbers from 0. Fit the classifier on the table's own columns, as a "
                "DataFrame."
            )
        clone._codes, clone._sizes = codes, list(map(len, labels))
        return clone

    def _positions_in(self, actions: Sequence[Sequence[Any]]) -> list[Array] | None:
        """For each output, where each of its classes stands in `actions`. None if one does not."""
        try:
            pairs = zip(self._classes, actions, strict=True)
            found = [np.array([known.index(c) for c in own.tolist()]) for own, known in pairs]
        except ValueError:
            return None
        return found or None

    def _tables(self, features: Any, codes: list[Array]) -> list[Array]:
        """The probabilities for each component of the action. Unseen actions get 0."""
        blocks = self._estimator.predict_proba(features)
        blocks = blocks if isinstance(blocks, list) else [blocks]
        tables = [np.zeros((len(features), size)) for size in self._sizes]
        for table, columns, block in zip(tables, codes, blocks, strict=True):
            table[:, columns] = block
        if not isinstance(self._space, Discrete):
            return tables
        return [reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), tables)]

    def _categorical(self, table: Array, greedy: Array) -> Categorical:
        table = validation.probabilities(table, lambda _: "The classifier's probabilities")
        if not self._is_platt_scaled:
            validation.refuse_rows(
                ~np.isclose(table[np.arange(len(table)), greedy], table.max(axis=1)),
                lambda row: (
                    f"The classifier's predict does not take the likeliest of {table[row]}, so "
                    "these are not the chances of its actions. To score its predict, pass "
                    "deterministic=True. To draw from them, pass a function that returns them."
                ),
            )
        return Categorical(table, modes=greedy)

    def _features(self, observations: Batch) -> Any:
        if self.names is None:
            return feature_matrix(observations, getattr(self._estimator, "n_features_in_", None))
        import pandas as pd

        columns = self.columns(observations, self.names)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()})


def _last_step(estimator: Any) -> Any:
    """What decides, inside any pipelines, searches and frozen estimators."""
    if type(estimator).__name__ == "FrozenEstimator":
        return _last_step(estimator.estimator)
    if hasattr(estimator, "steps") and hasattr(estimator, "named_steps"):
        return _last_step(estimator.steps[-1][1])
    if hasattr(estimator, "best_estimator_"):
        return _last_step(estimator.best_estimator_)
    return estimator


def import_package(name: str, path: Path) -> Any:
    command = _INSTALL_D3RLPY if name == "d3rlpy" else f"pip install {name}"
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise PolicyError(f"Loading {path} needs {name}. Run: {command}") from error


class OnnxFile:
    """A session cannot be pickled, so each process opens its own."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @cached_property
    def session(self) -> Any:
        runtime = import_package("onnxruntime", self.path)
        try:
            return runtime.InferenceSession(self.path, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise PolicyError(f"Cannot load {self.path}: {error} Export it again.") from error

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}


class OnnxFunction(NamedInputs, Network):
    """One input takes the whole observation, and several take its parts by name."""

    def __init__(self, file: OnnxFile, action_space: Space, outputs: str | None) -> None:
        self._file, self.outputs = file, NetworkOutputs(outputs, action_space)
        self._inputs = {
            each.name: (each.shape, each.type.removeprefix("tensor(").removesuffix(")"))
            for each in file.session.get_inputs()
        }
        self.names = list(self._inputs) if len(self._inputs) > 1 else None

    def __call__(self, observations: Batch) -> Array | Distribution:
        if self.names is None:
            parts: dict[str, Any] = dict.fromkeys(self._inputs, observations)
        elif isinstance(observations, tuple) and len(observations) == len(self.names):
            parts = dict(zip(self.names, observations, strict=True))
        else:
            parts = self.columns(observations, self.names)
        feed = {
            name: shaped(parts[name], shape[1:]).astype(_ONNX_TYPES.get(kind, kind))
            for name, (shape, kind) in self._inputs.items()
        }
        # Most exports fix the batch at the size that they were traced with.
        sizes = (size for shape, _ in self._inputs.values() for size in shape[:1])
        fixed = next((size for size in sizes if isinstance(size, int) and size > 0), None)
        return self.outputs.read(in_batches(self._run, feed, fixed or 1, fixed))

    def _run(self, feed: dict[str, Array]) -> Array:
        outputs = self._file.session.run(None, feed)
        first: Array = self.outputs.first(outputs, np.asarray(outputs[0]).dtype.kind == "f")
        return np.atleast_1d(first)


class D3rlpyFunction:
    """Follows `predict`, which applies the algorithm's own scalers and acts greedily."""

    def __init__(self, algorithm: Any, action_space: Space) -> None:
        if algorithm.impl is None:
            raise PolicyError("The d3rlpy algorithm has no networks yet. Fit it, or load it.")
        is_discrete = algorithm.get_action_type().name == "DISCRETE"
        size = action_space.n if isinstance(action_space, Discrete) else action_space.shape
        # d3rlpy counts only up to the greatest action that its data hold.
        if not (
            isinstance(action_space, Discrete) and size >= algorithm.action_size
            if is_discrete
            else isinstance(action_space, Box) and size == (algorithm.action_size,)
        ):
            raise PolicyError(
                f"The algorithm's {algorithm.action_size} {'' if is_discrete else 'real '}actions "
                f"are not those of {action_space}. Use one that was fitted for this env."
            )
        self._algorithm = algorithm

    def __call__(self, observations: Batch) -> Array:
        shape = self._algorithm.observation_shape
        if np.ndim(shape[0]) == 0:
            return np.asarray(self._algorithm.predict(shaped(observations, shape)))
        parts = zip(leaves(observations), shape, strict=True)
        return np.asarray(self._algorithm.predict([shaped(*part) for part in parts]))
