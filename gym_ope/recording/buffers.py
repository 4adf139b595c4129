"""Where recorded steps wait, how they form episodes, and when those go to disk."""

import os
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gym_ope.batches import Array, Batch
from gym_ope.data import Dataset, LogWriter, load
from gym_ope.data.dataset import PathName
from gym_ope.data.episodes import IDENTITY, end_truncated
from gym_ope.data.pieces import step_bytes
from gym_ope.data.storage import require_match
from gym_ope.envs import checks
from gym_ope.errors import LogError
from gym_ope.recording.behaviour import (
    UNKNOWN,
    BehaviourTracker,
    Propensities,
    View,
    stated_logarithm,
)
from gym_ope.recording.metadata import (
    EnvMetadata,
    FrameSkipMeter,
    describe,
    skip_meter_for,
)
from gym_ope.recording.steps import IDLE, StepBuffer, StepColumns, chosen_keys, concatenate_steps

PART_STEPS = 65_536
PART_BYTES = 32 * 2**20
PART_SECONDS = 5.0
_GROWTH = 8  # the first parts are small, so that a short run reaches the disk too
_LOOSE_RECORDS = 8192


class EpisodeBuffer:
    """Holds the steps of running episodes, and of ended ones until they are written.

    Recorders append `StepColumns` to `records` at each step, unless a `StepBuffer` fills it. They
    tick the `skip_meter` while there is one, which then settles the horizon.
    """

    def __init__(
        self,
        metadata: EnvMetadata,
        path: PathName | None = None,
        skip_meter: FrameSkipMeter | None = None,
    ) -> None:
        self.metadata, self.skip_meter = metadata, skip_meter
        self.records: list[Any] = []
        self._step_buffer: StepBuffer | None = None
        self._blocks: list[StepColumns] = []
        self._running: set[int] = set()
        self._n_started = self._n_waiting = self._n_held = self._n_written = 0
        self._writer = None if path is None else _writer_for(path, metadata, skip_meter is None)
        self._parts: list[PathName] = []
        self._in_memory: list[Dataset] = []
        self._has_dropped = False
        self._written_at = time.monotonic()
        width = step_bytes(metadata.observation_space, metadata.action_space)
        self._part_steps = min(PART_STEPS, PART_BYTES // width)

    @classmethod
    def of(cls, env: Any, horizon: int | None, path: PathName | None) -> EpisodeBuffer:
        """A buffer for `env`, with the user's own time limit if there is one."""
        metadata = describe(env)
        if horizon is not None:
            return cls(replace(metadata, horizon=checks.count("horizon", horizon)), path)
        return cls(metadata, path, skip_meter_for(env, metadata.horizon))

    def use_step_buffer(self) -> StepBuffer:
        self._step_buffer = StepBuffer(self.metadata, self.records)
        return self._step_buffer

    def tick(self, step: int) -> None:
        if self.skip_meter and self.skip_meter.tick(step):
            self._settle()

    def start(self, count: int) -> range:
        """The ids of `count` new episodes."""
        ids = range(self._n_started, self._n_started + count)
        self._n_started += count
        self._running.update(ids)
        return ids

    def end(self, ids: Iterable[int], n_steps: int) -> None:
        """Note that these episodes, of `n_steps` steps in all, will get no more."""
        self._running.difference_update(ids)
        self._n_waiting += n_steps

    def write_if_due(self) -> None:
        """Call between steps, where a failure to write can do no harm."""
        if len(self.records) > _LOOSE_RECORDS:
            self._compact()
        if self._writer and self._n_waiting and self._is_due():
            self._store_ended()

    def drop_propensities(self) -> None:
        """Drop the propensities held so far, once: the policy turned out to sample its actions."""
        if not self._has_dropped:
            self._has_dropped = True
            self._compact()
            blank: Any = dict.fromkeys(Propensities._fields)
            self._blocks = [block._replace(**blank) for block in self._blocks]
            self._in_memory = [replace(data, **blank) for data in self._in_memory]

    def flush(self) -> None:
        """Write the ended episodes. After an `OSError` they are still here for another try."""
        if self._writer:
            self._store_ended()

    def close(self) -> None:
        """End the running episodes where they stand, and write everything."""
        self._running.clear()
        self.flush()

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped or Python exits, so that forgetting to loses nothing."""
        if self._writer:
            weakref.finalize(owner, self._close_in, os.getpid())

    def dataset(self) -> Dataset:
        self._store_ended()
        logs = [*map(load, self._parts), *self._in_memory]
        if self._blocks:
            logs.append(self._blocks[0].to_dataset(self.metadata))
        if not logs:
            raise LogError("The log is empty. Reset the env and take a step first.")
        return logs[0] if len(logs) == 1 else Dataset.concatenate(logs)

    def as_recorded(self) -> Dataset:
        """The steps of a buffer that has stored nothing, with the env's own flags."""
        self._compact()
        self._settle()
        return concatenate_steps(self._blocks).to_dataset(self.metadata)

    def _close_in(self, process: int) -> None:
        if os.getpid() == process:  # a forked child holds a copy of its parent's steps
            self.close()

    def _settle(self) -> None:
        if self.skip_meter:
            self.metadata = replace(self.metadata, horizon=self.skip_meter.horizon)
            self.skip_meter = None

    def _is_due(self) -> bool:
        # Running episodes are copied at each write, so a write waits for as many ended steps.
        enough = max(min(self._part_steps, _GROWTH * self._n_written), self._n_held)
        is_full = self._n_waiting >= (self._part_steps if self.skip_meter else enough)
        return is_full or time.monotonic() - self._written_at > PART_SECONDS

    def _compact(self) -> None:
        if self.records:
            single = self._step_buffer
            self._blocks.append(single.columns() if single else concatenate_steps(self.records))
            self.records.clear()

    def _store_ended(self) -> None:
        """Check and store the ended episodes, leaving at most one block, of running ones."""
        self._compact()
        if not self._blocks:
            return
        self._settle()
        steps = concatenate_steps(self._blocks)
        self._blocks = [steps]
        running = np.isin(steps.episode, list(self._running))
        n_held, fault = int(running.sum()), None
        if n_held < len(running):
            n_ended = len(running) - n_held
            # With one env the ended steps come first, and need no copy.
            rows = slice(n_ended) if running[n_ended:].all() else np.flatnonzero(~running)
            data, fault = _checked(steps.take(rows), self.metadata)
            if data is not None:
                self._store(data)
        self._blocks = [steps.take(np.flatnonzero(running))] if n_held else []
        self._n_waiting, self._n_held = 0, n_held
        if fault:
            raise fault

    def _store(self, data: Dataset) -> None:
        # With no stated limit, a longer episode may yet come.
        data = end_truncated(data, at_horizon_too=not data.horizon_declared)
        if self._writer:
            self._parts.append(self._writer.append(data))
        else:
            self._in_memory.append(data)
        self._n_written += data.n_steps
        self._written_at = time.monotonic()


def _checked(steps: StepColumns, metadata: EnvMetadata) -> tuple[Dataset | None, LogError | None]:
    """The sound episodes and the first fault, so that one bad episode costs no others."""
    try:
        return steps.to_dataset(metadata), None
    except LogError as error:
        order = np.argsort(steps.episode, kind="stable")
        episodes = np.split(order, np.flatnonzero(np.diff(steps.episode[order])) + 1)
        sound = [rows for rows in episodes if _is_sound(steps.take(rows), metadata)]
        if len(sound) == len(episodes):
            raise
        fault = LogError(f"{error} Episodes left out of the log: {len(episodes) - len(sound)}.")
        return steps.take(np.concatenate(sound)).to_dataset(metadata) if sound else None, fault


def _is_sound(steps: StepColumns, metadata: EnvMetadata) -> bool:
    try:
        steps.to_dataset(metadata)
    except LogError:
        return False
    return True


def _writer_for(path: PathName, metadata: EnvMetadata, knows_horizon: bool) -> LogWriter:
    """A log of another env is refused now, before any episode is played for it."""
    writer = LogWriter(path)
    known = [key for key in IDENTITY if knows_horizon or key != "horizon"]
    require_match(writer.path, {key: getattr(metadata, key, None) for key in known})
    return writer


class VectorEpisodeBuffer:
    """The episodes that run side by side in a batch of envs, on their way to an `EpisodeBuffer`.

    At each step call `observe`, then `choose` or `note_actions`, then `record`, and `begin` for
    the next episodes. With `quotas`, env i logs only its first `quotas[i]` episodes.
    """

    def __init__(
        self,
        episodes: EpisodeBuffer,
        n_envs: int,
        behaviour: BehaviourTracker | None = None,
        info_keys: Sequence[str] = (),
        quotas: Array | None = None,
    ) -> None:
        self.episodes, self.behaviour, self.info_keys = episodes, behaviour, chosen_keys(info_keys)
        self.quotas = np.full(n_envs, 2**62) if quotas is None else quotas.copy()
        self._is_running = np.zeros(n_envs, np.int64)  # 1 where an episode is running
        self.steps = np.zeros(n_envs, np.int64)
        self.ids = np.full(n_envs, IDLE)
        self.n_logging = 0
        self.observations: Batch = None
        self.masks: Array | None = None
        # What the loop sees, where wrappers above the log change the observations.
        self.shown: Batch = None
        self._reads_shown = behaviour is not None and behaviour.reads_shown
        # A user's loop calls the policy's `predict`, which must be told of each new episode.
        self._predictor = behaviour if quotas is None else None
        space = episodes.metadata.action_space
        self._action_type, self._action_shape = space.dtype, (n_envs, *(space.shape or ()))
        self._stated: Propensities | None = None
        self._pending: tuple[Array, Propensities] | None = None

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def live(self) -> Array:
        return self._is_running.astype(bool)

    def begin(self, rows: Array | None = None) -> None:
        """Start episodes in the envs with these indices, or in all; running ones are cut off."""
        if self._predictor:
            self._predictor.restart(rows)
        rows = np.arange(len(self)) if rows is None else rows
        if np.count_nonzero(self._is_running[rows]):
            self._stop(rows)
        self._is_running[rows] = 1
        logged = rows[self.quotas[rows] > 0]
        if not len(logged):
            return
        self.quotas[logged] -= 1
        self.ids = self.ids.copy()  # earlier records hold the old one
        ids = self.episodes.start(len(logged))
        self.ids[logged] = np.arange(ids.start, ids.stop)
        self.n_logging += len(logged)

    def observe(self, observations: Batch, masks: Array | None) -> None:
        self.observations, self.masks = observations, masks

    def set_propensity(self, propensities: Any) -> None:
        values = np.asarray(propensities, np.float64).ravel()
        if len(values) not in (1, len(self)):
            raise ValueError(
                f"Got {len(values)} propensities. Give one for each of {len(self)} envs."
            )
        values, logarithms = np.resize(values, len(self)), np.full(len(self), np.nan)
        space = self.episodes.metadata.action_space
        for row in np.flatnonzero(self.live):
            where = self.ids[row], self.steps[row]
            logarithms[row] = stated_logarithm(values[row], space, *where)
        self._stated = Propensities(logarithms)

    def choose(self, rng: np.random.Generator) -> Array:
        """Draw the next actions from the behaviour policy. At least one env must be logging."""
        assert self.behaviour is not None
        # An env past its quota may take any action, unless there is a mask to obey.
        asked = self.ids != IDLE if self.masks is None else self.live
        self._pending = self.behaviour.choose(self._view(), _some(asked), rng)
        return self._pending[0].copy()

    def note_actions(self, actions: Array, known: Propensities | None = None) -> None:
        """Note the actions that the user's loop is about to take."""
        stated, self._stated = self._stated, None
        if not self.n_logging:
            return
        actions = np.array(actions, self._action_type).reshape(self._action_shape)
        if self.behaviour:
            known = self.behaviour.recall(actions, self.observations, self.shown)
            known = known or self.behaviour.ask(self._view(), _some(self.live), actions)
            if self.behaviour.policy.samples_only:
                self.episodes.drop_propensities()
        self._pending = actions, stated or known or UNKNOWN

    def record(
        self, rewards: Array, following: Batch, terminated: Array, truncated: Array, infos: Any
    ) -> Array:
        """Log the step from arrays that nobody else holds, and return the envs that it ended."""
        pending, self._pending = self._pending, None
        if pending:
            actions, known = pending
            transition = self.observations, actions, rewards, following
            steps = StepColumns._make(
                (self.ids, *transition, terminated, truncated, *known, self.masks, infos)
            )
            is_sparse = len(rewards) > max(2 * self.n_logging, 16)
            self.episodes.records.append(steps.without_idle() if is_sparse else steps)
        self.steps = self.steps + self._is_running
        (ended,) = (terminated | truncated).nonzero()
        if self.episodes.skip_meter and self._is_running[0] and 0 not in ended:
            self.episodes.tick(int(self.steps[0]))
        if len(ended):
            if self._predictor:
                self._predictor.restart(ended)
            self._stop(ended)
        return ended

    def close(self) -> None:
        self._stop(np.arange(len(self)))
        self.episodes.close()

    @property
    def wants_more(self) -> bool:
        return bool(self.n_logging or self.quotas.any())

    def _view(self) -> View:
        observations = self.shown if self._reads_shown else self.observations
        return observations, self.steps, self.masks

    def _stop(self, rows: Array) -> None:
        logged = rows[self.ids[rows] != IDLE]
        if len(logged):
            self.episodes.end(self.ids[logged].tolist(), sum(self.steps[logged].tolist()))
            self.ids = self.ids.copy()
            self.ids[logged] = IDLE
            self.n_logging -= len(logged)
        self.steps = self.steps.copy()
        self.steps[rows] = self._is_running[rows] = 0


def _some(flags: Array) -> Array | None:
    return None if np.count_nonzero(flags) == len(flags) else flags


class Recorder:
    """What all recorders offer, whatever they wrap."""

    _episodes: EpisodeBuffer

    @property
    def dataset(self) -> Dataset:
        """Every step recorded so far. Episodes that are running or were cut off are unfinished."""
        return self._episodes.dataset()

    def flush(self) -> None:
        """Put every episode that has ended on disk. Without a `path` there is nothing to do."""
        self._episodes.flush()
