"""`Dataset`: the log, with every way to make one and to write one out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

from gym_ope.batches import Array, Batch, Space
from gym_ope.data import behaviour, validation
from gym_ope.data.combine import joined_fields
from gym_ope.data.episodes import Episodes
from gym_ope.data.rows import group_rows
from gym_ope.errors import printable

if TYPE_CHECKING:
    import pandas as pd

PathName: TypeAlias = str | PathLike[str]


def percent(share: float) -> str:
    """A small share is not rounded to nothing."""
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dataset(Episodes):
    """Episodes stored one row a step; episode i is rows `offsets[i]:offsets[i + 1]`.

    Build one with `from_arrays`, `from_dataframe`, `from_table` or `from_minari`, which check
    their input. `len` counts episodes, and indexing picks them.
    """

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
    ) -> "Dataset":
        """Check and copy columns with one row for each step; raise `LogError` for a bad value.

        Episodes may be interleaved, but each one's steps must be in order. `propensities` are
        the behaviour policy's probabilities (densities for a Box) of the logged actions.

        >>> from gymnasium.spaces import Discrete
        >>> data = Dataset.from_arrays(
        ...     episode=["a", "b", "a"], observations=[0, 0, 1], actions=[1, 0, 1],
        ...     rewards=[1, 5, 2], next_observations=[1, 2, 2], terminated=[0, 1, 1],
        ...     truncated=[0, 0, 0], observation_space=Discrete(3), action_space=Discrete(2))
        >>> data.returns(gamma=0.5)
        array([2., 5.])
        """
        rows = group_rows(episode)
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
    def from_dataframe(cls, frame: Any, **options: Any) -> "Dataset":
        """Read a pandas, Polars, Arrow or DuckDB table with one row for each step.

        The keywords name its columns. The main ones are `episode`, `step`, `observations`,
        `action`, `reward` or `outcome`, `cluster`, `propensity` and `terminated`; docs/tables.md
        lists them all. A missing measurement is carried forward within its episode.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"patient": ["007", "007", "7"], "step": [1, 0, 0],
        ...     "fever": ["no", "yes", "yes"], "drug": ["none", "A", "B"], "reward": [1, 0, 0]})
        >>> data = Dataset.from_dataframe(
        ...     frame, episode="patient", observations=["fever"], action="drug")
        >>> data.episode_ids.tolist(), data.action_space
        (['007', '7'], Discrete(3))
        """
        from gym_ope.data.tables.reading import read_frame

        return read_frame(frame, options)

    @classmethod
    def from_table(
        cls,
        path: PathName,
        *,
        separator: str | None = None,
        encoding: str = "utf-8-sig",
        **options: Any,
    ) -> "Dataset":
        """Read a CSV, Parquet, xlsx or Stata file, with the keywords of `from_dataframe`."""
        from gym_ope.data.tables.files import read_file

        return read_file(path, separator, encoding, options)

    @classmethod
    def from_minari(
        cls,
        dataset_or_id: Any,
        *,
        horizon: int | None = None,
        propensity: str | None = None,
        log_propensity: str | None = None,
    ) -> "Dataset":
        """Read a `MinariDataset`, or the local one with this id. Nothing is downloaded.

        `propensity` or `log_propensity` names the info key that holds them, if not that word.
        """
        from gym_ope.data.minari_io import read_minari

        named = {"propensities": propensity, "log_propensities": log_propensity}
        return read_minari(dataset_or_id, horizon, named)

    @classmethod
    def concatenate(cls, logs: Iterable["Dataset"]) -> "Dataset":
        """The episodes of several logs of one env, whose behaviour policies may differ."""
        return cls(**joined_fields(list(logs)))

    def save(self, path: PathName) -> None:
        """Write a new log in the directory `path`. To add to one, use `LogWriter.append`."""
        from gym_ope.data.storage import LogWriter

        LogWriter(path).create(self)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row for each step, which `from_dataframe` reads back with no keywords."""
        from gym_ope.data.tables.writing import to_frame

        return to_frame(self)

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write a new local Minari dataset, and return it. `metadata` is passed to Minari."""
        from gym_ope.data.minari_io import write_minari

        return write_minari(self, dataset_id, metadata)

    def policy_from_rows(self, rule: Callable[..., Any]) -> Callable[..., Array]:
        """A policy from a rule written in the table's own column names and labels.

        `rule` takes a DataFrame of observations (and `step`, if it names that parameter). It
        returns an action for each row, or a dict from each action column to its values, or a
        dict from actions to their probabilities. A DataFrame may stand in for either dict.
        The result takes one observation or a batch.

        >>> import pandas as pd
        >>> frame = pd.DataFrame({"episode": [1, 2], "step": 0, "fever": ["no", "yes"],
        ...     "action": ["wait", "treat"], "reward": [1, 0]})
        >>> data = Dataset.from_dataframe(frame, observations="fever")
        >>> data.policy_from_rows(lambda rows: {"treat": 0.9, "wait": 0.1})(data.observations[0])
        array([0.9, 0.1])
        """
        from gym_ope.data.tables.rules import policy_from_rows

        return policy_from_rows(self, rule)

    def __repr__(self) -> str:
        lost, filled = ~self.finished, self.filled
        facts = [
            f"{len(self):,} episodes"
            + (f" ({lost.sum():,} unfinished, {percent(lost.mean())})" if lost.any() else ""),
            f"{self.n_steps:,} steps",
            f"horizon {self.horizon}",
            "no propensities" if self.log_propensities is None else "with propensities",
        ]
        if self.clusters is not None:
            facts.append(f"{self.n_clusters:,} clusters")
        if filled:
            which = printable(*filled) if len(filled) == 1 else f"{len(filled)} columns"
            facts.append(f"{percent(sum(filled.values()) / len(filled))} of {which} filled")
        source = f"{printable(self.env_id)}: " if self.env_id else ""
        return f"Dataset({source}{', '.join(facts)})"

    def _repr_html_(self) -> str:
        from gym_ope.reporting.markup import dataset_html

        return dataset_html(self)
