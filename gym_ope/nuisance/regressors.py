"""The scikit-learn regressors that users pass in."""

from typing import Any


def is_regressor(model: Any) -> bool:
    return all(hasattr(model, method) for method in ("fit", "predict", "get_params"))


def seeded_clone(regressor: Any, seed: int) -> Any:
    """An unfitted copy, with every `random_state` that the user left unset given `seed`."""
    from sklearn.base import clone

    settings = regressor.get_params()
    unseeded = [key for key in settings if key.endswith("random_state") and settings[key] is None]
    return clone(regressor).set_params(**dict.fromkeys(unseeded, seed))
