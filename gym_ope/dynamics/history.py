"""A model around a model, which gives it traces of the episode's past as further inputs."""

from collections.abc import Callable, Mapping

import numpy as np
from gymnasium.spaces import Discrete

from gym_ope.batches import Array, Batch, count_rows
from gym_ope.dynamics.model import State, Unfitted, Wrapper
from gym_ope.nuisance.features import narrow_encoder
from gym_ope.nuisance.log import FittedLog

_KEPT = (0.5, 0.85)  # the share of a moving average that each step keeps
TRACES = {
    "step": "the step",
    "actions": "the last {} actions",
    "first": "the first action",
    "totals": "running totals of the actions",
    "last step": "the step before",
    "averages": "moving averages of the observations and actions",
}


class History(Wrapper):
    """Remembers some `TRACES`, each given with a number of lags that only "actions" uses.

    Its memory is (N, H), where each trace has `widths[trace]` columns.
    """

    def __init__(self, log: FittedLog, traces: Mapping[str, int]) -> None:
        super().__init__(Unfitted())
        data, self.traces, self._states = log.data, dict(traces), log.encoder
        self._actions = narrow_encoder(data.actions, data.action_space, log.rng("actions"))
        # The flag of the first Discrete action follows from the others'.
        self._skipped = int(isinstance(data.action_space, Discrete))
        states, actions = self._states.width, self._actions.width - self._skipped
        self._centre, self._scale = np.zeros(1), np.ones(1)
        widths = {
            "step": 1,
            "first": actions,
            "totals": 1 + actions,
            "last step": 1 + states + actions,
            "averages": len(_KEPT) * (states + actions),
        }
        self.widths = {kind: widths.get(kind, lags * actions) for kind, lags in traces.items()}
        self.words = " and ".join(TRACES[kind].format(lags) for kind, lags in traces.items())
        self.note = f"the state includes {self.words}"

    def first_memory(self, observations: Batch) -> Array:
        return np.zeros((count_rows(observations), sum(self.widths.values())))

    def next_memory(self, state: State, actions: Array, observations: Batch) -> Array:
        encode, encoder = self._states.encode, self._actions
        states, ones = encode(state.observations), np.ones((len(actions), 1))
        centred = amounts = encoder.encode(actions)[:, self._skipped :]
        if not encoder.is_reduced:  # A total counts from no action, and not from the usual one.
            amounts = centred + (encoder.mean / encoder.scale)[self._skipped :]
        latest = np.hstack([states, centred])
        updates: dict[str, Callable[[Array], Array]] = {
            "step": lambda old: old + 1,
            "actions": lambda old: np.hstack([centred, old])[:, : old.shape[1]],
            "first": lambda old: old + centred * (state.steps == 0)[:, None],
            "totals": lambda old: old + np.hstack([ones, amounts]),
            "last step": lambda _: np.hstack([ones, encode(observations) - states, amounts]),
            "averages": lambda old: (
                np.repeat(_KEPT, latest.shape[1]) * old + np.tile(latest, len(_KEPT))
            ),
        }
        return np.hstack([updates[kind](old) for kind, old in self.parts(state.memory).items()])

    def shown(self, state: State) -> State:
        return state.with_covariates((state.memory - self._centre) / self._scale)

    def standardise(self, seen: State) -> None:
        """By the logged states, as they are shown before this is called."""
        assert seen.covariates is not None
        own = np.hstack(list(self.parts(seen.covariates).values()))
        deviations = own.std(axis=0)
        self._centre, self._scale = own.mean(axis=0), np.where(deviations > 1e-9, deviations, 1.0)

    def parts(self, columns: Array) -> dict[str, Array]:
        """Each trace's own, of the last H columns."""
        ends = np.cumsum(list(self.widths.values()))
        parts = np.split(columns[:, -ends[-1] :], ends[:-1], axis=1)
        return dict(zip(self.traces, parts, strict=True))
