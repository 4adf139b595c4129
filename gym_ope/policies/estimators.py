"""A fitted scikit-learn classifier or regressor as a batched function."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium.spaces import Box
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from gym_ope.batches import Array, Batch, Space
from gym_ope.errors import PolicyError
from gym_ope.policies import validation
from gym_ope.policies.arrays import NamedInputs, feature_matrix
from gym_ope.policies.distributions import Distribution
from gym_ope.policies.distributions.discrete import choices

if TYPE_CHECKING:
    from gym_ope.data.layout import Layout


class EstimatorFunction(NamedInputs):
    """Samples from `predict_proba`, whose classes are actions, or else follows `predict`."""

    def __init__(self, estimator: Any, action_space: Space) -> None:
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
