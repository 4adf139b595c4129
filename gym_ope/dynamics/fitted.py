"""The model that users keep: fitted to one log, and checked against whichever it then meets."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch, some_rows
from gym_ope.data import Dataset
from gym_ope.data.header import fingerprint
from gym_ope.dynamics.env import ModelEnv, ModelVectorEnv, Playground
from gym_ope.dynamics.extrapolation import SupportDistance
from gym_ope.dynamics.history import History
from gym_ope.dynamics.learned import LearnedModel
from gym_ope.dynamics.model import Generator, Member, Model, Outcome, State, take_after, wrappers_of
from gym_ope.dynamics.payoff import WithPayoff
from gym_ope.dynamics.replays import Replays
from gym_ope.dynamics.transitions import Transitions
from gym_ope.dynamics.validation import multi_step_error, step_residuals
from gym_ope.errors import LogError, printable
from gym_ope.inference import Check
from gym_ope.inference.constants import SURPRISING
from gym_ope.inference.ladder import strongest
from gym_ope.nuisance.log import FittedLog
from gym_ope.nuisance.states import EpisodeIndex
from gym_ope.policies.validation import same_layout

_TESTED_ROWS = 20_000
_ROUNDING = 1e-3  # of an outcome's deviation
_TOLERANCE = 0.1  # in usual residuals, by which new episodes may differ and refute nothing
_REFITTED = "so it was fitted again to the whole log. Keep that fit, from `gym_ope.fit(data)`."


class FittedModel(Model):
    """What `gym_ope.fit` returns: the model of one log, for any policy and discount.

    Pass it to `Auto(model=...)`, play in `env()`, or print it. It holds no `Dataset`, but it does
    hold start states and may hold logged steps, so it is as sensitive as the log.

    Attributes:
        diagnostics: Its `method` and held-out errors, as an estimate's give them.
        replays: How it replays held-out episodes, which `reporting.plot_replays` draws.
    """

    def __init__(self, logged: Transitions, is_table: bool) -> None:
        log, data = logged.log, logged.log.data
        take_after(self, logged.model)
        self.model, self.is_table, self.support = (
            logged.model,
            is_table,
            log.shared(SupportDistance),
        )
        self.diagnostics, self.replays = describe(logged), logged.shared(Replays)
        self.training = log.training
        self.knowledge = log.knowledge._replace(source=None, model=None, cache=None)
        self._playground, self._encoder = Playground(logged, is_table), logged.encoder
        self._episodes, self._members = EpisodeIndex(data), logged.members
        self._size, self._horizon = (len(data), data.n_steps), data.horizon
        self._columns = _labelled_columns(data)
        self._has_last_step = not np.all(log.step_masks) or log.span is not None
        self._is_of_blocks = log.span is not None
        rows = logged.some_episodes(_TESTED_ROWS)
        residuals = step_residuals(logged, rows)
        floors = _ROUNDING * np.r_[np.ones(residuals.shape[1] - 2), data.rewards.std() or 1.0, 1.0]
        self._usual_size = np.maximum(np.sqrt(np.mean(residuals**2, axis=0)), floors)
        self._usual = _means(self._bounded(residuals), data.episodes[rows])

    def env(self) -> ModelEnv:
        """A Gymnasium env with the log's spaces, masks and horizon, which starts where it did.

        Each step's `info` has `distance`, in standard deviations to the nearest logged step, and
        `outside_data`, from 0 within the log to 1 where the model knows nothing. A policy that is
        trained here will exploit the model's errors, so score it on episodes that it has not seen.
        """
        return ModelEnv(self._playground)

    def vector_env(self, num_envs: int) -> ModelVectorEnv:
        """The same for many episodes at once, with next-step autoreset."""
        return ModelVectorEnv(self._playground, num_envs)

    def start(self, observations: Batch) -> State:
        return self.model.start(observations)

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        return self.model.step(state, actions, rng, member)

    def observe(
        self, state: State, actions: Array, observations: Batch, member: Member = 0
    ) -> State:
        return self.model.observe(state, actions, observations, member)

    def replay(self, episodes: Dataset, member: Member = 0) -> State:
        return self.model.replay(episodes, member)

    def meet(self, log: FittedLog) -> Transitions:
        """Another log's rows. Those that it learned from go to the member that left them out."""
        data, own = log.data, self._playground
        spaces = (
            (own.observation_space, data.observation_space),
            (own.action_space, data.action_space),
        )
        columns = _labelled_columns(data)
        if not all(same_layout(*pair) for pair in spaces) or columns != self._columns:
            raise LogError(
                f"The model was fitted to {own.observation_space} and {own.action_space}, and this "
                "log has other spaces, columns or labels. Read both logs alike, or fit again."
            )
        origins = self._episodes.locate(data)
        logged = Transitions(log, self.model, np.where(origins < 0, 0, self._members[origins]))
        logged.encoder = self._encoder
        return logged

    def checks_on(self, log: FittedLog) -> tuple[Check, ...]:
        """Whether its residuals on new episodes lean further, or are larger, than held-out ones.

        For each outcome, this is a two-sample test of the means of bounded scores, with the
        variance that the held-out episodes showed.
        """
        logged, data = log.shared(self.meet), log.data
        has_last_step = self._has_last_step or not np.all(log.step_masks)
        is_recut = self._is_of_blocks != (log.span is not None)
        if is_recut or (has_last_step and data.horizon != self._horizon):
            finding = f"The model is of episodes of another length, {_REFITTED}"
            return (Check("new episodes", np.inf, 1.0, finding),)
        if not len(rows := np.flatnonzero(logged.members == 0)):
            return ()
        rows = rows[some_rows(len(rows), _TESTED_ROWS, log.rng("new episodes"))]
        means, variances, count = self._usual
        gaps = self._bounded(step_residuals(logged, rows)).mean(axis=0) - means
        gaps[: len(gaps) // 2] = np.abs(gaps[: len(gaps) // 2])  # Smaller residuals are no fault.
        errors = np.sqrt(variances * (1 / len(rows) + 1 / count)) + 1e-9
        statistic = strongest(np.maximum((gaps - _TOLERANCE) / errors, 0).tolist())
        finding = f"The new episodes refute the model, {_REFITTED}"
        return (Check("new episodes", statistic, 1.0, finding if statistic > SURPRISING else None),)

    def _bounded(self, residuals: Array) -> Array:
        """(N, 2K): each residual and its size, in usual sizes and at most two of them."""
        scores = (residuals / self._usual_size).clip(-2, 2)
        return np.hstack([scores, np.abs(scores)])

    def __repr__(self) -> str:
        (episodes, steps), history = self._size, self.model.layer(History)
        notes = [each.note for each in wrappers_of(self.model) if each is not history]
        unit = "blocks" if self._is_of_blocks else "episodes"
        lines = [
            f"Model of {episodes:,} {unit}, {steps:,} steps",
            *(f"  {part}" for part in self.diagnostics["method"].split("; ") if ": " in part),
            f"  remembers: {'; '.join([history.words if history else 'no history', *notes])}",
            *self.replays.table(),
        ]
        return "\n".join(map(printable, lines))


def describe(logged: Transitions) -> dict[str, Any]:
    """What the model is and how it was chosen, as diagnostics."""
    model, found = logged.model, multi_step_error(logged)
    wrappers = wrappers_of(model)
    core = wrappers[0].model if wrappers else model
    error = found.reward_error if logged.log.is_one_step else found.error
    parts, notes = [f"dynamics: {model.name}"], dict[str, Any](held_out_error=error)
    if core.families:
        count = len(core.families)
        why = (
            f"the best of {count} families"
            if count > 1
            else "exact"
            if found.is_exact
            else "checked"
        )
        parts[0] += f", {why} on held-out episodes (error {error:.2g})"
        notes["held_out_errors"] = core.families
    if isinstance(core, LearnedModel):
        parts.append(core.payoff_name)
    elif isinstance(core, WithPayoff):
        parts.append(core.payoff.named())
    return {"method": "; ".join([*parts, *(each.note for each in wrappers)]), **notes}


def cache_key(log: FittedLog) -> str | None:
    """A digest of all that the default model depends on. None if that includes a user's code."""
    known, data = log.knowledge, log.given
    codes = known.simulator, known.regressor, known.classifier
    if known.rules or any(code is not None for code in codes):
        return None
    arrays = (x if x is None else x.tolist() for x in (known.exogenous, known.action_features))
    span = log.span and (log.span.horizon, log.span.firsts.tolist())
    options = (
        log.seed,
        log.training,
        known.history,
        *arrays,
        span,
        data.layout and data.layout.to_json(),
    )
    text = json.dumps([_release(), fingerprint(data), *options], default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _release() -> str:
    """A digest of the source, which tells apart even two states of one version."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _labelled_columns(data: Dataset) -> list[tuple[str, list[str]]]:
    columns = () if data.layout is None else (*data.layout.observations, *data.layout.actions)
    return [(column.name, list(map(str, column.labels or ()))) for column in columns]


def _means(scores: Array, episodes: Array) -> tuple[Array, Array, int]:
    """Each column's mean, its variance for one row given that an episode's rows go together, and
    the number of rows."""
    means, firsts = scores.mean(axis=0), np.flatnonzero(np.diff(episodes, prepend=-1))
    together = (np.add.reduceat(scores - means, firsts) ** 2).sum(axis=0) / len(scores)
    return means, np.maximum(together, scores.var(axis=0)), len(scores)
