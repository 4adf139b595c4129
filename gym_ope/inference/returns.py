"""The range of returns that the rewards of a log allow."""

from dataclasses import dataclass
from math import inf

import numpy as np

from gym_ope.batches import Array
from gym_ope.inference.uncertainty import Pair

_NEARLY = 0.25
_EXTREMES = 16  # at each end: enough for the least padding


@dataclass(frozen=True)
class ReturnRange:
    """`low[t]` and `high[t]` bound the return from step t on, discounted to step t.

    `possible` bounds a whole return, and is infinite where the log gives no scale for it.
    `seen` is the range of the logged returns, and `deviation` their standard deviation.
    `unseen` is how far the declared rewards reach below and above the logged ones, and `floor` is
    the least return that they allow, whatever the log shows.
    """

    low: Array
    high: Array
    discounts: Array
    possible: Pair
    seen: Pair
    deviation: float
    unseen: Pair
    floor: float

    def stakes(self, value: float) -> Pair:
        """How far below and above `value` an episode that the log has missed may end."""
        low, high = self.seen[0] - self.unseen[0], self.seen[1] + self.unseen[1]
        return value - max(low, self.possible[0]), min(high, self.possible[1]) - value

    def discounted(self, whole: Pair, mass_by_step: Array) -> Pair:
        """Shifts of a value, limited by what is left to earn when the mass goes astray."""
        if inf in whole:
            return whole
        steps = slice(len(mass_by_step))
        widths = np.maximum(self.high[steps], 0) - np.minimum(self.low[steps], 0)
        late = float(np.diff(mass_by_step, prepend=0.0) @ (self.discounts[steps] * widths))
        return min(whole[0], late), min(whole[1], late)


def return_range(
    rewards: Array,
    last_rows: Array,
    returns: Array,
    discounts: Array,
    declared: Pair | None,
    always_terminates: bool,
) -> ReturnRange:
    """Bound returns by running rewards, then one last reward, with an ending at any step.

    Keeping the two kinds apart bounds a goal worth 50 by 50, and not by 50 a step.
    """
    running = np.delete(rewards, last_rows)
    last = _padded_range(rewards)
    usual = _padded_range(running) if len(running) else last
    ends = []
    for side, outer in enumerate((np.minimum, np.maximum)):
        before, final = usual[side], outer(usual[side], last[side])
        if declared is not None:
            logged = (rewards.min(), rewards.max())[side]
            before, final = np.clip([before, final], *declared)
            if not np.isclose(logged, declared[side]):
                # A bound that endings nearly reach, and other steps do not, is that of endings.
                is_prize = abs(declared[side] - logged) < _NEARLY * abs(declared[side] - before)
                before, final = before if is_prize else declared[side], declared[side]
        earlier = before * (np.cumsum(discounts) - discounts)
        rounding = 1e-12 * np.abs(earlier) * (earlier % 1 != 0)
        at_horizon = earlier + discounts * final + (rounding if side else -rounding)
        ends.append(np.r_[outer(final, at_horizon)[::-1], 0.0])
    low, high = ends
    has_scale = declared is not None or (rewards.any() and len(last_rows) > 1)
    possible = (float(low[0]), float(high[0])) if has_scale else (-inf, inf)
    seen = (float(returns.min()), float(returns.max())) if len(returns) else possible
    # Equal returns may hide a rare other one, if the log shows that an episode can differ.
    if np.isclose(*seen) and (declared is not None or not always_terminates or not has_scale):
        seen = possible
    deviation = float(returns.std()) if len(returns) else 0.0
    least, most = declared or (-inf, inf)
    below, above = (
        gap if gap < inf else 0.0 for gap in (rewards.min() - least, most - rewards.max())
    )
    floor = float(min(least, least * discounts.sum()))
    return ReturnRange(low, high, discounts, possible, seen, deviation, (below, above), floor)


def extremes(rewards: Array) -> Array:
    """The few of these rewards that give the same `return_range` as all of them."""
    if len(rewards) <= 2 * _EXTREMES:
        return rewards
    ordered = np.sort(rewards)
    return np.concatenate([ordered[:_EXTREMES], ordered[-_EXTREMES:]])


def _padded_range(values: Array) -> Pair:
    """An extreme that was seen only once is probably not the true one, so it moves outwards."""
    low, high = float(values.min()), float(values.max())
    pad = (high - low) * max(0.1, 3 / len(values))
    below, above = (pad * (np.count_nonzero(values == end) == 1) for end in (low, high))
    return low - below, high + above
