"""The experts of a mixture, fitted to a log, with what is known of their errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gym_ope.batches import Array, by_value, concatenate, map_leaves, take
from gym_ope.dynamics import Dynamics, Outcome, Query, fit_dynamics
from gym_ope.dynamics.fitting import models_of
from gym_ope.dynamics.mixture.atlas import Atlas, Snapped
from gym_ope.dynamics.mixture.bound import Lipschitz
from gym_ope.dynamics.mixture.errors import EstimatedErrors, TrueErrors, is_random
from gym_ope.dynamics.mixture.metric import Metric, make_metric
from gym_ope.dynamics.stitching import Nearest
from gym_ope.nuisance.log import Log


@dataclass(frozen=True)
class Panel:
    """The experts, their (N, experts, 2) errors at a query, and the bound's constants."""

    experts: Sequence[Dynamics]
    errors: Callable[[Query], Array]
    constants: Lipschitz
    atlas: Atlas

    def sample(self, query: Query, choices: Array, rng: np.random.Generator) -> Outcome:
        """Each row's outcome, drawn from the expert chosen for it."""
        groups = list(by_value(choices))
        parts = [tuple(self.experts[own].sample(query.take(rows), rng)) for own, rows in groups]
        order = np.argsort(np.concatenate([rows for _, rows in groups]))
        observations, rewards, ended = take(concatenate(parts), order)
        typed = map_leaves(lambda new, old: new.astype(old.dtype), observations, query.observations)
        return Outcome(typed, rewards, ended)

    @property
    def is_slow(self) -> bool:
        return any(expert.is_ensemble for expert in self.experts)

    @cached_property
    def is_random(self) -> bool:
        return any(is_random(self.atlas, expert) for expert in self.experts)


def fit_experts(log: Log, models: Sequence[Any] | None) -> tuple[Dynamics, ...]:
    """By default, the best model of the whole log, and then the nearest logged transition."""
    if models is not None:
        return tuple(fit_dynamics(log, model) for model in models)
    # Where numeric states recur, "auto" is a table, which would add nothing to "nearest".
    is_numeric = models_of(log).transitions.coordinates.numeric.any()
    general = models_of(log).ranked[0].model if is_numeric else fit_dynamics(log, "auto")
    return general, fit_dynamics(log, "nearest")


def convene(
    log: Log,
    models: Sequence[Any] | None,
    metric: Callable[..., Any] | None = None,
    true_model: Any = None,
    lipschitz: tuple[float, float] | None = None,
) -> Panel:
    """Fit the experts, and estimate whatever is not given."""
    experts = fit_experts(log, models)
    # A function need not be hashable, but its `__call__` is.
    panel = log.shared(_estimated, experts, metric and metric.__call__)  # type: ignore[operator]
    if lipschitz is not None:
        panel = replace(panel, constants=Lipschitz(*map(float, lipschitz)))
    if true_model is not None:
        truth = fit_dynamics(log, true_model)
        panel = replace(panel, errors=TrueErrors(panel.atlas, panel.experts, truth))
    return panel


def _estimated(log: Log, experts: Sequence[Dynamics], metric: Callable[..., Any] | None) -> Panel:
    atlas = Atlas(experts[0].transitions, make_metric(log, metric))
    if type(atlas.metric) is not Metric:  # "nearest" measures in standard coordinates
        experts = [Snapped(atlas) if isinstance(own, Nearest) else own for own in experts]
    errors = EstimatedErrors(atlas, experts)
    return Panel(experts, errors, errors.constants, atlas)
