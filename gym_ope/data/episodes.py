"""Immutable flat columns with episode offsets, and what follows from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gym_ope.batches import Array, Batch, Space, map_leaves, read_only, take
from gym_ope.data import behaviour
from gym_ope.data.combine import OPTIONAL, REQUIRED
from gym_ope.data.layout import Layout, counter_name
from gym_ope.data.rows import distinct_ids
from gym_ope.errors import LogError

STEP_FIELDS = (*REQUIRED, *OPTIONAL, "infos")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Episodes:
    """The contents of a `Dataset`, which adds the ways in and out."""

    offsets: Array
    observations: Batch
    actions: Array
    rewards: Array
    next_observations: Batch
    terminated: Array
    truncated: Array
    observation_space: Space
    action_space: Space
    horizon: int
    # None where no step has one; NaN marks a single step whose propensity is unknown.
    log_propensities: Array | None = None
    # (N, A) for Discrete actions: the behaviour policy's whole distribution, where recorded.
    # A row of NaN marks a step where it was not.
    behaviour_probabilities: Array | None = None
    # The log-propensity of a fresh draw from the declared behaviour policy; NaN where the
    # logged action is known to be that policy's own draw.
    reference_log_propensities: Array | None = None
    masks: Array | None = None
    # Each row's cluster, such as its hospital, as an integer or text. An episode has one.
    clusters: Array | None = None
    # Each row's time in seconds since 1970, where its table had dates; NaN where unknown.
    times: Array | None = None
    # False where an episode's outcome was not recorded. Its reward there reads 0.
    rewards_known: Array | None = None
    infos: Mapping[str, Array] = field(default_factory=dict)
    env_id: str | None = None
    # The least and greatest reward that one step can pay, where the env or the user says.
    reward_range: tuple[float, float] | None = None
    # One distinct integer or text for each episode; 0, 1, ... where none are given.
    episode_ids: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    # False where `horizon` is only the longest episode.
    horizon_declared: bool = True
    # False for a table without next observations. Its last rows repeat their observation, and
    # one at the horizon is marked terminal whether or not the process would have gone on.
    final_observations_known: bool = True
    # The column names and labels of the table that the log came from.
    layout: Layout | None = None

    def __post_init__(self) -> None:
        if len(self.episode_ids) != len(self):
            object.__setattr__(self, "episode_ids", np.arange(len(self)))
        if self.rewards_known is not None and self.rewards_known.all():
            object.__setattr__(self, "rewards_known", None)
        for name in (*STEP_FIELDS, "offsets", "episode_ids"):
            object.__setattr__(self, name, map_leaves(read_only, getattr(self, name)))

    def __getstate__(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copied and unpickled arrays would be writeable again."""
        self.__dict__.update({f.name: state.get(f.name, f.default) for f in fields(self)})
        self.__post_init__()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """The episodes picked by a position, a slice, a mask or an array of positions."""
        picked = np.atleast_1d(self._positions[index])
        if picked.size == 0:
            raise LogError("The selection is empty. Pick at least one episode.")
        lengths = self.lengths[picked]
        offsets = np.r_[0, np.cumsum(lengths)]
        rows = np.repeat(self.offsets[picked] - offsets[:-1], lengths) + np.arange(offsets[-1])
        columns = {name: take(getattr(self, name), rows) for name in STEP_FIELDS}
        columns |= {n: behaviour.known(columns[n]) for n in OPTIONAL if OPTIONAL[n] is np.nan}
        ids = distinct_ids(self.episode_ids[picked])
        return replace(self, offsets=offsets, episode_ids=ids, **columns)

    def split(self, share: float, seed: int | None = 0) -> tuple[Self, Self]:
        """A random `share` of the episodes, and the rest. Neither part is empty."""
        if not 0 < share < 1 or len(self) < 2:
            raise LogError(
                f"Cannot split {len(self)} episodes at share={share}. "
                "Give a share between 0 and 1, and a log of at least two episodes."
            )
        size = min(max(round(share * len(self)), 1), len(self) - 1)
        chosen = np.random.default_rng(seed).permutation(len(self)) < size
        return self[chosen], self[~chosen]

    def returns(self, gamma: float = 1.0) -> Array:
        """The sum of `gamma**t * r_t` for each finished episode."""
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma={gamma} is outside [0, 1]. Give 1 for no discounting.")
        discounts = float(gamma) ** np.arange(self.lengths.max())
        totals = np.add.reduceat(discounts[self.steps] * self.rewards, self.offsets[:-1])
        return np.asarray(totals[self.finished])

    @property
    def n_steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def n_clusters(self) -> int | None:
        return None if self.clusters is None else len(np.unique(self.clusters[self.offsets[:-1]]))

    @cached_property
    def lengths(self) -> Array:
        return read_only(np.diff(self.offsets))

    @cached_property
    def episodes(self) -> Array:
        """Each row's episode number."""
        return read_only(np.repeat(self._positions, self.lengths))

    @cached_property
    def steps(self) -> Array:
        """Each row's step within its episode."""
        return read_only(np.arange(self.n_steps) - np.repeat(self.offsets[:-1], self.lengths))

    @cached_property
    def finished(self) -> Array:
        """For each episode, whether it terminated or reached the horizon, with a known outcome."""
        last = self.offsets[1:] - 1
        ended = self.terminated[last] | (self.lengths >= self.horizon)
        return read_only(ended if self.rewards_known is None else ended & self.rewards_known[last])

    @cached_property
    def filled(self) -> Mapping[str, float]:
        """For each observation column with gaps, the share of steps at which it was filled in."""
        if self.layout is None:
            return {}
        names = (column.name for column in self.layout.observations)
        counts = {name: self.infos.get(counter_name(name)) for name in names}
        if counters := self.layout.counters:
            columns = self.layout.observation_columns(self.observations, self.observation_space)
            counts |= {name: columns[counter] for name, counter in counters.items()}
        gaps = {k: v > 0 for k, v in counts.items() if v is not None and v.dtype.kind == "f"}
        return {name: float(missing.mean()) for name, missing in gaps.items() if missing.any()}

    @cached_property
    def fits(self) -> dict[str, Any]:
        """What evaluators have fitted, kept for the next call. Clear it to free that memory."""
        return {}

    @cached_property
    def _positions(self) -> Array:
        return np.arange(len(self))
