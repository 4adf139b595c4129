"""The keywords of `Dataset.from_dataframe` and `Dataset.from_table`, and the size limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from gym_ope.batches import Space
from gym_ope.errors import LogError

Names: TypeAlias = str | Sequence[str]

MAX_ROWS = 50_000_000
MAX_COLUMNS = 10_000
MAX_FILE_BYTES = 4 * 2**30
MAX_ACTIONS = 10_000
MAX_ID_LENGTH = 200

_OTHER_NUMBER = {
    "observation": "observations",
    "next_observation": "next_observations",
    "actions": "action",
    "rewards": "reward",
    "propensities": "propensity",
    "log_propensities": "log_propensity",
    "mask": "masks",
    "clusters": "cluster",
    "times": "time",
    "rewards_known": "reward_known",
}


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Which columns hold what. A name also stands for the columns `name_0`, `name_1`, ..."""

    # None: each row is an episode of its own.
    episode: Names | None = "episode"
    # Step numbers or timestamps. None: each episode's rows are already in order.
    step: str | None = "step"
    observations: Names = "observation"
    action: Names = "action"
    reward: str | None = "reward"
    # One result for each episode, on its last row or on all. Blank where it was lost.
    outcome: str | None = None
    # Confirms that a reward which never changes within an episode is earned at every step.
    sum_rewards: bool = False
    reward_known: str | None = None
    cluster: Names | None = None
    # Seconds since 1970, where `step` holds no dates.
    time: str | None = None
    # None: the following row's observation.
    next_observations: Names | None = None
    # A column, or whether every episode's last row is terminal.
    terminated: str | bool | None = None
    truncated: str | None = None
    # Each episode's last row holds only its final observation.
    final_observation_row: bool = False
    propensity: str | None = None
    log_propensity: str | None = None
    behaviour_probabilities: Names | None = None
    reference_log_propensity: str | None = None
    masks: Names | None = None
    # Columns to keep in `Dataset.infos`, or a dict from keys to columns.
    infos: Names | Mapping[str, Names] = ()

    categorical: Names = ()
    continuous: Names = ()
    # Observations whose gaps are counted even if this table has none.
    gaps_in: Names = ()
    # Each column's labels in the order in which to number them.
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    action_labels: Sequence[Any] | None = None
    observation_space: Space | None = None
    action_space: Space | None = None
    horizon: int | None = None
    reward_range: tuple[float, float] | None = None
    env_id: str | None = None

    allow_gaps: bool = False
    decimal: str | None = None
    dayfirst: bool | None = None
    date_format: str | None = None


def keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the keywords' names. Those of `from_arrays` work too."""
    known = [option.name for option in fields(TableOptions)]
    options = {_OTHER_NUMBER.get(key, key): value for key, value in given.items()}
    if unknown := [key for key in options if key not in known]:
        raise TypeError(f"There is no keyword {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if len(options) < len(given):
        raise TypeError("A keyword was given in both the singular and the plural. Keep one.")
    if options.get("decimal") not in (None, ".", ","):
        raise LogError(f"decimal={options['decimal']!r} is not a decimal mark. Give '.' or ','.")
    return options


def as_list(names: Any) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in ([names] if isinstance(names, str | int) else names)]


def require_size(n_rows: int, n_columns: int) -> None:
    if n_rows > MAX_ROWS:
        raise LogError(
            f"The table has more than {MAX_ROWS:,} rows. Split it by episode, and add each piece "
            "to one log with gym_ope.data.LogWriter(path).append(data)."
        )
    if n_columns > MAX_COLUMNS:
        raise LogError(
            f"The table has {n_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Leave out "
            "unused ones. For images, use Dataset.from_arrays and Dataset.save."
        )
