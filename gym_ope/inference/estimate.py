"""The result of an evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from gym_ope.batches import Array
from gym_ope.errors import printable
from gym_ope.inference.conclusion import conclude
from gym_ope.inference.evidence import (
    OUTSIDE,
    UNTRIED,
    Bound,
    Check,
    Concern,
    Evidence,
    Tail,
    Verdict,
    deviations,
)
from gym_ope.inference.uncertainty import Pair, Uncertainty, betting_lower_bound, span

if TYPE_CHECKING:
    from gym_ope.inference.segments import Segments


class Starts(Protocol):
    """How the episodes behind an estimate start."""

    def split(self, result: Any, by: Any) -> Any:
        """An estimate's or a comparison's segments."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Estimate:
    """A policy's estimated value, how far off it may be, and whether to believe it.

    The interval spans all of `uncertainties`, within `limits`, the range of possible returns.

    >>> estimate = Estimate(value=10.0, uncertainties=(Uncertainty(10.0, 0.5),))
    >>> [round(end, 2) for end in estimate.interval], estimate.verdict
    ([9.02, 10.98], 'reliable')
    """

    value: float
    uncertainties: tuple[Uncertainty, ...]
    concerns: tuple[Concern, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    # Each episode's part in the error: the error is about the mean of these. For paired tests.
    influence: Array | None = None
    limits: Pair = (-inf, inf)
    # Independent draws, none below `floor`, whose expectation is at most the true value.
    pessimistic_scores: Array | None = None
    floor: float = -inf  # the least return that the declared reward range allows
    evaluator: str = "Estimate"
    policy: str = "policy"
    evidence: Evidence | None = None
    starts: Starts | None = None

    @classmethod
    def of(cls, evidence: Evidence, **fields: Any) -> Self:
        """The interval and verdict that follow from this evidence."""
        uncertainties, concerns = conclude(evidence)
        summary = {
            "effective_sample_size": evidence.size,
            "mass_outside_data": evidence.mass(OUTSIDE),
            "untried_action_mass": evidence.mass(UNTRIED),
        }
        return cls(
            value=evidence.value,
            uncertainties=uncertainties,
            concerns=concerns,
            diagnostics={**evidence.diagnostics, **summary},
            influence=evidence.influence,
            limits=evidence.limits,
            evidence=evidence,
            **fields,
        )

    @property
    def is_concluded(self) -> bool:
        """Whether the value and interval are still those that its `evidence` gave."""
        return (
            self.evidence is not None
            and self.uncertainties == conclude(self.evidence)[0]
            and self.value == self.evidence.value
        )

    def as_evidence(self, owner: Any = None) -> Evidence:
        """Its evidence, or what its stated uncertainties amount to.

        Error that `influence` does not account for pairs only with that of the same `owner`.
        """
        if self.is_concluded:
            assert self.evidence is not None
            return replace(
                self.evidence,
                concerns=self.evidence.concerns
                + tuple(c for c in self.concerns if c not in conclude(self.evidence)[1]),
            )
        first, *others = (
            self._stated(part, (owner, place)) for place, part in enumerate(self.uncertainties)
        )
        rivals = {"stated": first} if first.value != self.value else {}
        return replace(
            first,
            value=self.value,
            rivals=rivals | {(owner, place): other for place, other in enumerate(others)},
            concerns=self.concerns,
            limits=self.limits,
            choices={} if self.evidence is None else self.evidence.choices,
        )

    def with_evidence(self, evidence: Evidence) -> Self:
        """A copy whose value, interval and verdict follow from this evidence instead."""
        fresh = Estimate.of(evidence)
        names = "value", "uncertainties", "concerns", "influence", "limits", "evidence"
        changed = replace(self, **{name: getattr(fresh, name) for name in names})
        return changed.noting(**fresh.diagnostics)

    def by(self, segment: Any) -> Segments:
        """The value in each segment: the mean of its episodes' scores, with nothing refitted.

        `segment` is a column's name, several of them, or a function of a DataFrame of the
        episodes' first rows. A column of many numbers is cut at its quartiles.

        >>> import gym_ope
        >>> uniform = gym_ope.reference_policy("Sepsis-v0", "uniform")
        >>> estimate = gym_ope.evaluate(gym_ope.collect("Sepsis-v0", uniform, 300, seed=0), uniform)
        >>> list(estimate.by(lambda rows: rows["observation"] >= 720))
        [False, True]
        """
        segments: Segments = required(self.starts).split(self, segment)
        return segments

    def without_evidence(self) -> Self:
        """A light copy, with the same interval and verdict."""
        return replace(self, influence=None, evidence=None)

    def _stated(self, part: Uncertainty, owner: Any) -> Evidence:
        error, paired = part.standard_error, self.influence is not None and len(self.influence) > 1
        influence = np.asarray(self.influence if paired else [], float)
        own = float(np.linalg.norm(deviations(influence)))
        return Evidence(
            value=part.centre,
            influence=influence * (error / own if own > error else 1.0),
            size=inf,
            replicates={("stated", owner): np.sqrt([max(error**2 - own**2, 0.0)])},
            tails={("stated", owner): Tail(*part.unseen, np.zeros(0))},
            bounds={"stated": Bound(*part.ignorance)},
        )

    @property
    def checks(self) -> tuple[Check, ...]:
        """The tests that could have refuted the model behind this value."""
        return () if self.evidence is None else self.evidence.checks

    @property
    def standard_error(self) -> float:
        """The sampling error alone. The interval also allows for what the log did not show."""
        return self.uncertainties[0].standard_error

    @property
    def interval(self) -> Pair:
        """The 95% interval."""
        return self.confidence_interval(0.95)

    def confidence_interval(self, level: float = 0.95) -> Pair:
        """The low and high ends of a two-sided interval."""
        _check_level(level)
        return span(self.uncertainties, level, self.value, self.limits)

    def lower_bound(self, level: float = 0.95) -> float:
        """A bound that the true value exceeds with probability `level`, at any sample size.

        It assumes only correct propensities and the declared `reward_range`. With unknown
        propensities it is the least return in that range, and with no range it is `-inf`.
        """
        _check_level(level)
        floor, ceiling = self.floor, self.limits[1]
        if self.pessimistic_scores is None or floor == -inf:
            return floor
        return min(floor + betting_lower_bound(self.pessimistic_scores - floor, level), ceiling)

    @property
    def effective_sample_size(self) -> float:
        """About how many on-policy episodes the log is worth to this evaluator."""
        return float(self.diagnostics["effective_sample_size"])

    @property
    def verdict(self) -> Verdict:
        """One of "reliable", "caution" and "unsupported"; `reason` says why."""
        return self._worst_first[0].verdict if self.concerns else "reliable"

    @property
    def reason(self) -> str:
        return self._worst_first[0].text if self.concerns else "The log covers this policy."

    @property
    def warnings(self) -> list[str]:
        """Every reason for doubt, the worst first."""
        return [concern.text for concern in self._worst_first]

    def noting(self, *concerns: Concern, **diagnostics: Any) -> Self:
        """A copy with more concerns and diagnostics."""
        return replace(
            self,
            concerns=tuple(dict.fromkeys((*self.concerns, *concerns))),
            diagnostics={**self.diagnostics, **diagnostics},
        )

    def spanning(self, *uncertainties: Uncertainty) -> Self:
        """A copy whose interval also spans these."""
        return replace(self, uncertainties=(*self.uncertainties, *uncertainties))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the log."""
        return {**vars(self), "starts": None}

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        value, low, high = readable(self.value, *self.interval)
        lines = [
            f"{self.evaluator}: {value}, 95% interval [{low}, {high}]",
            f"  policy: {self.policy}",
            *([f"  method: {self.diagnostics['method']}"] if "method" in self.diagnostics else []),
            f"  {self.verdict}: {self.reason}",
            *(f"  also: {warning}" for warning in self.warnings[1:]),
        ]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        from gym_ope.display.markup import summary_html

        title, *lines = repr(self).split("\n  ")
        return summary_html(title, [line.partition(": ")[::2] for line in lines])

    @property
    def _worst_first(self) -> list[Concern]:
        return sorted(self.concerns, key=lambda concern: concern.verdict != "unsupported")


def required(starts: Starts | None) -> Starts:
    if starts is None:
        raise ValueError(
            "This result is not tied to the starts of a log's episodes: it was pickled, read in "
            "pieces, or is about a task that never resets. Evaluate a loaded log of episodes."
        )
    return starts


def readable(value: float, low: float, high: float) -> list[str]:
    """A value and its interval, with enough digits to tell them apart."""
    size, width = max(abs(value), 1e-12), high - low
    extra = np.log10(size / width) if 0 < width < inf else 0
    digits = int(np.clip(extra + 3, 4, 9))
    return [rounded(number, digits) for number in (value, low, high)]


def rounded(number: float, digits: int, sign: str = "") -> str:
    """With this many significant digits, and no exponent below ten million."""
    return f"{float(f'{number:.{digits}g}'):{sign}.{max(digits, 7)}g}"


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level={level} is outside (0, 1). Give 0.95 for 95% confidence.")
