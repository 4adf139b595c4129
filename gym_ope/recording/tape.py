"""Where recorded steps wait, and when they go to disk."""

import os
import time
import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gym_ope.data import Dataset, LogWriter, load
from gym_ope.data.combine import IDENTITY
from gym_ope.data.dataset import PathName
from gym_ope.data.pieces import step_bytes
from gym_ope.data.storage import require_match
from gym_ope.data.truncation import end_truncated
from gym_ope.errors import LogError
from gym_ope.recording.behaviour import Propensities
from gym_ope.recording.clock import Clock, clock_for
from gym_ope.recording.facts import Facts, check_count, describe
from gym_ope.recording.steps import Steps, join
from gym_ope.recording.trail import Trail

PART_STEPS = 65_536
PART_BYTES = 32 * 2**20
PART_SECONDS = 5.0
_GROWTH = 8  # the first parts are small, so that a short run reaches the disk too
_LOOSE_RECORDS = 8192


class Tape:
    """Holds the steps of running episodes, and of ended ones until they are written.

    Recorders append a `Steps` to `records` for each step of a batch, unless they keep a `trail`.
    They tick the `clock` while there is one, which then settles the horizon.
    """

    def __init__(
        self, facts: Facts, path: PathName | None = None, clock: Clock | None = None
    ) -> None:
        self.facts, self.clock = facts, clock
        self.records: list[Any] = []
        self._trail: Trail | None = None
        self._blocks: list[Steps] = []
        self._running: set[int] = set()
        self._n_started = self._n_waiting = self._n_held = self._n_written = 0
        self._writer = None if path is None else _writer_for(path, facts, clock is None)
        self._parts: list[PathName] = []
        self._sealed: list[Dataset] = []
        self._has_forgotten = False
        self._written_at = time.monotonic()
        width = step_bytes(facts.observation_space, facts.action_space)
        self._part_steps = min(PART_STEPS, PART_BYTES // width)

    @classmethod
    def of(cls, env: Any, horizon: int | None, path: PathName | None) -> "Tape":
        """A tape for `env`, with the user's own time limit if there is one."""
        facts = describe(env)
        if horizon is not None:
            return cls(replace(facts, horizon=check_count("horizon", horizon)), path)
        return cls(facts, path, clock_for(env, facts.horizon))

    def keep_trail(self) -> Trail:
        self._trail = Trail(self.facts)
        self.records = self._trail.records
        return self._trail

    def tick(self, step: int) -> None:
        if self.clock and self.clock.tick(step):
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
            self._seal()

    def forget_guesses(self) -> None:
        """Drop the propensities held so far, once: the policy turned out to sample its actions."""
        if not self._has_forgotten:
            self._has_forgotten = True
            self._compact()
            blank: Any = dict.fromkeys(Propensities._fields)
            self._blocks = [block._replace(**blank) for block in self._blocks]
            self._sealed = [replace(data, **blank) for data in self._sealed]

    def flush(self) -> None:
        """Write the ended episodes. After an `OSError` they are still here for another try."""
        if self._writer:
            self._seal()

    def close(self) -> None:
        """End the running episodes where they stand, and write everything."""
        self._running.clear()
        self.flush()

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped or Python exits, so that forgetting to loses nothing."""
        if self._writer:
            weakref.finalize(owner, self._close_in, os.getpid())

    def dataset(self) -> Dataset:
        self._seal()
        logs = [*map(load, self._parts), *self._sealed]
        if self._blocks:
            logs.append(self._blocks[0].to_dataset(self.facts))
        if not logs:
            raise LogError("The log is empty. Reset the env and take a step first.")
        return logs[0] if len(logs) == 1 else Dataset.concatenate(logs)

    def as_recorded(self) -> Dataset:
        """The steps of a tape that has stored nothing, with the env's own flags."""
        self._compact()
        self._settle()
        return join(self._blocks).to_dataset(self.facts)

    def _close_in(self, process: int) -> None:
        if os.getpid() == process:  # a forked child holds a copy of its parent's steps
            self.close()

    def _settle(self) -> None:
        if self.clock:
            self.facts, self.clock = replace(self.facts, horizon=self.clock.horizon), None

    def _is_due(self) -> bool:
        # Running episodes are copied at each write, so a write waits for as many ended steps.
        enough = max(min(self._part_steps, _GROWTH * self._n_written), self._n_held)
        is_full = self._n_waiting >= (self._part_steps if self.clock else enough)
        return is_full or time.monotonic() - self._written_at > PART_SECONDS

    def _compact(self) -> None:
        if self.records:
            self._blocks.append(self._trail.pack() if self._trail else join(self.records))
            self.records.clear()

    def _seal(self) -> None:
        """Check and store the ended episodes, leaving at most one block, of running ones."""
        self._compact()
        if not self._blocks:
            return
        self._settle()
        steps = join(self._blocks)
        self._blocks = [steps]
        running = np.isin(steps.episode, list(self._running))
        n_held, fault = int(running.sum()), None
        if n_held < len(running):
            n_ended = len(running) - n_held
            # With one env the ended steps come first, and need no copy.
            rows = slice(n_ended) if running[n_ended:].all() else np.flatnonzero(~running)
            data, fault = _checked(steps.take(rows), self.facts)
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
            self._sealed.append(data)
        self._n_written += data.n_steps
        self._written_at = time.monotonic()


def _checked(steps: Steps, facts: Facts) -> tuple[Dataset | None, LogError | None]:
    """The sound episodes and the first fault, so that one bad episode costs no others."""
    try:
        return steps.to_dataset(facts), None
    except LogError as error:
        order = np.argsort(steps.episode, kind="stable")
        episodes = np.split(order, np.flatnonzero(np.diff(steps.episode[order])) + 1)
        sound = [rows for rows in episodes if _is_sound(steps.take(rows), facts)]
        if len(sound) == len(episodes):
            raise
        fault = LogError(f"{error} Episodes left out of the log: {len(episodes) - len(sound)}.")
        return steps.take(np.concatenate(sound)).to_dataset(facts) if sound else None, fault


def _is_sound(steps: Steps, facts: Facts) -> bool:
    try:
        steps.to_dataset(facts)
    except LogError:
        return False
    return True


def _writer_for(path: PathName, facts: Facts, knows_horizon: bool) -> LogWriter:
    """A log of another env is refused now, before any episode is played for it."""
    writer = LogWriter(path)
    known = [key for key in IDENTITY if knows_horizon or key != "horizon"]
    require_match(writer.path, {key: getattr(facts, key, None) for key in known})
    return writer
