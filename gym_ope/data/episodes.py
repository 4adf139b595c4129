"""Episodes as immutable flat columns: how they are checked, picked and joined."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np

from gym_ope.batches import Array, Batch, Space, concatenate, map_leaves, read_only, take
from gym_ope.data import behaviour, validation
from gym_ope.data.layout import Layout, counter_name
from gym_ope.data.validation import distinct_ids
from gym_ope.errors import LogError

REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
# Each optional column, and what stands in for it in a log that lacks it.
OPTIONAL = {
    "log_propensities": np.nan,
    "behaviour_probabilities": np.nan,
    "reference_log_propensities": np.nan,
    "masks": True,
    "clusters": "",
    "times": np.nan,
    "rewards_known": True,
}
# What logs must share to be parts of one log.
IDENTITY = ("observation_space", "action_space", "horizon", "env_id", "layout")
STEP_FIELDS = (*REQUIRED, *OPTIONAL, "infos")


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Episodes:
    """The contents of a `Dataset`, which adds the files and tables that it is read from."""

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

    @classmethod
    def from_arrays(
        cls,
        *,
        episode: Any,
        observations: Batch,
        actions: Any,
        rewards: Any,
        next_observations: Batch,
        terminated: Any,
        truncated: Any,
        propensities: Any = None,
        observation_space: Space,
        action_space: Space,
        horizon: int | None = None,
        log_propensities: Any = None,
        behaviour_probabilities: Any = None,
        reference_log_propensities: Any = None,
        masks: Any = None,
        clusters: Any = None,
        times: Any = None,
        rewards_known: Any = None,
        infos: Mapping[str, Any] | None = None,
        env_id: str | None = None,
        reward_range: tuple[float, float] | None = None,
    ) -> Self:
        """Check and copy columns with one row for each step; raise `LogError` for a bad value.

        Episodes may be interleaved, but each one's steps must be in order. `propensities` are
        the behaviour policy's probabilities (densities for a Box) of the logged actions.

        >>> from gymnasium.spaces import Discrete
        >>> from gym_ope import Dataset
        >>> data = Dataset.from_arrays(
        ...     episode=["a", "b", "a"], observations=[0, 0, 1], actions=[1, 0, 1],
        ...     rewards=[1, 5, 2], next_observations=[1, 2, 2], terminated=[0, 1, 1],
        ...     truncated=[0, 0, 0], observation_space=Discrete(3), action_space=Discrete(2))
        >>> data.returns(gamma=0.5)
        array([2., 5.])
        """
        rows = validation.group_rows(episode)
        reward_range = validation.reward_range(reward_range)
        actions = validation.array_elements(rows, "actions", actions, action_space)
        terminated, truncated = validation.endings(rows, terminated, truncated)
        logged = behaviour.log_propensities(rows, propensities, log_propensities, action_space)
        table, logged = behaviour.distributions(
            rows, behaviour_probabilities, actions, action_space, logged
        )
        if (reference := reference_log_propensities) is not None:
            reference = validation.floats(rows, "reference_log_propensities", reference)
        limit = validation.horizon(rows, horizon)
        known = validation.rewards_known(rows, rewards_known, terminated, limit)
        return cls(
            offsets=rows.offsets,
            episode_ids=rows.ids,
            observations=validation.elements(rows, "observations", observations, observation_space),
            actions=actions,
            rewards=validation.rewards(rows, rewards, reward_range, known),
            next_observations=validation.elements(
                rows, "next_observations", next_observations, observation_space
            ),
            terminated=terminated,
            truncated=truncated,
            observation_space=observation_space,
            action_space=action_space,
            horizon=limit,
            horizon_declared=horizon is not None,
            log_propensities=logged,
            behaviour_probabilities=table,
            reference_log_propensities=behaviour.known(reference),
            masks=behaviour.masks(rows, masks, action_space),
            clusters=validation.clusters(rows, clusters),
            times=behaviour.known(validation.times(rows, times)),
            rewards_known=known,
            infos=validation.infos(rows, infos or {}),
            env_id=env_id,
            reward_range=reward_range,
        )

    @classmethod
    def concatenate(cls, logs: Iterable[Episodes]) -> Self:
        """The episodes of several logs of one env, whose behaviour policies may differ."""
        return cls(**_joined_fields(list(logs)))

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
        self.__dict__.update(state)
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


def percent(share: float) -> str:
    """A small share is not rounded to nothing."""
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def identity(data: Episodes) -> dict[str, Any]:
    values = {name: getattr(data, name) for name in IDENTITY}
    return values if data.horizon_declared else {**values, "horizon": None}


def difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """The first entry of `first` that `second` contradicts, in words."""
    if first.get("layout") and second["layout"]:
        ours, theirs = list(first["layout"].counters), list(second["layout"].counters)
        if set(ours) != set(theirs):
            return (
                f"columns with gaps are {ours}, not {theirs}, so read every table of the study "
                f"with gaps_in={sorted({*ours, *theirs})}"
            )
    differing = (key for key in first if first[key] != second[key])
    return next((f"{key} is {first[key]}, not {second[key]}" for key in differing), None)


def may_share_episodes(first: Layout | None, second: Layout | None) -> bool:
    """Whether an id that two tables share may be one episode, with some of its rows in each.

    It is not where both number all their episodes from the same step.
    """
    if first is None or second is None or first is second:
        return False
    have_ids = "episode" in first.names and "episode" in second.names
    return have_ids and (first.first_step is None or first.first_step != second.first_step)


def refuse_cut_episodes(ids: Array, earlier: Array) -> None:
    if len(shared := np.intersect1d(ids.astype(str), earlier.astype(str))):
        raise LogError(
            f"Episode {shared[0].item()!r} is in two tables ({len(shared):,} are), and joining "
            "them would count it as two short episodes. Split the table by episode, not by date or "
            "row. If these are different episodes, give them different ids, such as with "
            "episode=['site', 'patient']."
        )


def _joined_fields(logs: Sequence[Episodes]) -> dict[str, Any]:
    shared = _shared_identity(logs)
    _refuse_cut_tables(logs)
    lengths = np.concatenate([log.lengths for log in logs])
    if shared["horizon"] is not None and lengths.max() > shared["horizon"]:
        raise LogError(
            f"One log has horizon={shared['horizon']}, and another has an episode of "
            f"{lengths.max()} steps. Join only logs of one env with one time limit."
        )
    sizes = [log.n_steps for log in logs]
    keys = dict.fromkeys(key for log in logs for key in log.infos)
    ids = distinct_ids(np.concatenate([log.episode_ids for log in logs]))
    joined = {
        **shared,
        **{name: concatenate([getattr(log, name) for log in logs]) for name in REQUIRED},
        **{
            name: join_columns([getattr(log, name) for log in logs], sizes, filler)
            for name, filler in OPTIONAL.items()
        },
        "infos": {key: _joined_info(logs, key) for key in keys},
        "offsets": np.r_[0, np.cumsum(lengths)],
        "episode_ids": ids,
        "horizon": shared["horizon"] or max(log.horizon for log in logs),
        "horizon_declared": shared["horizon"] is not None,
        "reward_range": joined_range([log.reward_range for log in logs]),
        "final_observations_known": all(log.final_observations_known for log in logs),
    }
    if 0 < sum(log.clusters is None for log in logs) < len(logs):
        alone = np.repeat(np.char.add("episode ", ids.astype(str)), lengths)
        joined["clusters"] = np.where(joined["clusters"] == "", alone, joined["clusters"])
    return joined


def _refuse_cut_tables(logs: Sequence[Episodes]) -> None:
    """Only the logs with a repeated id are compared in pairs."""
    if logs[0].layout is None:
        return
    ids, counts = np.unique(np.concatenate([log.episode_ids for log in logs]), return_counts=True)
    repeated = ids[counts > 1]
    suspects = [log for log in logs if np.isin(log.episode_ids.astype(ids.dtype), repeated).any()]
    for first, second in combinations(suspects, 2):
        if may_share_episodes(first.layout, second.layout):
            refuse_cut_episodes(second.episode_ids, first.episode_ids)


def _shared_identity(logs: Sequence[Episodes]) -> dict[str, Any]:
    """A log that states no horizon or env id takes those of the others."""
    if not logs:
        raise LogError("There are no logs to join. Give at least one.")
    shared = identity(logs[0])
    for position, log in enumerate(logs[1:], start=1):
        own = identity(log)
        for key in ("horizon", "env_id"):
            shared[key], own[key] = shared[key] or own[key], own[key] or shared[key]
        if mismatch := difference(own, shared):
            raise LogError(
                f"Log {position} does not match those before it: its {mismatch}. Join only logs "
                "of one env; read tables with the same `categories`, `action_labels` and spaces."
            )
    return shared


def join_columns(parts: Sequence[Batch], sizes: Sequence[int], filler: Any) -> Batch:
    """One column from parts of these sizes. `filler` stands in for those that are None."""
    present = [part for part in parts if part is not None]
    if len(present) in (0, len(parts)):
        return concatenate(present) if present else None
    return np.concatenate(
        [
            np.full((size, *present[0].shape[1:]), filler) if part is None else part
            for part, size in zip(parts, sizes, strict=True)
        ]
    )


def _joined_info(logs: Sequence[Episodes], key: str) -> Batch:
    columns = [log.infos.get(key) for log in logs]
    if len({column.shape[1:] for column in columns if column is not None}) > 1:
        raise LogError(f"The logs hold infos[{key!r}] in different shapes. Rename it in one.")
    is_text = any(column is not None and column.dtype.kind == "U" for column in columns)
    return join_columns(columns, [log.n_steps for log in logs], "" if is_text else np.nan)


def joined_range(ranges: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    stated = [bounds for bounds in ranges if bounds is not None]
    if len(stated) < len(ranges):
        return None
    return min(low for low, _ in stated), max(high for _, high in stated)


def end_truncated[E: "Episodes"](data: E, at_horizon_too: bool = False) -> E:
    """Mark as terminated the episodes that were truncated short of the horizon.

    An episode that the env truncates is over, as in SB3's `evaluate_policy`.
    """
    last = data.offsets[1:] - 1
    rows = last[data.truncated[last] & (at_horizon_too | (data.lengths < data.horizon))]
    if not len(rows):
        return data
    terminated, truncated = data.terminated.copy(), data.truncated.copy()
    terminated[rows], truncated[rows] = True, False
    return replace(data, terminated=terminated, truncated=truncated)


def shows_time_limit(data: Episodes) -> bool:
    """Whether most truncations, and several, come at one step that no episode outlasts."""
    lengths = data.lengths[data.truncated[data.offsets[1:] - 1]]
    return bool(np.count_nonzero(lengths == data.lengths.max()) > max(len(lengths) / 2, 1))
