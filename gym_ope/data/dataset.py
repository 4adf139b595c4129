"""`Dataset`: the log, with every way to read one and to write one out.

The readers of tables and of Minari load pandas or Minari, so each is imported when it is used.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gym_ope.batches import Array
from gym_ope.data import storage
from gym_ope.data.episodes import Episodes, percent
from gym_ope.data.summary import describe_log
from gym_ope.errors import printable

if TYPE_CHECKING:
    import pandas as pd


type PathName = str | PathLike[str]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dataset(Episodes):
    """Episodes stored one row a step; episode i is rows `offsets[i]:offsets[i + 1]`.

    Build one with `from_arrays`, `from_dataframe`, `from_table` or `from_minari`, which check
    their input. `len` counts episodes, and indexing picks them.
    """

    @classmethod
    def from_dataframe(cls, frame: Any, **options: Any) -> Dataset:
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

        return cls._of(read_frame(frame, options))

    @classmethod
    def from_table(
        cls,
        path: PathName,
        *,
        separator: str | None = None,
        encoding: str = "utf-8-sig",
        **options: Any,
    ) -> Dataset:
        """Read a CSV, Parquet, xlsx or Stata file, with the keywords of `from_dataframe`."""
        from gym_ope.data.tables.files import read_file

        return cls._of(read_file(Path(path), separator, encoding, options))

    @classmethod
    def from_minari(
        cls,
        dataset_or_id: Any,
        *,
        horizon: int | None = None,
        propensity: str | None = None,
        log_propensity: str | None = None,
        allow_jpeg: bool = False,
    ) -> Dataset:
        """Read a `MinariDataset`, or the local one with this id. Nothing is downloaded.

        `propensity` or `log_propensity` names the info key that holds them, if not that word.
        Images that Minari stored as JPEG are not exact, and are refused unless you `allow_jpeg`.
        """
        from gym_ope.data.minari_io import read_minari

        named = {"propensities": propensity, "log_propensities": log_propensity}
        return cls._of(read_minari(dataset_or_id, horizon, named, allow_jpeg))

    @classmethod
    def _of(cls, episodes: Episodes) -> Dataset:
        return cls(**{entry.name: getattr(episodes, entry.name) for entry in fields(episodes)})

    def save(self, path: PathName) -> None:
        """Write a new log in the directory `path`. To add to one, use `LogWriter.append`."""
        storage.LogWriter(path).create(self)

    def to_dataframe(self) -> pd.DataFrame:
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
        parts = [
            f"{len(self):,} episodes"
            + (f" ({lost.sum():,} unfinished, {percent(lost.mean())})" if lost.any() else ""),
            f"{self.n_steps:,} steps",
            f"horizon {self.horizon}",
            "no propensities" if self.log_propensities is None else "with propensities",
        ]
        if self.clusters is not None:
            parts.append(f"{self.n_clusters:,} clusters")
        if filled:
            which = printable(*filled) if len(filled) == 1 else f"{len(filled)} columns"
            parts.append(f"{percent(sum(filled.values()) / len(filled))} of {which} filled")
        source = f"{printable(self.env_id)}: " if self.env_id else ""
        return f"Dataset({source}{', '.join(parts)})"

    def _repr_html_(self) -> str:
        from gym_ope.display.markup import summary_html

        return summary_html("Dataset", describe_log(self).items())


def load(path: PathName) -> Dataset:
    """Read the log in the directory `path`, checking every part. No stored code is ever run."""
    headers = storage.read_headers(path)
    groups = [group for part in headers for group in storage.read_part(part)]
    return join_groups(groups, horizon=storage.horizon_of(headers))


def load_parts(path: PathName) -> Iterator[Dataset]:
    """Read a log one part at a time, oldest first. Each has the whole log's horizon."""
    headers = storage.read_headers(path)
    horizon = storage.horizon_of(headers)
    for part in headers:
        yield join_groups(storage.read_part(part), horizon=horizon)


def join_groups(groups: list[Episodes], **shared: Any) -> Dataset:
    """Some row groups as one log, with these fields of the log that they came from."""
    data = Dataset._of(groups[0]) if len(groups) == 1 else Dataset.concatenate(groups)
    return replace(data, **shared)
