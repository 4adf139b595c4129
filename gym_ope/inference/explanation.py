"""A policy's gain on the behaviour, divided among the logged decisions."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gym_ope.batches import Array
from gym_ope.errors import printable
from gym_ope.inference.comparison import aligned
from gym_ope.inference.constants import SHARED_ERROR
from gym_ope.inference.estimate import Estimate, rounded
from gym_ope.inference.evidence import Evidence
from gym_ope.inference.joint import Difference, simultaneous_level

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation:
    """Where a policy differs from the behaviour, and where its `gain` arises.

    In `steps`, `actions` and `regions` the column "gain" adds up to the whole. "low" and "high"
    are 95% intervals that hold for all of a table's rows at once. "decisions" is a row's share of
    the logged decisions, and "differs" the share of those that the policy would change.

    Attributes:
        differences: Regions by how often the two differ, with the action that each takes most.
        actions: By the policy's action. "logged" is how often the behaviour takes that one.
        episodes: Those that the gain leans on most, with the gain without each. It holds their
            ids, so it is not printed with the rest.
    """

    name: Any
    gain: Difference
    differences: pd.DataFrame
    steps: pd.DataFrame
    actions: pd.DataFrame
    regions: pd.DataFrame
    episodes: pd.DataFrame

    def tables(self, *, identifiable: bool = False) -> dict[str, list[list[str]]]:
        """Each table as rows of text, under its headings, by its title.

        `identifiable` adds that of `episodes`, with their ids and returns.
        """
        tables = {
            "Where it acts differently": self.differences,
            "The gain by region": self.regions,
            "The gain by its action": self.actions,
            "The gain by step": self.steps,
            **({"The episodes that it leans on most": self.episodes} if identifiable else {}),
        }
        return {title: as_text(table) for title, table in tables.items() if len(table)}

    def text(self, *, identifiable: bool = False) -> str:
        tables = self.tables(identifiable=identifiable)
        title = f"{printable(self.name)} gains {self.gain!r} on the behaviour ({self.gain.verdict})"
        return "\n\n".join([title, *(f"{k}\n{aligned(v)}" for k, v in tables.items())])

    def __repr__(self) -> str:
        return self.text()


def as_text(frame: pd.DataFrame) -> list[list[str]]:
    table = frame.reset_index()
    rows = [list(table.columns), *table.itertuples(index=False)]
    return [[rounded(x, 3) if isinstance(x, float) else str(x) for x in row] for row in rows]


def divided(gain: Evidence, scores: Array, changes: Array) -> list[Difference]:
    """Parts of a gain, from (parts, episodes) `scores` whose means should add up to it.

    What they leave of the gain, and its doubts and bounds, go to the parts in proportion to
    their sizes and to the `changes` of action in them.
    """
    means, count = scores.mean(axis=1), scores.shape[1]
    errors, left = scores - means[:, None], gain.value - means.sum()
    sizes = [x / x.sum() if x.any() else x + 1 / len(x) for x in (np.abs(means), changes)]
    if len(gain.influence) != count:  # The policies act alike.
        gain = replace(gain, influence=np.zeros(count))
    parts, level = [], simultaneous_level(0.95, len(means))
    for mean, own, share in zip(means, errors, np.mean(sizes, axis=0), strict=True):
        part = gain.times(share).plus(mean - share * means.sum(), own - share * errors.sum(axis=0))
        doubts = {"left": np.array([share * left]), "values": np.array([SHARED_ERROR / 4 * mean])}
        part = replace(part, limits=gain.limits)
        doubtful = part.adding(doubts=doubts if len(means) > 1 else {})
        parts.append(Difference.of(Estimate.of(doubtful), level))
    return parts
