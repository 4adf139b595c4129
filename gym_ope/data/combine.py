"""Join the columns of several logs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import Array, concatenate
from gym_ope.data.rows import distinct_ids
from gym_ope.errors import LogError

if TYPE_CHECKING:
    from gym_ope.data.dataset import Dataset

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


def identity(data: "Dataset") -> dict[str, Any]:
    facts = {name: getattr(data, name) for name in IDENTITY}
    return facts if data.horizon_declared else {**facts, "horizon": None}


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


def joined_fields(logs: Sequence["Dataset"]) -> dict[str, Any]:
    shared = _shared_identity(logs)
    lengths = np.concatenate([log.lengths for log in logs])
    if shared["horizon"] is not None and lengths.max() > shared["horizon"]:
        raise LogError(
            f"One log has horizon={shared['horizon']}, and another has an episode of "
            f"{lengths.max()} steps. Join only logs of one env with one time limit."
        )
    keys = dict.fromkeys(key for log in logs for key in log.infos)
    ids = distinct_ids(np.concatenate([log.episode_ids for log in logs]))
    joined = {
        **shared,
        **{name: concatenate([getattr(log, name) for log in logs]) for name in REQUIRED},
        **{
            name: _filled(logs, [getattr(log, name) for log in logs], filler)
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


def _shared_identity(logs: Sequence["Dataset"]) -> dict[str, Any]:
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


def _filled(
    logs: Sequence["Dataset"], columns: Sequence[Array | None], filler: Any
) -> Array | None:
    shape = next((column.shape[1:] for column in columns if column is not None), None)
    if shape is None:
        return None
    return np.concatenate(
        [
            np.full((log.n_steps, *shape), filler) if column is None else column
            for log, column in zip(logs, columns, strict=True)
        ]
    )


def _joined_info(logs: Sequence["Dataset"], key: str) -> Array | None:
    columns = [log.infos.get(key) for log in logs]
    if len({column.shape[1:] for column in columns if column is not None}) > 1:
        raise LogError(f"The logs hold infos[{key!r}] in different shapes. Rename it in one.")
    is_text = any(column is not None and column.dtype.kind == "U" for column in columns)
    return _filled(logs, columns, "" if is_text else np.nan)


def joined_range(ranges: Sequence[tuple[float, float] | None]) -> tuple[float, float] | None:
    stated = [bounds for bounds in ranges if bounds is not None]
    if len(stated) < len(ranges):
        return None
    return min(low for low, _ in stated), max(high for _, high in stated)
