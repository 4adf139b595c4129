"""The commands' arguments and groups of options, and what each group opens or builds."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass
from inspect import isabstract, signature
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import gymnasium as gym
import typer

import gym_ope
from gym_ope.errors import LogError, PolicyError, blaming

if TYPE_CHECKING:
    from gym_ope.evaluators import Evaluator

# Typer finds no list inside an alias that a `type` statement makes.
LogPath = Annotated[
    Path,
    typer.Argument(
        metavar="LOG", help="A log's directory, or a CSV, Parquet, xlsx or Stata table."
    ),
]
Text = str | None
# Repeat the option, or join the names with commas.
Names = list[str] | None
_FORMS = (
    "An SB3 zip, RL Zoo run or d3rlpy file (loading runs their code), an ONNX or TorchScript file, "
    "a .npy table, module:function, the env's own @name, or @usual for the log's fitted behaviour."
)
USUAL = "@usual"
Source = Annotated[str, typer.Argument(metavar="POLICY", help=_FORMS)]
Gamma = Annotated[float, typer.Option(help="The discount, from 0 to 1.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
Jobs = Annotated[
    int | None, typer.Option("--jobs", "-j", help="Worker processes: one, or -1 for every core.")
]
Sources = Annotated[list[str], typer.Argument(metavar="POLICY...", help=_FORMS)]
Rule = Annotated[
    bool,
    typer.Option(
        "--rule", help="The function takes a DataFrame in the table's own names and labels."
    ),
]


def _table(text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=f"Table: {text[0].lower()}{text[1:]}", metavar=metavar)


def _column(text: str) -> Any:
    return _table(text, metavar="COLUMN")


def _names(text: str) -> Any:
    return _table(text, metavar="NAME,...")


@dataclass(frozen=True)
class LogOptions:
    """The keywords of `Dataset.from_table`. None is one that the user did not give."""

    episode: Annotated[Names, _names("The episode's id; '' if each row is a subject.")] = None
    step: Annotated[Text, _column("Step numbers or times; '' if rows are in order.")] = None
    observations: Annotated[Names, _names("The features.")] = None
    action: Annotated[Names, _names("The action.")] = None
    reward: Annotated[Text, _column("The reward.")] = None
    outcome: Annotated[Text, _column("One result for each episode; blank if lost.")] = None
    sum_rewards: Annotated[
        bool | None, _table("Add up a reward that repeats.", "--sum-rewards")
    ] = None
    cluster: Annotated[Names, _names("What episodes share, such as a hospital.")] = None
    propensity: Annotated[Text, _column("The logged action's probability; '' for none.")] = None
    log_propensity: Annotated[Text, _column("Its logarithm instead.")] = None
    behaviour_probabilities: Annotated[Names, _names("Each action's probability.")] = None
    masks: Annotated[Names, _names("Whether each action was allowed.")] = None
    next_observations: Annotated[Names, _names("The features after the step.")] = None
    terminated: Annotated[Text, _column("Or true or false, for every last row.")] = None
    truncated: Annotated[Text, _column("Whether the episode was cut off.")] = None
    final_observation_row: Annotated[
        bool | None,
        _table("Last rows hold only an observation.", "--final-observation-row"),
    ] = None
    allow_gaps: Annotated[
        bool | None, _table("Take rows as consecutive steps.", "--allow-gaps")
    ] = None
    infos: Annotated[Names, _names("Further columns to score, or to split by.")] = None
    categorical: Annotated[Names, _names("Columns that hold labels.")] = None
    continuous: Annotated[Names, _names("Columns that hold measurements.")] = None
    gaps_in: Annotated[Names, _names("Count these features' gaps even if none.")] = None
    categories: Annotated[Text, _table("Each column's labels, in order.", metavar="JSON")] = None
    action_labels: Annotated[Names, _names("The actions, in the policy's order.")] = None
    env: Annotated[Text, _table("Use this env's spaces and time limit.", metavar="ID")] = None
    horizon: Annotated[int | None, _table("The time limit.", metavar="STEPS")] = None
    reward_range: Annotated[
        tuple[float, float] | None, _table("What one step can pay.", metavar="LOW HIGH")
    ] = None
    separator: Annotated[Text, _table("What lies between cells.", metavar="MARK")] = None
    decimal: Annotated[Text, _table("The decimal mark.", metavar="MARK")] = None
    encoding: Annotated[Text, _table("Such as cp1252.", metavar="NAME")] = None
    dayfirst: Annotated[bool | None, _table("The order in dates.", "--dayfirst/--monthfirst")] = (
        None
    )
    date_format: Annotated[Text, _table("As for strptime.", metavar="FORMAT")] = None

    def open(self, path: Path) -> gym_ope.Dataset:
        given = self._given
        if path.is_file():
            keywords = {key: _keyword(key, value) for key, value in given.items() if key != "env"}
            return gym_ope.Dataset.from_table(path, **(self._env_keywords() | keywords))
        if given and path.exists():
            raise LogError(
                f"--{next(iter(given)).replace('_', '-')} is for tables, and {path} is a stored "
                "log, which describes itself. Leave the option out."
            )
        return gym_ope.load(path)

    def open_to_score(self, path: Path) -> tuple[gym_ope.Dataset | Path, gym_ope.Dataset]:
        """What to score, and some of its episodes. A large stored log stays on disk."""
        from gym_ope.data.pieces import plan_pieces

        if path.is_dir() and not self._given and (pieces := plan_pieces(path))[1:]:
            return path, pieces[0].read()[0]
        return (data := self.open(path)), data

    @property
    def _given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, [])}

    def _env_keywords(self) -> dict[str, Any]:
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


def _policy(text: str, *flags: str) -> Any:
    return typer.Option(*flags, help=f"Policy: {text[0].lower()}{text[1:]}")


@dataclass(frozen=True)
class PolicyOptions:
    """The options of `as_policy`."""

    deterministic: Annotated[bool, _policy("Take the greedy action.", "--deterministic")] = False
    epsilon: Annotated[float, _policy("Mix in this share of uniform actions.")] = 0.0
    noise: Annotated[float, _policy("Add Gaussian noise to Box actions.")] = 0.0
    batched: Annotated[bool, _policy("The function takes batches.", "--batched")] = False
    vec_normalize: Annotated[
        list[str] | None, _policy("A VecNormalize file, or none: once, or for each policy.")
    ] = None
    frame_stack: Annotated[int | None, _policy("How many frames the model reads.")] = None
    wrapped: Annotated[bool, _policy("The log has an RL Zoo run's wrappers.", "--wrapped")] = False
    outputs: Annotated[
        str | None, _policy("What it returns: logits, probabilities, values or actions.")
    ] = None
    modify: Annotated[bool, _policy("The function changes usual care's action.", "--modify")] = (
        False
    )

    def for_env(self, source: str, env: gym.Env[Any, Any]) -> gym_ope.Policy:
        if source.startswith("@"):
            return gym_ope.reference_policy(env, source[1:], **self._options([source])[0])
        return gym_ope.as_policy(source, env.action_space, **self._options([source])[0])

    def for_log(
        self, sources: list[str], data: gym_ope.Dataset, rule: bool, seed: int
    ) -> list[gym_ope.Policy]:
        from gym_ope.policies.convert import load_object
        from gym_ope.progress import track

        policies = []
        for source, options in zip(track(sources, "Loading"), self._options(sources), strict=True):
            with blaming(source):
                if source == USUAL or self.modify:
                    usual = gym_ope.behaviour_policy(data, seed=seed)
                    own = usual if source == USUAL else usual.modified(load_object(source))
                    policies.append(gym_ope.as_policy(own, **options))
                else:
                    policies.append(_for_log(source, data, rule, options))
        return policies

    def _options(self, sources: list[str]) -> list[dict[str, Any]]:
        paths: list[Any] = self.vec_normalize or [None]
        if len(paths) not in (1, len(sources)):
            raise PolicyError(
                f"--vec-normalize was given {len(paths)} times for {len(sources)} policies. "
                "Give it once for all of them, or once for each, in their order."
            )
        given = {key: value for key, value in vars(self).items() if value and key != "modify"}
        pairs = zip(sources, cycle(paths))
        return [given | {"vec_normalize": _statistics(*pair)} for pair in pairs]


def _statistics(source: str, path: str | None) -> Any:
    """For a saved model, "none" vouches that it needs none. Other policies never take any."""
    if path != "none":
        return path
    return False if source.endswith(".zip") or Path(source).is_dir() else None


def _for_log(
    source: str, data: gym_ope.Dataset, rule: bool, options: dict[str, Any]
) -> gym_ope.Policy:
    from gym_ope.policies.convert import load_object

    if source.startswith("@"):
        # Only a registered id: `gym.make` would import whatever module the log named.
        if data.env_id not in gym.registry:
            raise PolicyError("The log names no registered env. Give a file or module:function.")
        return gym_ope.reference_policy(gym.spec(data.env_id), source[1:], **options)
    loaded = load_object(source)
    if rule and callable(loaded):
        loaded = data.policy_from_rows(loaded)
    return gym_ope.as_policy(loaded, data.action_space, **options)


@dataclass(frozen=True)
class EvaluatorOptions:
    """The options that `evaluate` and `compare` share."""

    evaluator: Annotated[str, typer.Option(help="Such as PDIS, DR, SCOPE or FQE.")] = "Auto"
    weighted: Annotated[bool, typer.Option("--weighted", help="Its self-normalised form.")] = False
    effort: Annotated[float, typer.Option(help="A factor on how long networks train.")] = 1.0
    device: Annotated[str, typer.Option(help="Where networks run, such as cuda.")] = "cpu"
    simulator: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="An imperfect model to correct.")
    ] = None
    exogenous: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Columns that actions cannot move.")
    ] = None
    history: Annotated[int, typer.Option(help="The fewest past steps to remember.")] = 0
    reward_function: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="A step's reward, if known.")
    ] = None
    termination_function: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Whether a step ends the episode.")
    ] = None
    action_features: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="A row for each action, its label first."),
    ] = None
    learner: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A scikit-learn estimator to fit with."),
    ] = None
    cache: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keeps the fitted model for the next run.")
    ] = None
    gamma: Gamma = 1.0
    seed: Seed = 0
    jobs: Jobs = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"gamma": self.gamma, "seed": self.seed, "n_jobs": self.jobs}

    def build(self) -> Evaluator[Any]:
        kinds = {kind.__name__.lower(): kind for kind in evaluator_classes()}
        if (kind := kinds.get(self.evaluator.lower())) is None:
            names = ", ".join(kind.__name__ for kind in kinds.values())
            raise ValueError(f"There is no evaluator {self.evaluator!r}. Choose from {names}.")
        options: dict[str, Any] = {"weighted": True} if self.weighted else {}
        if not options.keys() <= signature(kind).parameters.keys():
            raise ValueError(f"{kind.__name__} has no weighted form. Leave out --weighted.")
        if own := self._of_auto():
            if "effort" not in signature(kind).parameters:
                option = next(iter(own)).replace("_", "-")
                raise ValueError(
                    f"--{option} is among those that belong to Auto. Leave out --evaluator."
                )
            options |= own
        return kind(**options)

    def _of_auto(self) -> dict[str, Any]:
        from gym_ope.policies.convert import load_object

        given: dict[str, Any] = {}
        if (self.effort, self.device) != (1, "cpu"):
            given |= {"effort": self.effort, "device": self.device}
        if self.cache:
            given["cache"] = self.cache
        if self.history:
            given["history"] = self.history
        for name in ("simulator", "reward_function", "termination_function"):
            if source := getattr(self, name):
                given[name] = load_object(source)
        if self.exogenous:
            given["exogenous"] = [int(x) if x.isdecimal() else x for x in split(self.exogenous)]
        if self.action_features:
            from gym_ope.data.tables.files import read_labelled

            given["action_features"] = read_labelled(self.action_features)
        if self.learner:
            learner = load_object(self.learner)
            given["learner"] = learner() if isinstance(learner, type) else learner
        return given


@dataclass(frozen=True)
class QuestionOptions:
    """What is asked of the log, besides the value of its reward."""

    score: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Score this column in place of the reward.")
    ] = None
    average: Annotated[bool, typer.Option("--average", help="The long-run reward a step.")] = False
    by: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Split by how episodes start.")
    ] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return {"reward": self.score, "average": self.average}

    def add_segments(self, result: Any, texts: list[str], fields: dict[str, Any]) -> None:
        if self.by:
            segments = result.by(split(self.by))
            texts.append(str(segments))
            fields["segments"] = segments.records()


def evaluator_classes() -> list[type[Evaluator[Any]]]:
    from gym_ope import evaluators

    exported = (getattr(evaluators, name) for name in evaluators.__all__)
    return [
        kind
        for kind in exported
        if isinstance(kind, type) and issubclass(kind, evaluators.Evaluator)
        if not isabstract(kind)
    ]


def json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"""{option} {text} is not a JSON object. Write it as '{{"key": ...}}'.""")
    return value
