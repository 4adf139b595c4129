"""scikit-learn estimators, ONNX models and d3rlpy algorithms as batched functions."""

import math
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete

from gym_ope.batches import Array, Batch, Space, count_rows, leaves, take
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.arrays import NamedInputs, NetworkOutputs, feature_matrix
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.distributions.discrete import choices

if TYPE_CHECKING:
    from gym_ope.data.layout import Layout

_ONNX_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class EstimatorFunction(NamedInputs):
    """Samples from `predict_proba`, whose classes are actions, or else follows `predict`."""

    def __init__(self, estimator: Any, action_space: Space) -> None:
        from sklearn.exceptions import NotFittedError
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
        self._codes: Array | None = None
        gives_probabilities = hasattr(estimator, "predict_proba")
        self._columns = self._class_columns() if gives_probabilities else None

    def __call__(self, observations: Batch) -> Array | Distribution:
        features = self._features(observations)
        if self._columns is None:
            actions = np.asarray(self._estimator.predict(features))
            if self._codes is not None:
                actions = self._codes[np.searchsorted(self._estimator.classes_, actions)]
            return actions
        blocks = self._estimator.predict_proba(features)
        if not isinstance(blocks, list):
            blocks = [blocks]
        tables = [np.zeros((len(features), size)) for size in choices(self._space)[0]]
        for table, columns, block in zip(tables, self._columns, blocks, strict=True):
            table[:, columns] = block
        return validation.from_probabilities(tables, self._space)

    def reading(self, layout: "Layout", space: Space) -> Self:
        """A classifier whose classes are the table's own action labels is read by those."""
        clone, labels = super().reading(layout, space), layout.actions[0].labels or ()
        classes = getattr(self._estimator, "classes_", None)
        is_single = len(layout.actions) == 1 and isinstance(classes, np.ndarray)
        if not is_single or classes is None or not set(classes.tolist()) <= set(labels):
            return clone
        codes = np.array([labels.index(each) for each in classes.tolist()])
        if (
            self.names is None
            and np.isin(classes, range(len(labels))).all()
            and any(codes != classes)
        ):
            raise PolicyError(
                f"The classes {classes} may be the table's labels {list(labels)} or their numbers "
                "from 0. Fit the classifier on the table's own columns, as a DataFrame."
            )
        clone._codes, clone._columns = codes, self._columns and [codes]
        return clone

    def _features(self, observations: Batch) -> Any:
        if self.names is None:
            return feature_matrix(observations, getattr(self._estimator, "n_features_in_", None))
        import pandas as pd

        columns = self.columns(observations, self.names)
        return pd.DataFrame({name: column.ravel() for name, column in columns.items()})

    def _class_columns(self) -> list[Array]:
        """For each component of the action, the column of each class. Unseen actions get 0."""
        classes = self._estimator.classes_
        classes = classes if isinstance(classes, list) else [classes]
        sizes, starts = choices(self._space)
        fits = not isinstance(self._space, Box) and len(classes) == len(sizes)
        if not fits or not all(
            set(labels.tolist()) <= set(range(start, start + size))
            for labels, size, start in zip(classes, sizes, starts, strict=True)
        ):
            raise PolicyError(
                f"The classifier's classes {self._estimator.classes_} are not actions of "
                f"{self._space}. Fit it with the env's action numbers as labels."
            )
        return [labels.astype(int) - start for labels, start in zip(classes, starts, strict=True)]


def import_package(name: str, path: Path) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise PolicyError(f"Loading {path} needs {name}. Run: pip install {name}") from error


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


class OnnxFunction(NamedInputs):
    """One input takes the whole observation, and several take its parts by name."""

    def __init__(self, file: OnnxFile, action_space: Space, outputs: str | None) -> None:
        self._file, self._outputs = file, NetworkOutputs(outputs, action_space)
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
            name: _shaped(parts[name], shape[1:]).astype(_ONNX_TYPES.get(kind, kind))
            for name, (shape, kind) in self._inputs.items()
        }
        # Most exports fix the batch at the one row that they were traced with.
        if any(shape[:1] == [1] for shape, _ in self._inputs.values()):
            rows = (take(feed, slice(row, row + 1)) for row in range(count_rows(feed)))
            return self._outputs.read(np.concatenate([self._run(row) for row in rows]))
        return self._outputs.read(self._run(feed))

    def _run(self, feed: dict[str, Array]) -> Array:
        outputs = self._file.session.run(None, feed)
        return np.atleast_1d(self._outputs.first(outputs, np.asarray(outputs[0]).dtype.kind == "f"))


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
            return np.asarray(self._algorithm.predict(_shaped(observations, shape)))
        parts = zip(leaves(observations), shape, strict=True)
        return np.asarray(self._algorithm.predict([_shaped(*part) for part in parts]))


def _shaped(observations: Batch, shape: Any) -> Array:
    """Rows of a network's input `shape`, in which an axis of unknown length is no number."""
    known = [size if isinstance(size, int) else None for size in shape]
    if len(known) == 1:
        return feature_matrix(observations, known[0])
    if isinstance(observations, np.ndarray):
        own = observations.shape[1:]
        if not known and math.prod(own) == 1:
            return observations.ravel()
        if len(own) == len(known) and all(k in (None, n) for k, n in zip(known, own, strict=True)):
            return observations
    raise PolicyError(
        f"The network reads arrays of the shape {tuple(shape)}, which the observations lack. "
        "Pass a function that converts them and calls the network."
    )
