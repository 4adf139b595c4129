"""Several estimates from one log: their order, their differences and who may be best."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gym_ope.batches import Array
from gym_ope.errors import printable
from gym_ope.inference.confounding import e_value
from gym_ope.inference.estimate import Estimate, readable, required
from gym_ope.inference.evidence import Evidence
from gym_ope.inference.joint import Difference, Joint, simultaneous_level
from gym_ope.inference.report import write_report
from gym_ope.inference.uncertainty import Pair

if TYPE_CHECKING:
    import pandas as pd

    from gym_ope.inference.explanation import Explanation
    from gym_ope.inference.segments import ComparedSegments

BEHAVIOUR = "(behaviour)"


class _Log(Protocol):
    @property
    def episode_returns(self) -> Array: ...

    @property
    def has_propensities(self) -> bool: ...


class Origin(Protocol):
    """The run of `compare` behind a comparison. It holds the log and the policies."""

    @property
    def log(self) -> _Log: ...

    @property
    def streamed(self) -> Any:
        """The path of a log that was read in pieces, and otherwise None."""

    @property
    def is_average(self) -> bool: ...

    def explain(self, comparison: Comparison, name: Hashable) -> Explanation: ...

    def exhibits(
        self, comparison: Comparison, leader: Hashable, identifiable: bool
    ) -> dict[str, Any]:
        """The sections of the report that need the log, by their names in its template."""


class Comparison(Mapping[Any, Estimate]):
    """Each policy's `Estimate` by name, best first.

    The policy that made the log is `behaviour`, and has the name "(behaviour)". It is a row of
    the printed table and of `to_dataframe`, but no candidate for `best`. `metrics` holds a
    `Comparison` for each further outcome that `compare` was asked for.

    >>> from gym_ope.inference import Uncertainty
    >>> def near(value):
    ...     return Estimate(value=value, uncertainties=(Uncertainty(value, 0.1),))
    >>> comparison = Comparison({"old": near(1.0), "new": near(2.0)}, behaviour=near(1.5))
    >>> comparison.ranking, comparison.difference("new", "old").value
    (['new', 'old'], 1.0)
    """

    HEADINGS = (
        "name",
        "value",
        "95% interval",
        "gain on behaviour",
        "P(best)",
        "verdict",
        "policy",
    )

    def __init__(
        self, estimates: Mapping[Any, Estimate], behaviour: Estimate, run: Origin | None = None
    ) -> None:
        self.behaviour, self.run = behaviour, run
        self.metrics: dict[str, Comparison] = {}
        everyone = {**estimates, BEHAVIOUR: behaviour}
        self._estimates = dict(sorted(everyone.items(), key=lambda item: -item[1].value))
        self._places = {name: place for place, name in enumerate(self._estimates)}
        self._joint = Joint(list(self._estimates.values()))

    def __getitem__(self, name: Hashable) -> Estimate:
        return self._joint.estimates[self._place(name)]

    def __iter__(self) -> Iterator[Any]:
        return (name for name in self._estimates if name != BEHAVIOUR)

    def __len__(self) -> int:
        return len(self._estimates) - 1

    @property
    def ranking(self) -> list[Any]:
        """The policies' names, by falling estimate."""
        return list(self)

    @property
    def best(self) -> Any:
        """The name with the highest estimate that the log supports; None if it supports none.

        `contenders` says whether the log settles it.
        """
        return next(iter(self._supported), None)

    @property
    def contenders(self) -> list[Any]:
        """The policies that no other beats at 95%. The truly best one is among them."""
        return [
            name
            for place, name in enumerate(self)
            if not any(self._beats(other, name) for other in self.ranking[:place])
        ]

    @property
    def conclusion(self) -> str:
        """The answer, in words."""
        if (best := self.best) is None:
            pairs = combinations(self._estimates, 2)
            settled = (f" Still, {a} beats {b}." for a, b in pairs if self._beats(a, b))
            return f"No answer: the log does not support any policy's estimate.{next(settled, '')}"
        side = "may not differ from"
        if self._beats(best, BEHAVIOUR) or self._beats(BEHAVIOUR, best):
            side = "beats" if self.difference(best).value > 0 else "is worse than"
        others = [
            f"{name}{'' if name in self._supported else ' (unsupported)'}"
            for name in self.contenders
            if name != best
        ]
        rivals = ", ".join(others)
        if len(others) > 1 and len(rivals) > 60:
            rivals = f"{len(others)} other policies"
        doubt = f" The log does not separate it from {rivals}." if rivals else ""
        title = "Best" if len(self._supported) == len(self) else "Best that the log supports"
        return f"{title}: {best}, which {side} the behaviour.{doubt}"

    @cached_property
    def probability_best(self) -> dict[Any, float]:
        """Each policy's chance of being the best of those that the log supports, given the
        intervals and no prior. An unsupported policy has 0."""
        places = [self._place(name) for name in self._supported]
        chances = self._joint.chance_of_greatest(places).tolist() if places else []
        return dict.fromkeys(self, 0.0) | dict(zip(self._supported, chances, strict=True))

    def difference(
        self,
        name: Hashable,
        other: Hashable = BEHAVIOUR,
        *,
        level: float = 0.95,
        simultaneous: bool = True,
    ) -> Difference:
        """The value of `name` less that of `other`, in which their shared error cancels.

        A `simultaneous` interval holds for all pairs at once, so the pair may be picked after
        seeing the ranking.
        """
        n_pairs = len(self) * (len(self) + 1) // 2 if simultaneous else 1
        level = simultaneous_level(level, n_pairs)
        return self._joint.difference(self._place(name), self._place(other), level)

    def simultaneous_intervals(self, level: float = 0.95) -> dict[Any, Pair]:
        """Intervals that hold every policy's value at once with probability `level`."""
        level = simultaneous_level(level, len(self))
        return {name: estimate.confidence_interval(level) for name, estimate in self.items()}

    def by(self, segment: Any) -> ComparedSegments:
        """A `Comparison` for each segment, which is given as in `Estimate.by`."""
        segments: ComparedSegments = required(self.behaviour.starts).split(self, segment)
        return segments

    def explain(self, name: Hashable) -> Explanation:
        """Where a policy acts differently from the behaviour, and where its gain arises.

        The gain is `E[sum_t gamma^t (V(s_t) - Q(s_t, a_t))]` over the logged episodes, with the
        policy's own V and Q. Each logged decision has its term, which Bellman residuals correct.

        >>> import gym_ope
        >>> def safe(epsilon):
        ...     return gym_ope.reference_policy("SparseGrid-v0", "safe", epsilon=epsilon)
        >>> data = gym_ope.collect("SparseGrid-v0", safe(0.5), 500, seed=0)
        >>> comparison = gym_ope.compare(data, {"careful": safe(0.1)}, gamma=0.98)
        >>> parts = comparison.explain("careful").steps["gain"]
        >>> round(float(parts.sum()) / comparison.difference("careful").value, 6)
        1.0
        """
        self._place(name)
        if self.run is None or self.run.streamed is not None or name == BEHAVIOUR:
            raise ValueError(
                "Only a policy whose comparison still holds its log can be explained: not the "
                "behaviour, a pickle, a segment or a log that was read in pieces. Load the log "
                "and compare again."
            )
        return self.run.explain(self, name)

    def gain_evidence(self, name: Hashable, other: Hashable = BEHAVIOUR) -> Evidence:
        return self._joint.gap(self._place(name), self._place(other))

    def e_value(self, name: Hashable, other: Hashable = BEHAVIOUR) -> float:
        """How strong a hidden factor must be for the difference's interval to reach 0.

        It is the risk ratio by which that factor would have to raise the chances of both the
        action and the outcome, and is 1 where the difference is not settled.
        """
        if self.run is None:
            raise ValueError("This comparison no longer holds its log. Compare again.")
        low, high = self.difference(name, other).interval
        nearest = max(low, 0.0) + min(high, 0.0)
        return e_value(self[other].value, nearest, self.run.log.episode_returns)

    def records(self) -> list[dict[str, Any]]:
        """The rows of `to_dataframe`, as dicts of plain values."""
        return [self._record(name, estimate) for name, estimate in self._estimates.items()]

    def to_dataframe(self) -> pd.DataFrame:
        """A row for each policy and for the behaviour, best first, indexed by name.

        `gain` is the difference from the behaviour, with its simultaneous 95% interval.
        """
        import pandas as pd

        return pd.DataFrame(self.records()).set_index("name")

    def with_behaviour(self) -> dict[Any, Estimate]:
        """Each policy's estimate and the behaviour's, best first."""
        return dict(self._estimates)

    def cells(self) -> list[tuple[str, ...]]:
        """The rows of the printed table, as text under `HEADINGS`."""
        return [self._cells(name) for name in self._estimates]

    def gain_cells(self) -> list[tuple[str, ...]]:
        """The same under its headings, for a metric, of which more need not be better."""
        return [(*row[:4], row[5]) for row in (self.HEADINGS, *self.cells())]

    def reasons(self, *, every: bool = True) -> dict[str, str]:
        """Each reason for doubt once, or only the worst ones, with the names that it concerns."""
        names: dict[str, list[str]] = {}
        for name, estimate in self._estimates.items():
            for reason in estimate.warnings[: None if every else 1]:
                names.setdefault(reason, []).append(str(name))
        return {reason: ", ".join(sharing) for reason, sharing in names.items()}

    def report(
        self,
        path: str | PathLike[str],
        notes: Mapping[str, Any] | None = None,
        *,
        by: Any = None,
        identifiable: bool = False,
    ) -> Path:
        """Write one self-contained web page: the answer, its evidence and how to repeat it.

        `notes` are further rows for the page's table of settings, and `by` adds the gains
        in those segments. The plots ask the policies for their actions again, so write the
        report before training a model further.

        The page shows no id, no single episode and no group of fewer than 11, unless it may be
        `identifiable`.
        """
        return write_report(self, path, notes or {}, by, identifiable)

    def __repr__(self) -> str:
        table = aligned([self.HEADINGS, *self.cells()])
        doubts = (f"  {names}: {reason}" for reason, names in self.reasons(every=False).items())
        tables = (
            f"\n{printable(name)}\n{aligned(each.gain_cells())}"
            for name, each in self.metrics.items()
        )
        return "\n".join([table, *map(printable, [self.conclusion, *doubts]), *tables])

    def _repr_html_(self) -> str:
        from gym_ope.display.markup import render

        return render("comparison", comparison=self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the log and the policies."""
        return {**vars(self), "run": None}

    @property
    def _supported(self) -> list[Any]:
        return [name for name, estimate in self.items() if estimate.verdict != "unsupported"]

    def _beats(self, name: Hashable, other: Hashable) -> bool:
        gap = self.difference(name, other)
        return gap.interval[0] > 0 and gap.verdict != "unsupported"

    def _place(self, name: Hashable) -> int:
        if name not in self._places:
            raise KeyError(f"No policy is named {name!r}. Choose from {list(self._places)}.")
        return self._places[name]

    def _record(self, name: Hashable, estimate: Estimate) -> dict[str, Any]:
        (low, high), gain = estimate.interval, self.difference(name)
        return {
            "name": name,
            "value": estimate.value,
            "low": low,
            "high": high,
            "standard_error": estimate.standard_error,
            "gain": gain.value,
            "gain_low": gain.interval[0],
            "gain_high": gain.interval[1],
            "gain_verdict": gain.verdict,
            "probability_best": self.probability_best.get(name),
            "verdict": estimate.verdict,
            "reason": estimate.reason,
            "evaluator": estimate.evaluator,
            "policy": estimate.policy,
        }

    def _cells(self, name: Hashable) -> tuple[str, ...]:
        estimate, gain, chance = self[name], "", ""
        value, low, high = readable(estimate.value, *estimate.interval)
        if name != BEHAVIOUR:
            gain = repr(self.difference(name))
        if name in self._supported:
            chance = f"{self.probability_best[name]:.0%}"
        return str(name), value, f"[{low}, {high}]", gain, chance, estimate.verdict, estimate.policy


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of text as a table. Nothing in them is cut short or read as markup."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
