"""The keywords of `Dataset.from_dataframe` and `Dataset.from_table`, and their defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from gym_ope.batches import Space
from gym_ope.data import header
from gym_ope.data.tables.columns import Table, as_list, name_key
from gym_ope.errors import LogError

type Names = str | Sequence[str]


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
# Each of these keywords finds a column of its own name.
_SELF_NAMED = (
    "terminated",
    "truncated",
    "propensity",
    "log_propensity",
    "behaviour_probabilities",
    "reference_log_propensity",
    "reward_known",
)
_TYPE_KEYWORDS = ("categorical", "continuous", "categories")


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


def complete(
    given: Mapping[str, Any], table: Table, stored: Mapping[str, Any] | None
) -> TableOptions:
    """The user's keywords, then those that `to_dataframe` noted, then the usual column names."""
    chosen = keywords(given)
    for keyword in (*_TYPE_KEYWORDS, "gaps_in"):
        if names := as_list(chosen.get(keyword)):
            table.find(keyword, names)
    noted = {} if stored is None else _noted(chosen, table, header.interpret(stored))
    defaults = {**_usual({**noted, **chosen}, table), **noted}
    if "propensity" in chosen or "log_propensity" in chosen:
        defaults |= {"propensity": None, "log_propensity": None}
    elif defaults.get("propensity"):
        defaults["log_propensity"] = None
    if chosen.get("outcome") is not None:
        defaults |= {"reward": None, "reward_range": None}
    if chosen.get("episode", "") is None:
        defaults["step"] = None
    chosen["categories"] = {**defaults.get("categories", {}), **chosen.get("categories", {})}
    chosen["continuous"] = as_list(defaults.get("continuous")) + as_list(chosen.get("continuous"))
    return TableOptions(**defaults | chosen)


def _usual(known: Mapping[str, Any], table: Table) -> dict[str, Any]:
    """The columns with the usual names, unless they are observations."""
    if (episode := known.get("episode", TableOptions.episode)) is not None:
        table.find("episode", episode, ", or give episode=None if each row is a subject of its own")
    features = table.find("observations", known.get("observations", TableOptions.observations))
    taken = {name_key(column.name) for column in features}
    usual: dict[str, Any] = {name: name for name in _SELF_NAMED}
    usual["next_observations"] = [f"next_{column.name}" for column in features]
    if table.has("mask_0") and name_key("mask_0") not in taken:
        usual["masks"] = "mask"
    return {
        keyword: names
        for keyword, names in usual.items()
        if table.has(names) and taken.isdisjoint(map(name_key, as_list(names)))
    }


def _noted(chosen: Mapping[str, Any], table: Table, described: Mapping[str, Any]) -> dict[str, Any]:
    """A note holds only for columns that are still there and still put to the same use."""
    noted = {key: names for key, names in described["columns"].items() if table.has(names)}
    noted |= {key: described[key] for key in ("horizon", "reward_range", "env_id")}
    noted["infos"] = {key: names for key, names in described["infos"].items() if table.has(names)}
    columns = (
        (*described["layout"].observations, *described["layout"].actions)
        if described["layout"]
        else ()
    )
    noted["categories"] = {column.name: column.labels for column in columns if column.labels}
    noted["continuous"] = [column.name for column in columns if column.gaps_in]
    noted["sum_rewards"] = True

    def unchanged(key: str) -> bool:
        return key in noted and as_list(chosen.get(key, noted[key])) == noted[key]

    if not unchanged("observations"):
        noted.pop("next_observations", None)
    if chosen.keys().isdisjoint((*_TYPE_KEYWORDS, "action_labels")):
        for key, space in (("observations", "observation_space"), ("action", "action_space")):
            noted |= {space: described[space]} if unchanged(key) else {}
    return noted
