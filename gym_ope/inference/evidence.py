"""What an evaluator found, before it becomes an interval; and sums and differences of that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import hypot, inf, log, sqrt
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.uncertainty import Pair

type Verdict = Literal["reliable", "caution", "unsupported"]
OUTSIDE, UNTRIED = "outside the data", "untried actions"
LOGGED = "logged"
EXPLAINED, MODELLED, SHORTFALL = "explained", "modelled", "shortfall"
_RULE_OF_THREE = -log(0.05)  # the expected count at which an event is absent from 1 sample in 20
_MOST_EXPOSURES = 20_000


class Concern(NamedTuple):
    """A reason to doubt an estimate, with its remedy."""

    verdict: Verdict
    text: str


class Bound(NamedTuple):
    """How far down and up the value may move, for a share `mass` of the target's episodes."""

    below: float
    above: float
    mass: float = 0.0

    def times(self, share: float) -> Bound:
        return Bound(*(share * part if share else 0.0 for part in self))


class Tail(NamedTuple):
    """How far down and up, at 95%, outcomes too rare to be in the log may move the value.

    `exposure` is how much the target relies on each logged place where they could have occurred.
    """

    below: float
    above: float
    exposure: Array

    @classmethod
    def of(cls, mass: float, stakes: Pair, exposure: Array) -> Tail:
        """The rule of three, where one more event would have this `mass` and these `stakes`."""
        share = min(_RULE_OF_THREE * mass, 1.0)
        below, above = (share * max(stake, 0.0) if share else 0.0 for stake in stakes)
        return cls(below, above, exposure[:: len(exposure) // _MOST_EXPOSURES + 1].copy())

    def times(self, share: float) -> Tail:
        return Tail(
            share * self.below if share else 0.0,
            share * self.above if share else 0.0,
            self.exposure,
        )


class Check(NamedTuple):
    """A test that could have refuted a model.

    `statistic` is a normal deviate. `power` is the chance that the test would catch a bias of half
    a standard deviation of the return. `finding` says what it found, if that moved the answer.
    """

    name: str
    statistic: float
    power: float
    finding: str | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evidence:
    """A value and all that is known of its error. `conclude` makes the interval and verdict.

    Attributes:
        influence: Each episode's part in the sampling error, which is about their mean.
        clusters: Each episode's cluster, numbered from 0, where their errors are not independent.
        replicates: Further sampling errors, as vectors whose squares add up to a variance.
        doubts: The same, for what models and weights disagree on. It is not sampling error.
        tails, bounds: What the log has missed by chance, and what it cannot show at all.
        guess: The worth given to an episode that the log cannot show, if policies' guesses differ.
        rivals: Other evidence that is as plausible, which the interval also spans.
        size: About how many of the target's own episodes the log is worth.
        unit: What messages call the log's episodes.
        grows_until: The number of episodes up to which `size` is known to grow in proportion.
        limits: The range of possible values.
        choices: Fingerprints of the target's actions, equal where two policies act alike.
        meets_untried: Which of the logged `choices` include an action that the behaviour lacks.
        by_episode: What segments need. `EXPLAINED` is the part of a score that `influence` lacks,
            `MODELLED` the part that a model gives alone, and `SHORTFALL` 1 less a weight. Under a
            bound's name is where its mass lies.
    """

    value: float
    influence: Array
    size: float
    clusters: Array | None = None
    unit: str = "episode"
    grows_until: float | None = None
    replicates: Mapping[Any, Array] = field(default_factory=dict)
    doubts: Mapping[Any, Array] = field(default_factory=dict)
    tails: Mapping[Any, Tail] = field(default_factory=dict)
    bounds: Mapping[Any, Bound] = field(default_factory=dict)
    guess: float | None = None
    rivals: Mapping[Any, Evidence] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    concerns: tuple[Concern, ...] = ()
    limits: Pair = (-inf, inf)
    choices: Mapping[str, Array] = field(default_factory=dict)
    meets_untried: Array | None = None
    by_episode: Mapping[str, Array] = field(default_factory=dict)
    diagnostics: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def standard_error(self) -> float:
        """The sampling error alone."""
        return hypot(self.error_of(self.influence), *map(_norm, self.replicates.values()))

    def error_of(self, scores: Array) -> float:
        """The standard error of the mean of other scores of the same episodes."""
        return _norm(deviations(scores, self.clusters))

    @property
    def doubt(self) -> float:
        return hypot(*map(_norm, self.doubts.values()))

    def adding(self, *concerns: Concern, **parts: Mapping[Any, Any]) -> Self:
        """A copy with more concerns, and more entries in the named mappings."""
        merged: dict[str, Any] = {
            name: {**getattr(self, name), **more} for name, more in parts.items()
        }
        return replace(self, concerns=(*self.concerns, *concerns), **merged)

    def noting(self, **diagnostics: Any) -> Self:
        return self.adding(diagnostics=diagnostics)

    def mass(self, bound: str) -> float:
        return self.bounds[bound].mass if bound in self.bounds else 0.0

    def in_clusters(self, clusters: Array | None) -> Self:
        if clusters is None or len(clusters) != len(self.influence):
            return self
        rivals = {name: rival.in_clusters(clusters) for name, rival in self.rivals.items()}
        return replace(self, clusters=clusters, rivals=rivals)

    def plus(self, amount: float, influence: Array | float = 0.0) -> Self:
        """With an amount added to its value and its rivals', and that amount's `influence`."""
        return replace(
            self,
            value=self.value + amount,
            influence=self.influence + influence,
            rivals={name: rival.plus(amount, influence) for name, rival in self.rivals.items()},
        )

    def times(self, factor: float) -> Self:
        """In other units. The `factor` is not negative."""

        def ends(pair: tuple[Any, ...]) -> Pair:
            return (factor * pair[0], factor * pair[1]) if factor else (0.0, 0.0)

        return replace(
            self,
            value=factor * self.value,
            influence=factor * self.influence,
            replicates={name: factor * part for name, part in self.replicates.items() if factor},
            doubts={name: factor * part for name, part in self.doubts.items() if factor},
            tails={name: tail.times(factor) for name, tail in self.tails.items()},
            bounds={name: Bound(*ends(bound), bound.mass) for name, bound in self.bounds.items()},
            guess=None if self.guess is None else factor * self.guess,
            rivals={name: rival.times(factor) for name, rival in self.rivals.items()},
            limits=ends(self.limits),
            by_episode={},
        )


def deviations(influence: Array, clusters: Array | None = None) -> Array:
    """A vector whose squares add up to the variance of the mean; infinite for one episode.

    With `clusters`, it is the jackknife's that leaves out one cluster at a time.
    """
    count = len(influence)
    if count < 2:
        return np.full(count, inf)
    errors = influence - influence.mean()
    if clusters is None or len(clusters) != count:
        return np.asarray(errors / sqrt(count * (count - 1)))
    shares = cluster_shares(influence, clusters)
    if (used := np.count_nonzero(shares)) < 2:
        return np.full(len(shares), inf)
    return np.asarray(np.bincount(clusters, errors) / count / (1 - shares) * sqrt(1 - 1 / used))


def cluster_shares(influence: Array, clusters: Array) -> Array:
    """Each cluster's share of the episodes that have any influence."""
    sizes = np.bincount(clusters, influence != 0)
    sizes = sizes if np.count_nonzero(sizes) > 1 else np.bincount(clusters)
    return np.asarray(sizes / sizes.sum())


def typical_weight(weights: Array) -> float:
    """sum w^2 / sum |w|: the weight of the place where a random unit of mass lies."""
    total = float(np.abs(weights).sum())
    return float(weights @ weights) / total if total else 0.0


def mixture(first: Evidence, second: Evidence, share: float) -> Evidence:
    """`(1 - share) * first + share * second`. The greater part gives the concerns and limits."""
    if share in (0, 1):
        return second if share else first
    shares, leader = (1 - share, share), second if share > 0.5 else first

    def tail(one: Tail, other: Tail) -> Tail:
        return Tail(one.below + other.below, one.above + other.above, one.exposure)

    return replace(
        leader,
        **_combined(first, second, shares, partial(mixture, share=share)),
        size=first.size ** shares[0] * second.size**share,
        tails=_merged(first.tails, second.tails, shares, Tail.times, tail),
        bounds=_merged(first.bounds, second.bounds, shares, Bound.times, _sum),
        by_episode=_merged(first.by_episode, second.by_episode, shares, np.multiply, _paired),
    )


def difference(first: Evidence, second: Evidence) -> Evidence:
    """`first - second`. Shared errors cancel, and bounds count only where the policies differ."""
    apart = _chance_of_differing(first, second)
    if apart == 0 and first.value == second.value:
        return Evidence(value=0.0, influence=np.zeros(0), size=inf)
    apart = max(apart, 1 / max(len(first.influence), 1))
    tails, bounds = {}, {}
    for name in dict.fromkeys([*first.tails, *second.tails]):
        one, other = (each.tails.get(name, Tail(0, 0, np.zeros(0))) for each in (first, second))
        share = _unshared(one.exposure, other.exposure)
        one = one.times(min(share, _share_apart(first, second, name, apart)))
        other = other.times(min(share, _share_apart(second, first, name, apart)))
        tails[name] = Tail(one.below + other.above, one.above + other.below, one.exposure)
    for name in dict.fromkeys([*first.bounds, *second.bounds]):
        ours = first.bounds.get(name, Bound(0, 0)).times(_share_apart(first, second, name, apart))
        theirs = second.bounds.get(name, Bound(0, 0)).times(
            _share_apart(second, first, name, apart)
        )
        mass = max(ours.mass, theirs.mass)
        bounds[name] = Bound(ours.below + theirs.above, ours.above + theirs.below, mass)
    if first.guess is not None and second.guess is not None:
        # An unknown that both meet alike cancels, but not their different guesses at it.
        names = [name for name in (OUTSIDE, UNTRIED) if name in bounds]
        shared = [min(first.mass(name), second.mass(name)) - bounds[name].mass for name in names]
        excess = max([0.0, *shared]) * (first.guess - second.guess)
        bounds["guesses"] = Bound(max(excess, 0.0), max(-excess, 0.0))
    return Evidence(
        **_combined(first, second, (1.0, -1.0), difference),
        size=min(first.size, second.size),
        unit=first.unit,
        tails=tails,
        bounds=bounds,
        checks=(*first.checks, *second.checks),
        concerns=(*first.concerns, *second.concerns),
        limits=(first.limits[0] - second.limits[1], first.limits[1] - second.limits[0]),
    )


def _combined(
    first: Evidence,
    second: Evidence,
    factors: Pair,
    combine: Callable[[Evidence, Evidence], Evidence],
) -> dict[str, Any]:
    """The parts that are linear. Vectors pair where their names and lengths agree."""

    def vectors(one: Mapping[Any, Array], other: Mapping[Any, Array]) -> dict[Any, Array]:
        return _merged(one, other, factors, np.multiply, _paired)

    influence, replicates = first.influence, vectors(first.replicates, second.replicates)
    clusters = first.clusters
    if len(influence) == len(second.influence) > 1:
        influence = factors[0] * influence + factors[1] * second.influence
        clusters = second.clusters if clusters is None else clusters
    else:
        unpaired = deviations(second.influence, second.clusters)
        replicates["unpaired", len(replicates)] = factors[1] * unpaired
        influence = factors[0] * influence
    rivals = {
        name: combine(*(_rival(each, name) for each in (first, second)))
        for name in dict.fromkeys([*first.rivals, *second.rivals])
    }
    return {
        "value": factors[0] * first.value + factors[1] * second.value,
        "influence": influence,
        "clusters": clusters,
        "replicates": replicates,
        "doubts": vectors(first.doubts, second.doubts),
        "rivals": rivals,
    }


def _rival(evidence: Evidence, name: Any) -> Evidence:
    if name not in evidence.rivals:
        return replace(evidence, rivals={})
    rival = evidence.rivals[name]
    choices = {**evidence.choices, **rival.choices}
    return replace(rival, choices=choices, meets_untried=evidence.meets_untried)


def _merged[Part](
    first: Mapping[Any, Part],
    second: Mapping[Any, Part],
    factors: Pair,
    scale: Callable[[Part, float], Part],
    join: Callable[[Part, Part], Part],
) -> dict[Any, Part]:
    merged = {name: scale(part, factors[0]) for name, part in first.items()}
    for name, part in second.items():
        scaled = scale(part, factors[1])
        merged[name] = join(merged[name], scaled) if name in merged else scaled
    return merged


def _paired(one: Array, other: Array) -> Array:
    pairs = len(one) == len(other) and np.isfinite(one).all()
    return np.asarray(one + other if pairs else np.r_[one, other])


def _sum(one: Bound, other: Bound) -> Bound:
    return Bound(*np.add(one, other).tolist())


def _chance_of_differing(first: Evidence, second: Evidence) -> float:
    """The share of episodes in which the policies' actions ever differ, at the most."""
    pairs = [(own, second.choices[k]) for k, own in first.choices.items() if k in second.choices]
    shares = (np.mean(one != other) if len(one) == len(other) else 1.0 for one, other in pairs)
    return float(max(shares, default=1.0))


def _share_apart(own: Evidence, other: Evidence, bound: str, apart: float) -> float:
    """The share of a bound's episodes in which the policies may differ; they meet the rest alike.

    Those with an untried action are known one by one. Of the others, only their number is.
    """
    if not (mass := own.mass(bound)):
        return 1.0
    counted = mass
    if own.meets_untried is not None and own.meets_untried.any() and LOGGED in other.choices:
        are_alike = (own.choices[LOGGED] == other.choices[LOGGED])[own.meets_untried]
        counted -= min(own.mass(UNTRIED), mass) * are_alike.mean() * (bound in (OUTSIDE, UNTRIED))
    return min(counted, apart) / mass


def _unshared(one: Array, other: Array) -> float:
    whole = typical_weight(one) + typical_weight(other)
    if len(one) != len(other) or whole == 0:
        return 1.0
    return min(typical_weight(one - other) / whole, 1.0)


def _norm(vector: Array) -> float:
    return float(np.linalg.norm(vector))
