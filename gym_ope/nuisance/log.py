"""A log as the models see it, with everything that can be shared between target policies."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Self
from zlib import crc32

import numpy as np

from gym_ope.batches import Array, Batch, concatenate, leaves, take
from gym_ope.data import Dataset
from gym_ope.errors import LogError
from gym_ope.fits import Fits
from gym_ope.inference.constants import ENOUGH_EPISODES, TOO_FEW_EPISODES
from gym_ope.inference.returns import ReturnRange, return_range
from gym_ope.learners.cross_fitting import FOLDS, Split, random_folds
from gym_ope.learners.designs import Training
from gym_ope.nuisance import support
from gym_ope.nuisance.behaviour import fit_behaviour, mean_actions
from gym_ope.nuisance.censoring import completed, fit_censoring, lost_rows, presence
from gym_ope.nuisance.columns import cluster_codes, is_cluster_observed
from gym_ope.nuisance.features import ActionBasis, encode_observations
from gym_ope.nuisance.knowledge import Knowledge
from gym_ope.nuisance.outcomes import OutcomeModel
from gym_ope.nuisance.shaping import default_features
from gym_ope.nuisance.states import number_states
from gym_ope.nuisance.strays import Stray, find_strays, without_strays
from gym_ope.nuisance.tabular import tabulate
from gym_ope.nuisance.traces import brief_past

_FEWEST_LAST_ROWS = 4
_LONGEST_HORIZON = 10_000_000  # unless an episode really is longer


class FittedLog(Fits):
    """A `Dataset`, a discount and a seed, with all that is fitted to them for any target.

    A point is a place where a policy decides: the N logged rows, and then the final observation
    of each episode that did not terminate. `data` is the `given` log with draws for what it lacks.
    """

    states = cached_property(number_states)
    table = cached_property(tabulate)
    encoder = cached_property(encode_observations)
    action_basis = cached_property(ActionBasis)
    state_features = cached_property(default_features)
    past = cached_property(brief_past)
    outcomes = cached_property(OutcomeModel)
    mean_actions = cached_property(mean_actions)
    behaviour = cached_property(fit_behaviour)
    censoring = cached_property(fit_censoring)
    presence = cached_property(presence)
    never_logged = cached_property(support.never_logged)
    disagreement = cached_property(support.disagreement)

    def __init__(self, data: Dataset, gamma: float = 1.0, seed: int | None = 0) -> None:
        if not isinstance(data, Dataset):
            raise LogError(
                f"Expected a Dataset, but got {type(data).__name__}. Use `gym_ope.load`, "
                "`gym_ope.collect`, a recorder's `dataset` or `Dataset.from_dataframe`."
            )
        if not isinstance(gamma, Real) or not 0 <= float(gamma) <= 1:
            raise ValueError(f"gamma={gamma!r} is outside [0, 1]. Give 1 for no discounting.")
        if data.horizon > _LONGEST_HORIZON and data.horizon > 2 * data.lengths.max():
            raise LogError(
                f"The log's horizon is {data.horizon:,} steps, and the limit is "
                f"{_LONGEST_HORIZON:,}. Declare the env's real time limit, or no horizon."
            )
        self.given: Dataset = data
        self.strays: tuple[Stray, ...] = find_strays(data)
        self.data: Dataset = completed(without_strays(data, self.strays))
        self.gamma: float = float(gamma)
        self.seed: int = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.training: Training = Training()
        self.knowledge: Knowledge = Knowledge()
        self.borrowed: list[tuple[Any, Any, Any]] = []
        # What its episodes stand for, where they are the blocks of a task that never resets.
        self.span: Any = None

    def borrow[Result](self, make: Callable[[Any, Self], Result], source: Any) -> Result:
        """`make(source, self)`, kept for one call: a user's object may change before the next."""
        found = [x for own, other, x in self.borrowed if other is source and own == (self, make)]
        if not found:
            found.append(make(source, self))
            self.borrowed.append(((self, make), source, found[0]))
        result: Result = found[0]
        return result

    def afresh(self) -> Self:
        """The same log with nothing fitted, which is light enough to send to a worker."""
        log = copy(self)
        log.close()
        log.returns = self.returns
        return log

    def informed(self, training: Training, knowledge: Knowledge | None = None) -> Self:
        log = self.afresh()
        log.training, log.knowledge = training, knowledge or self.knowledge
        return log

    def rescored(self, given: Dataset) -> Self:
        """For the same episodes with other rewards. What does not depend on those is kept."""
        log = copy(self)
        log.close()
        log.given, log.data = given, completed(without_strays(given, self.strays))
        log.knowledge = self.knowledge._replace(model=None, cache=None, reward_function=None)
        self.lend(log, "states", "encoder", "action_basis", "mean_actions", "behaviour", "points")
        self.lend(log, "past")
        if given.rewards_known is None and self.given.rewards_known is None:
            self.lend(log, "censoring", "presence")
        return log

    def rng(self, purpose: str) -> np.random.Generator:
        """A fresh generator, so that no result depends on what was computed before it."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def folds(self, count: int = FOLDS, repeat: int = 0) -> Split:
        """Cross-fitting: each episode is scored by a model trained on the other folds."""
        return random_folds(self.units, count, self.rng("folds" + "+" * repeat))

    @cached_property
    def ridges(self) -> dict[bytes, Any]:
        """What fitted Q needs of each split of the episodes, whatever the target."""
        return {}

    @cached_property
    def row_folds(self) -> Array:
        """Each row's fold. Where episodes are too few, stretches of them stand in."""
        if len(self.data) >= FOLDS:
            return np.asarray(self.folds().scorer[self.data.episodes])
        return np.arange(self.data.n_steps) * min(FOLDS, self.data.n_steps) // self.data.n_steps

    @cached_property
    def has_successor(self) -> Array:
        """Whether each row's next observation was really seen."""
        known: Array = self.data.final_observations_known | ~self.data.terminated
        known[lost_rows(self.given)] = False
        return known

    @cached_property
    def clusters(self) -> Array | None:
        """Each episode's, numbered from 0."""
        return cluster_codes(self.data)

    @cached_property
    def units(self) -> Array:
        """What a fold holds whole. A cluster that models adjust for must be in every fold."""
        if self.clusters is None or not self.clusters.any() or is_cluster_observed(self.data):
            return np.arange(len(self.data))
        return self.clusters

    @property
    def is_censored(self) -> bool:
        return len(self.unfinished) > 0 or self.given.rewards_known is not None

    @cached_property
    def has_propensities(self) -> bool:
        logged = self.data.log_propensities
        return logged is not None and not np.isnan(logged.sum())

    @cached_property
    def is_late(self) -> Array:
        """The later half of the episodes: by their dates, or else in the order of the log."""
        times, order = self.data.times, np.arange(len(self.data))
        if times is not None:
            order[np.argsort(times[self.data.offsets[:-1]], kind="stable")] = order.copy()
        return order >= len(order) // 2

    @cached_property
    def everything(self) -> Split:
        return Split(np.ones((len(self.data), 1), bool), np.zeros(len(self.data), np.int64))

    @cached_property
    def discounts(self) -> Array:
        return np.asarray(self.gamma ** np.arange(self.data.horizon))

    @cached_property
    def last_rows(self) -> Array:
        return np.asarray(self.data.offsets[1:] - 1)

    @cached_property
    def episode_returns(self) -> Array:
        """The return of each finished episode."""
        return self.data.returns(self.gamma)

    @cached_property
    def is_one_step(self) -> bool:
        return self.data.n_steps == len(self.data) and bool(self.data.finished.all())

    @cached_property
    def is_endless(self) -> bool:
        """Whether it is a few long stretches of a task that shows no sign of ending."""
        data = self.data
        ends = data.terminated.any() and data.layout is None  # A table's last rows end by default.
        is_long = data.n_steps >= ENOUGH_EPISODES**2 and len(data) < TOO_FEW_EPISODES
        return self.span is not None or (is_long and not ends)

    @cached_property
    def returns(self) -> ReturnRange:
        return self._return_range(self.data.reward_range)

    @cached_property
    def logged_returns(self) -> ReturnRange:
        """The returns that the logged rewards allow, whatever range was declared."""
        return self._return_range(None)

    def _return_range(self, declared: tuple[float, float] | None) -> ReturnRange:
        data = self.data
        return return_range(
            data.rewards,
            self.last_rows[data.finished],
            self.episode_returns,
            self.discounts,
            declared,
            always_terminates=len(self.open_ends) == 0,
        )

    @cached_property
    def open_ends(self) -> Array:
        """The last rows of the episodes that did not terminate."""
        return np.asarray(self.last_rows[~self.data.terminated[self.last_rows]])

    @cached_property
    def points(self) -> Batch:
        """The observation at every point."""
        data = self.data
        return concatenate([data.observations, take(data.next_observations, self.open_ends)])

    def at_points(self, points: Array) -> Batch:
        """Some of the `points`, without a copy of them all."""
        data, is_end = self.data, points >= self.data.n_steps
        seen = take(data.observations, np.minimum(points, data.n_steps - 1))
        ends = take(data.next_observations, self.open_ends[points[is_end] - data.n_steps])
        for whole, part in zip(leaves(seen), leaves(ends), strict=True):
            whole[is_end] = part
        return seen

    @cached_property
    def successors(self) -> Array:
        """The point that each row leads to; -1 where it terminates."""
        successors = np.arange(1, self.data.n_steps + 1)
        successors[self.last_rows] = -1
        successors[self.open_ends] = self.data.n_steps + np.arange(len(self.open_ends))
        return successors

    @cached_property
    def unfinished(self) -> Array:
        return np.flatnonzero(~self.data.finished)

    @cached_property
    def cut_points(self) -> Array:
        """The point at which each unfinished episode was cut off."""
        return np.asarray(self.successors[self.last_rows[self.unfinished]])

    def rows_at(self, step: int) -> Array:
        """The rows at one step of their episodes."""
        starts, running = self._starts_by_length
        return np.asarray(starts[: running[step] if step < len(running) else 0] + step)

    @cached_property
    def step_masks(self) -> tuple[Array, Array]:
        """Which rows train a model of the steps before the horizon's last, and of that one.

        All rows train both, unless that last step plainly follows rules of its own: episodes
        terminate there by the clock, or it pays a final reward.
        """
        data = self.data
        every = np.ones(data.n_steps, bool)
        is_last_step = data.steps == data.horizon - 1
        if is_last_step.all() or is_last_step.sum() < _FEWEST_LAST_ROWS:
            return every, every
        late = ~is_last_step & (data.steps >= 0.75 * data.horizon - 2)
        if differ(data.rewards[is_last_step], data.rewards[late]):
            return ~is_last_step, is_last_step
        hazard = (data.terminated[late].sum() + 0.5) / (late.sum() + 1)
        by_clock = data.terminated[is_last_step].all() and hazard ** is_last_step.sum() < 0.01
        return (~is_last_step if by_clock else every), every

    @cached_property
    def _starts_by_length(self) -> tuple[Array, Array]:
        lengths = self.data.lengths
        running = len(lengths) - np.cumsum(np.bincount(lengths))
        return self.data.offsets[np.argsort(-lengths, kind="stable")], running


def kept_log(data: Dataset, gamma: float, seed: int | None) -> FittedLog:
    """The `FittedLog` that a `Dataset` was last used as, if the settings are the same."""
    if not isinstance(data, Dataset) or seed is None:
        return FittedLog(data, gamma, seed)
    # Columns are read-only, but those of `infos` can be replaced.
    infos = {key: crc32(np.ascontiguousarray(own).tobytes()) for key, own in data.infos.items()}
    if data.fits.get("settings") != (settings := (gamma, seed, infos)):
        own = replace(data, infos={key: np.array(column) for key, column in data.infos.items()})
        data.fits.update(log=FittedLog(own, gamma, seed), settings=settings)
    log: FittedLog = data.fits["log"]
    log.borrowed.clear()
    return log


def last_gamma(data: Any) -> float:
    """That of its kept log, which a fit that needs no discount can then share."""
    return float(getattr(data, "fits", {}).get("settings", (1.0,))[0])


def differ(last: Array, earlier: Array) -> bool:
    """Whether rewards differ in mean or size by more than chance and slow drift explain."""

    def stands_out(few: Array, many: Array) -> bool:
        spread = max(float(many.std()), 1e-9 * float(np.abs(few).max()))
        return bool(abs(few.mean() - many.mean()) > spread * max(4 / np.sqrt(len(few)), 1.0))

    return stands_out(last, earlier) or stands_out(np.abs(last), np.abs(earlier))
