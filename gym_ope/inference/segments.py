"""Results for the segments of a log, from the evidence of the whole."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from math import comb, inf, sqrt
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import stdtrit

from gym_ope.batches import Array
from gym_ope.display.privacy import shareable_rows
from gym_ope.inference.comparison import BEHAVIOUR, Comparison, aligned
from gym_ope.inference.conclusion import effective_clusters, width_of
from gym_ope.inference.constants import ENOUGH_EPISODES, SURPRISING
from gym_ope.inference.estimate import Estimate, readable, rounded
from gym_ope.inference.evidence import (
    EXPLAINED,
    MODELLED,
    OUTSIDE,
    SHORTFALL,
    Bound,
    Concern,
    Evidence,
    deviations,
    difference,
)
from gym_ope.inference.joint import Difference, simultaneous_level
from gym_ope.inference.uncertainty import Pair, error_of_mean, shift_across

if TYPE_CHECKING:
    import pandas as pd


def of_segment(evidence: Evidence, members: Array, label: Hashable) -> Evidence:
    """The value moves by how far the `members`' mean score is from everyone's.

    A bound whose place is unknown may lie wholly in this segment.
    """
    count, known = len(members), evidence.by_episode
    if len(evidence.influence) != count:
        raise ValueError(
            "This estimate has no score for each episode, so it cannot be split. Use an "
            "evaluator that scores them all, such as the default."
        )
    share = float(members.mean())
    scores = evidence.influence + known.get(EXPLAINED, 0.0)
    own = float(scores[members].mean())
    influence = np.where(members, scores - own, 0.0) / share
    shift, doubts = own - float(scores.mean()), dict(evidence.doubts)
    if MODELLED in known:  # As for the whole, a correction counts as far as it stands out.
        corrections = scores - known[MODELLED]
        bias = float(corrections[members].mean() - corrections.mean())
        noise = error_of_mean(corrections[members]) * sqrt(1 - share)
        left = bias * min((noise / bias) ** 2, 1.0) if bias and noise < inf else bias
        shift, doubts["segment"] = shift - left, np.array([left / 2])

    bounds = {}
    for name, bound in evidence.bounds.items():
        places = known.get(name, members)
        factor = places[members].mean() / places.mean() if places.any() else 1.0
        bounds[name] = bound.times(min(factor, 1 / bound.mass) if bound.mass else 1.0)
    if SHORTFALL in known:
        gap, spread = known[SHORTFALL][members].mean(), known[SHORTFALL].std()
        lack = float(np.clip(2 * (gap - SURPRISING * spread / sqrt(share * count)), 0, max(gap, 0)))
        if lack > bounds.get(OUTSIDE, Bound(0, 0)).mass:
            bounds[OUTSIDE] = Bound(*shift_across(evidence.limits, lack), lack)

    # Under this segment's name, errors pair between policies but not between segments.
    replicates = {(name, label): part / sqrt(share) for name, part in evidence.replicates.items()}
    is_one_cluster = evidence.clusters is not None and not np.ptp(evidence.clusters[members])
    if is_one_cluster or members.sum() < 2:  # The question is then about that cluster alone.
        replicates["within", label], influence = deviations(scores[members]), 0 * influence
    return replace(
        evidence,
        value=float(np.clip(evidence.value + shift, *evidence.limits)),
        influence=influence,
        clusters=None if is_one_cluster else evidence.clusters,
        size=evidence.size * share,
        replicates=replicates,
        doubts={(name, label): part for name, part in doubts.items()},
        tails={name: tail.times(1 / share) for name, tail in evidence.tails.items()},
        bounds=bounds,
        rivals={name: of_segment(each, members, label) for name, each in evidence.rivals.items()},
        choices={},
        meets_untried=None,
        by_episode={},
    )


def drift(evidence: Evidence, is_late: Array) -> Concern | None:
    """Whether the early and late episodes give values that plainly, and materially, differ."""
    influence = evidence.influence
    if len(influence) != len(is_late) or len(influence) < ENOUGH_EPISODES:
        return None
    total = float(influence.sum())
    late = float(influence @ is_late) / np.count_nonzero(is_late)
    early = (total - float(influence @ is_late)) / np.count_nonzero(~is_late)
    noise = 2 * evidence.error_of(np.where(is_late, influence - late, early - influence))
    freedom = min(effective_clusters(evidence), len(influence)) - 1
    if not abs(late - early) > stdtrit(max(freedom, 1), 1 - 2.5e-4) * noise:
        return None
    if abs(late - early) <= width_of(evidence) / 2 + 1e-6 * abs(evidence.value):
        return None
    values = (rounded(evidence.value + x - total / len(influence), 4) for x in (early, late))
    return Concern(
        "caution",
        "The log drifts: its earlier half gives {} and its later half {}. The estimate is their "
        "average; evaluate on the later episodes alone to ask about the present.".format(*values),
    )


class _Segmented[Result: (Estimate, Comparison)](Mapping[Any, Result]):
    """A result for each segment, by its label. `sizes` counts their episodes."""

    def __init__(self, whole: Result, members: Mapping[Any, Array]) -> None:
        self._whole: Result = whole
        self._members = members
        self.sizes = {label: int(flags.sum()) for label, flags in members.items()}
        self._results: dict[Any, Result] = {
            label: self._part(whole, flags, label) for label, flags in members.items()
        }

    def __getitem__(self, label: Hashable) -> Result:
        if label not in self._results:
            raise KeyError(f"No segment is labelled {label!r}. Choose from {list(self)}.")
        return self._results[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def shareable(self) -> Self:
        """Without the small segments, and with numbers for those that lie in one cluster."""
        whole = self._whole
        clusters = (
            (whole if isinstance(whole, Estimate) else whole.behaviour).as_evidence().clusters
        )
        is_shown = shareable_rows(np.array(list(self.sizes.values())))
        kept = dict(compress(self._members.items(), is_shown))
        if clusters is not None:
            named = [label for label, flags in kept.items() if not np.ptp(clusters[flags])]
            for number, label in enumerate(sorted(named, key=lambda x: -self.sizes[x]), start=1):
                kept[f"(in one cluster) {number}"] = kept.pop(label)
        return type(self)(whole, kept)

    def to_dataframe(self) -> pd.DataFrame:
        """The `records`, whose 95% intervals all hold at once."""
        import pandas as pd

        return pd.DataFrame(self.records())

    def records(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return aligned(self.cells())

    def cells(self) -> list[list[str]]:
        """The printed table, under its headings."""
        if not self:
            return [["Every segment is withheld, because some are too small."]]
        records: list[dict[str, Any]] = self.records()
        rows: list[list[str]] = []
        for record in records:
            *names, value, low, high, verdict = record.values()
            numbers = readable(value, low, high)
            rows.append([*map(str, names), numbers[0], "[{}, {}]".format(*numbers[1:]), verdict])
        headings = [*list(records[0])[:-3], "simultaneous 95% interval", "verdict"]
        return [headings, *rows]

    def _part(self, whole: Result, members: Array, label: Hashable) -> Result:
        raise NotImplementedError

    def _contrast(self, first: Evidence, second: Evidence, level: float) -> Difference:
        # Two segments meet different unknowns, so none of those cancel.
        one, other = (_apart(each, place) for place, each in enumerate((first, second)))
        level = simultaneous_level(level, max(comb(len(self), 2), 1))
        return Difference.of(Estimate.of(difference(one, other)), level)


class Segments(_Segmented[Estimate]):
    """An `Estimate` for each segment, by its label. `sizes` counts their episodes."""

    def simultaneous_intervals(self, level: float = 0.95) -> dict[Any, Pair]:
        """Intervals that hold every segment's value at once with probability `level`."""
        level = simultaneous_level(level, len(self))
        return {label: estimate.confidence_interval(level) for label, estimate in self.items()}

    def contrast(self, first: Hashable, second: Hashable, *, level: float = 0.95) -> Difference:
        """The value in one segment less that in another. It holds for all pairs at once."""
        return self._contrast(self[first].as_evidence(), self[second].as_evidence(), level)

    def records(self) -> list[dict[str, Any]]:
        return [
            {"segment": label, "episodes": self.sizes[label], "value": self[label].value}
            | {"low": low, "high": high, "verdict": self[label].verdict}
            for label, (low, high) in self.simultaneous_intervals().items()
        ]

    def _part(self, whole: Estimate, members: Array, label: Hashable) -> Estimate:
        return _estimate_of_segment(whole, members, label)


class ComparedSegments(_Segmented[Comparison]):
    """A `Comparison` for each segment, by its label. `sizes` counts their episodes."""

    def gains(self, name: Hashable, level: float = 0.95) -> dict[Any, Difference]:
        """A policy's gain on the behaviour in each segment. The intervals all hold at once."""
        level = simultaneous_level(level, sum(map(len, self.values())))
        return {
            label: each.difference(name, level=level, simultaneous=False)
            for label, each in self.items()
        }

    def contrast(
        self,
        first: Hashable,
        second: Hashable,
        name: Hashable,
        other: Hashable = BEHAVIOUR,
        *,
        level: float = 0.95,
    ) -> Difference:
        """How much more the policy `name` gains on `other` in one segment than in another."""
        one, two = (self[label].gain_evidence(name, other) for label in (first, second))
        return self._contrast(one, two, level)

    def records(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "segment": label, "episodes": self.sizes[label], "gain": gain.value}
            | {"low": gain.interval[0], "high": gain.interval[1], "verdict": gain.verdict}
            for name in sorted(next(iter(self.values())), key=str)
            for label, gain in self.gains(name).items()
        ]

    def _part(self, whole: Comparison, members: Array, label: Hashable) -> Comparison:
        everyone = whole.with_behaviour().items()
        parts = {name: _estimate_of_segment(each, members, label) for name, each in everyone}
        behaviour = parts.pop(BEHAVIOUR)
        part = Comparison(parts, behaviour)
        part.metrics = {
            name: self._part(each, members, label) for name, each in whole.metrics.items()
        }
        return part


def _estimate_of_segment(whole: Estimate, members: Array, label: Hashable) -> Estimate:
    evidence = of_segment(whole.as_evidence(), members, label)
    return Estimate.of(evidence, evaluator=whole.evaluator, policy=whole.policy)


def _apart(evidence: Evidence, place: int) -> Evidence:
    return replace(
        evidence,
        tails={(name, place): tail for name, tail in evidence.tails.items()},
        rivals={name: _apart(rival, place) for name, rival in evidence.rivals.items()},
        guess=None,
    )
