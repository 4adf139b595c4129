"""Open the log that a command names: one of our directories, or a table and its columns."""

from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import gymnasium as gym
import typer

import gym_ope
from gym_ope.cli.plumbing import json_object
from gym_ope.errors import LogError

LogPath: TypeAlias = Annotated[
    Path,
    typer.Argument(
        metavar="LOG", help="A log's directory, or a CSV, Parquet, xlsx or Stata table."
    ),
]
Text: TypeAlias = str | None
# Repeat the option, or join the names with commas.
Names: TypeAlias = list[str] | None


def _option(text: str, *flags: str, metavar: str | None = "COLUMN") -> Any:
    return typer.Option(*flags, help=f"Table: {text[0].lower()}{text[1:]}", metavar=metavar)


def _names(text: str) -> Any:
    return _option(text, metavar="NAME,...")


@dataclass(frozen=True)
class Table:
    """The keywords of `Dataset.from_table`. None is one that the user did not give."""

    episode: Annotated[Names, _names("The episode's id; '' if each row is a subject.")] = None
    step: Annotated[Text, _option("Step numbers or times; '' if rows are in order.")] = None
    observations: Annotated[Names, _names("The features.")] = None
    action: Annotated[Names, _names("The action.")] = None
    reward: Annotated[Text, _option("The reward.")] = None
    outcome: Annotated[Text, _option("One result for each episode; blank if lost.")] = None
    sum_rewards: Annotated[
        bool | None, _option("Add up a reward that repeats.", "--sum-rewards", metavar=None)
    ] = None
    cluster: Annotated[Names, _names("What episodes share, such as a hospital.")] = None
    propensity: Annotated[Text, _option("The logged action's probability; '' for none.")] = None
    log_propensity: Annotated[Text, _option("Its logarithm instead.")] = None
    behaviour_probabilities: Annotated[Names, _names("Each action's probability.")] = None
    masks: Annotated[Names, _names("Whether each action was allowed.")] = None
    next_observations: Annotated[Names, _names("The features after the step.")] = None
    terminated: Annotated[Text, _option("Or true or false, for every last row.")] = None
    truncated: Annotated[Text, _option("Whether the episode was cut off.")] = None
    final_observation_row: Annotated[
        bool | None,
        _option("Last rows hold only an observation.", "--final-observation-row", metavar=None),
    ] = None
    allow_gaps: Annotated[
        bool | None, _option("Take rows as consecutive steps.", "--allow-gaps", metavar=None)
    ] = None
    infos: Annotated[Names, _names("Further columns to score, or to split by.")] = None
    categorical: Annotated[Names, _names("Columns that hold labels.")] = None
    continuous: Annotated[Names, _names("Columns that hold measurements.")] = None
    gaps_in: Annotated[Names, _names("Count these features' gaps even if none.")] = None
    categories: Annotated[Text, _option("Each column's labels, in order.", metavar="JSON")] = None
    action_labels: Annotated[Names, _names("The actions, in the policy's order.")] = None
    env: Annotated[Text, _option("Use this env's spaces and time limit.", metavar="ID")] = None
    horizon: Annotated[int | None, _option("The time limit.", metavar="STEPS")] = None
    reward_range: Annotated[
        tuple[float, float] | None, _option("What one step can pay.", metavar="LOW HIGH")
    ] = None
    separator: Annotated[Text, _option("What lies between cells.", metavar="MARK")] = None
    decimal: Annotated[Text, _option("The decimal mark.", metavar="MARK")] = None
    encoding: Annotated[Text, _option("Such as cp1252.", metavar="NAME")] = None
    dayfirst: Annotated[
        bool | None, _option("The order in dates.", "--dayfirst/--monthfirst", metavar=None)
    ] = None
    date_format: Annotated[Text, _option("As for strptime.", metavar="FORMAT")] = None

    def open(self, path: Path) -> "gym_ope.Dataset":
        given = self._given
        if path.is_file():
            keywords = {key: _keyword(key, value) for key, value in given.items() if key != "env"}
            return gym_ope.Dataset.from_table(path, **(self._facts_of_env() | keywords))
        if given and path.exists():
            raise LogError(
                f"--{next(iter(given)).replace('_', '-')} is for tables, and {path} is a stored "
                "log, which describes itself. Leave the option out."
            )
        return gym_ope.load(path)

    def open_to_score(self, path: Path) -> tuple["gym_ope.Dataset | Path", "gym_ope.Dataset"]:
        """What to score, and some of its episodes. A large stored log stays on disk."""
        from gym_ope.data.pieces import plan_pieces

        if path.is_dir() and not self._given and (pieces := plan_pieces(path))[1:]:
            return path, pieces[0].read()[0]
        return (data := self.open(path)), data

    @property
    def _given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, [])}

    def _facts_of_env(self) -> dict[str, Any]:
        if self.env is None:
            return {}
        with closing(gym.make(self.env)) as env:
            return {
                "env_id": env.spec and env.spec.id,
                "horizon": env.spec and env.spec.max_episode_steps,
                "observation_space": env.observation_space,
                "action_space": env.action_space,
            }


def split(values: list[str]) -> list[str]:
    return [name.strip() for joined in values for name in joined.split(",")]


def _keyword(key: str, value: Any) -> Any:
    if value in ("", [""]):
        return None
    if isinstance(value, list):
        names = split(value)
        return names[0] if len(names) == 1 and key != "action_labels" else names
    if key == "terminated":
        return {"true": True, "false": False}.get(value.lower(), value)
    return json_object("--categories", value) if key == "categories" else value
