"""From evidence to an interval and a verdict. Nothing else makes either."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil, hypot, inf, sqrt

import numpy as np
from scipy.special import ndtri, stdtrit

from gym_ope.batches import Array
from gym_ope.inference.constants import (
    ENOUGH_EPISODES,
    NOTICEABLE_MASS,
    TOO_FEW_EPISODES,
    TOO_MUCH_MASS,
)
from gym_ope.inference.evidence import (
    OUTSIDE,
    UNTRIED,
    Concern,
    Evidence,
    cluster_shares,
    deviations,
)
from gym_ope.inference.uncertainty import Pair, Uncertainty, span

_Z = float(ndtri(0.975))
NO_CONFOUNDING = Concern(
    "caution",
    "The log lacks propensities, so every estimate from it assumes no hidden confounding: that "
    "its observations hold all that both guided the actions and bears on the outcome. "
    "`gym_ope.sensitivity` shows how much that matters. Give the propensities if they are known.",
)
_NO_POWER = Concern(
    "caution",
    "No test of the model has power here: the target differs too much from the behaviour, for too "
    "long, for the log to show whether observations hide something. Log nearer the target, or name "
    "any columns that actions cannot move, such as weather, in `Auto(exogenous=...)`.",
)
_UNBOUNDED = Concern(
    "unsupported",
    "Nothing in the log bounds the rewards that the target may meet. "
    "Declare the log's `reward_range` to get a finite interval.",
)
_HEAVY_TAIL = Concern(
    "caution",
    "A few episodes make up most of the error, so the tail is too heavy for this sample and "
    "larger outcomes may be missing from it. Log more episodes, or nearer the target.",
)


def conclude(evidence: Evidence) -> tuple[tuple[Uncertainty, ...], tuple[Concern, ...]]:
    """The intervals to span, and the concerns, of which the worst is the verdict.

    Each side's margin is `max(sampling, tails)`, joined in quadrature with the doubts, plus the
    greatest bound. The sampling margin is a t-interval, leant towards the influence's skew.
    """
    parts = tuple(_uncertainties(evidence))
    concerns = list(_concerns(evidence))
    if inf in map(abs, span(parts, 0.95, evidence.value, evidence.limits)):
        concerns.append(_UNBOUNDED)
    return parts, tuple(dict.fromkeys(concerns))


def interval_of(evidence: Evidence, level: float = 0.95) -> Pair:
    return span(tuple(_uncertainties(evidence)), level, evidence.value, evidence.limits)


def width_of(evidence: Evidence) -> float:
    low, high = interval_of(evidence)
    return high - low


def episodes_behind(influence: Array) -> float:
    """About how many episodes make up the variance: `(sum e^2)^2 / sum e^4`."""
    squares = _scaled(influence)[0] ** 2
    return float(squares.sum() ** 2 / (squares @ squares)) if squares.any() else inf


def effective_clusters(evidence: Evidence) -> float:
    """How many clusters of equal size the log's are worth."""
    if evidence.clusters is None:
        return inf
    return float(1 / np.sum(cluster_shares(evidence.influence, evidence.clusters) ** 2))


def design_effect(evidence: Evidence | None) -> float:
    """How many times more episodes the clusters make an interval need."""
    if evidence is None or evidence.clusters is None or not evidence.influence.any():
        return 1.0
    margin = stdtrit(max(effective_clusters(evidence) - 1, 1), 0.975) * evidence.standard_error
    return max(float(margin / _Z / replace(evidence, clusters=None).standard_error) ** 2, 1.0)


def untried_actions_matter(evidence: Evidence) -> bool:
    mass = evidence.mass(UNTRIED)
    return mass * len(evidence.influence) > 1 or mass > NOTICEABLE_MASS


def _uncertainties(evidence: Evidence) -> Iterator[Uncertainty]:
    count = len(evidence.influence) or inf
    freedom = min(max(evidence.size, TOO_FEW_EPISODES), count, effective_clusters(evidence)) - 1
    sampling = Uncertainty(evidence.value, evidence.standard_error, freedom, skew=_skew(evidence))
    unseen, ignorance = [], []
    for side, end in enumerate(sampling.interval(0.95)):
        tail = hypot(*(own[:2][side] for own in evidence.tails.values()))
        margin = abs(end - evidence.value)
        unshown = sqrt(tail**2 - margin**2) if tail > margin else 0.0
        unseen.append(hypot(unshown, _Z * evidence.doubt))
        ignorance.append(max((bound[side] for bound in evidence.bounds.values()), default=0.0))
    yield replace(sampling, unseen=(unseen[0], unseen[1]), ignorance=(ignorance[0], ignorance[1]))
    for rival in evidence.rivals.values():
        yield from _uncertainties(replace(rival, bounds={**evidence.bounds, **rival.bounds}))


def _skew(evidence: Evidence) -> Pair:
    """How fast the variance grows as the true value falls, and as it rises.

    One outlier does not show that the other side has none, so that side shrinks only as far as
    several agree.
    """
    errors, scale = _scaled(evidence.influence)
    cubes = errors * errors * errors
    if not (third := float(cubes.sum())) or not 0 < evidence.standard_error < inf:
        return 0.0, 0.0
    slope = abs(third) * scale * (scale / evidence.standard_error) ** 2
    shrunk = -slope * max(1 - float(cubes @ cubes) / third**2, 0.0)
    return (shrunk, slope) if third > 0 else (slope, shrunk)


def _scaled(influence: Array) -> tuple[Array, float]:
    """Each episode's error as a share of the greatest, and that one's part in the mean."""
    errors = influence - influence.mean() if len(influence) else influence
    greatest = float(np.abs(errors).max(initial=0))
    return errors / (greatest or 1.0), greatest / max(len(errors), 1)


def _concerns(evidence: Evidence) -> Iterator[Concern]:
    count, untried = len(evidence.influence), evidence.mass(UNTRIED)
    if untried_actions_matter(evidence):
        yield Concern(
            "unsupported" if untried > NOTICEABLE_MASS else "caution",
            f"In about {min(untried, 1):.0%} of episodes the target takes an action that the "
            "behaviour policy does not, so the log cannot show its effect. Log with a policy that "
            "explores, such as `as_policy(p, epsilon=0.1)`, or `noise=` for continuous actions.",
        )
    yield from (concern for concern in evidence.concerns if concern != NO_CONFOUNDING)
    if (outside := evidence.mass(OUTSIDE)) >= NOTICEABLE_MASS:
        yield Concern(
            "unsupported" if outside > TOO_MUCH_MASS else "caution",
            f"About {min(outside, 1):.0%} of the target's episodes go where the log does not. "
            "Log with a policy that explores there.",
        )
    if evidence.size < ENOUGH_EPISODES - 1e-6:
        yield _too_few(evidence)
    if (clusters := effective_clusters(evidence)) < TOO_FEW_EPISODES - 1:
        yield Concern(
            "unsupported" if clusters < 1.5 else "caution",
            f"The clusters are worth {clusters:.1f} of equal size, which says little about how "
            "they differ. Add clusters, or leave `cluster` out to ask about these ones alone.",
        )
    yield from (Concern("caution", check.finding) for check in evidence.checks if check.finding)
    if any(check.power < 0.5 for check in evidence.checks):
        yield _NO_POWER
    if count >= ENOUGH_EPISODES and _rests_on_a_few(evidence):
        yield _HEAVY_TAIL
    yield from (concern for concern in evidence.concerns if concern == NO_CONFOUNDING)


def _rests_on_a_few(evidence: Evidence) -> bool:
    own = float(np.linalg.norm(deviations(evidence.influence)))
    if own <= 1e-9 * abs(evidence.value):
        return False
    share = own / hypot(evidence.standard_error, evidence.doubt)
    return episodes_behind(evidence.influence) < TOO_FEW_EPISODES * share**4


def _too_few(evidence: Evidence) -> Concern:
    """A small sample misses the largest weights and overstates its size, so the advice allows for
    its share of effective episodes to halve. A size that is unsupported predicts nothing."""
    size, count, unit = evidence.size, len(evidence.influence), evidence.unit
    remedy = "Log with a policy nearer the target."
    share = size / count
    needed = ENOUGH_EPISODES * (2 - min(share, 0.9)) / share if share else inf
    is_telling = size >= min(TOO_FEW_EPISODES, count) - 1e-6
    if needed < (evidence.grows_until or (inf if is_telling else 0)):
        more = ceil(needed - count - 1e-6)
        wanted = f"1 more {unit}" if more == 1 else f"{more:,} more {unit}s"
        remedy = f"Log about {wanted}, or use a behaviour policy nearer the target."
    subject = f"The one {unit} is" if count == 1 else f"The {count:,} {unit}s are"
    text = f"{subject} worth {size:.1f} of the target's. {remedy}"
    return Concern("unsupported" if size < TOO_FEW_EPISODES - 1e-6 else "caution", text)
