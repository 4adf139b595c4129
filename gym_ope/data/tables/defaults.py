"""Fill in the keywords that the user left out, from the table itself."""

from collections.abc import Mapping
from typing import Any

from gym_ope.data import header
from gym_ope.data.tables.cells import Table, name_key
from gym_ope.data.tables.options import TableOptions, as_list, keywords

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
    taken = {name_key(cells.name) for cells in features}
    usual: dict[str, Any] = {name: name for name in _SELF_NAMED}
    usual["next_observations"] = [f"next_{cells.name}" for cells in features]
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
