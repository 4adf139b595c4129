"""What a log itself reveals about its behaviour policy: untried actions and false propensities."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium import spaces

from gym_ope.batches import Array, is_finite_space, take
from gym_ope.inference import Concern
from gym_ope.inference.constants import SURPRISING, TOO_MUCH_MASS
from gym_ope.inference.weights import capped_exp
from gym_ope.nuisance.features import DRAWS
from gym_ope.nuisance.states import count_actions, number_actions

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_CERTAIN = -1e-9  # a log-propensity that leaves nothing for other actions
_CHOICES = 20_000


def never_logged(log: FittedLog) -> Array | None:
    """A flag for each action that no row takes; None if there is no such action, or no list."""
    data = log.data
    if (count := count_actions(data.action_space)) is None:
        return None
    if log.knowledge.action_features is not None:  # Like actions stand in for one that is absent.
        return None
    numbers = data.actions
    if not isinstance(data.action_space, spaces.Discrete) or data.action_space.start:
        numbers = number_actions(numbers, data.action_space)
    absent = np.bincount(numbers, minlength=count) == 0
    return absent if absent.any() else None


def untried_probability(problem: Problem) -> Array | None:
    """At each row, the chance that the target picks what the behaviour would not; None if nil."""
    data, absent = problem.data, problem.log.never_logged
    if not is_finite_space(data.action_space):
        return None if data.log_propensities is not None else _beyond_exploration(problem)
    table, logged = data.behaviour_probabilities, data.log_propensities
    has_zeros = table is not None and not table.all()
    certain = logged is not None and np.nanmax(logged) > _CERTAIN
    if absent is None and not has_zeros and not certain:
        return None
    actions, weights = problem.target.support(problem.log.rng("untried"), DRAWS)
    chances = np.minimum((weights * _ruled_out(problem.log, actions)).sum(axis=1), 1.0)
    return chances if chances.max() > 1e-9 else None


def _ruled_out(log: FittedLog, actions: Array) -> Array:
    """(N, K): whether the behaviour would not take each of K finite actions at the first N rows."""
    data, absent, rows = log.data, log.never_logged, slice(len(actions))
    table, logged = take((data.behaviour_probabilities, data.log_propensities), rows)
    ruled_out = np.zeros(actions.shape[:2], bool)
    if logged is not None:
        differs = (actions != data.actions[rows, None]).reshape(*ruled_out.shape, -1).any(axis=2)
        ruled_out |= differs & (logged > _CERTAIN)[:, None]
    if absent is not None or table is not None:
        numbers = number_actions(actions, data.action_space)
        if table is not None:
            ruled_out |= np.take_along_axis(table, numbers, axis=1) == 0
        if absent is not None:
            unknown = np.ones(len(actions), bool) if table is None else np.isnan(table[:, 0])
            ruled_out |= absent[numbers] & unknown[:, None]
    return ruled_out


def standardised_actions(problem: Problem) -> tuple[Array, Array]:
    """The logged Box actions and the target's mean ones, in deviations from the behaviour's."""
    data, usual = problem.data, problem.log.mean_actions.held_out
    actions, chances = problem.target.support(problem.log.rng("mean actions"), DRAWS)
    wanted = np.einsum("nk,nkd->nd", chances, actions.reshape(*chances.shape, -1))
    logged = data.actions.reshape(usual.shape)
    rounding = 1e-6 * np.abs(logged).max(axis=0) + 1e-300
    scale = np.maximum(np.sqrt(np.mean((logged - usual) ** 2, axis=0)), rounding)
    return (logged - usual) / scale, (wanted - usual) / scale


def _beyond_exploration(problem: Problem) -> Array | None:
    """An action is untried as far as it is surprising, given how the behaviour varies its own.

    A behaviour that is a function of the state varies nothing, so it has tried no other action.
    """
    logged, wanted = standardised_actions(problem)
    gaps = np.minimum(np.abs(wanted), np.abs(wanted - logged)).max(axis=1)
    chances = np.clip(gaps / SURPRISING - 1, 0, 1)
    return chances if chances.any() else None


class Choices(NamedTuple):
    """For some draws in some logged episodes: a fingerprint of the target's actions, and whether
    any is one that the behaviour never takes."""

    prints: Array
    meets_untried: Array


def draw_choices(problem: Problem) -> Choices:
    """All policies draw with the same random numbers, so they match as often as they act alike."""
    data, rng = problem.data, np.random.default_rng(0)
    offsets = data.offsets[: np.searchsorted(data.offsets, _CHOICES) + 1]
    target, draws = problem.target.take(slice(offsets[-1])), []
    for _ in range(int(np.clip(_CHOICES // offsets[-1], 1, DRAWS))):
        actions, untried = target.sample(rng), np.zeros(offsets[-1])
        if problem.untried_probability is not None and is_finite_space(data.action_space):
            untried = _ruled_out(problem.log, actions[:, None])[:, 0]
        flat = actions.reshape(offsets[-1], -1)
        salted = (flat * rng.random(flat.shape)).sum(axis=1)
        draws.append(np.add.reduceat([salted, untried], offsets[:-1], axis=1))
    prints, counts = np.hstack(draws)
    return Choices(prints, counts > 0)


def untried_mass(problem: Problem) -> float:
    """The chance of an untried action somewhere in an episode, along the logged states."""
    if (chances := problem.untried_probability) is None:
        return 0.0
    return float(1 - np.multiply.reduceat(1 - chances, problem.data.offsets[:-1]).mean())


def may_hide_a_goal(log: FittedLog, mass_outside: float) -> bool:
    """Whether the target often leaves a log that shows no ending, and no bound on rewards."""
    data = log.data
    is_open = data.reward_range is None and not data.terminated.any()
    return is_open and mass_outside > TOO_MUCH_MASS


def disagreement(log: FittedLog) -> Concern | None:
    """Whether the logged actions are likelier, or less likely, than the declared policy's own.

    If that policy chose them, each difference from a fresh draw is symmetric about 0.
    """
    data = log.data
    if data.reference_log_propensities is None or data.log_propensities is None:
        return None
    gaps = np.clip(data.log_propensities - data.reference_log_propensities, -5, 5)
    gaps = gaps[~np.isnan(gaps)]
    if abs(gaps.sum()) <= SURPRISING * np.sqrt(gaps @ gaps) + 1e-5 * len(gaps):
        return None
    hint = "Did the loop pass deterministic=True? " if gaps.sum() > 0 else ""
    return Concern(
        "unsupported",
        "The logged actions disagree with the declared behaviour policy, so its propensities "
        f"are wrong. {hint}Log again, declaring the policy that really acts.",
    )


def inflated_ratios(log_ratios: Array) -> Concern | None:
    """True propensities give ratios whose expectation is at most 1."""
    sample = log_ratios[:: max(len(log_ratios) // 100_000, 1)]
    excess = capped_exp(sample) - 1
    if excess.sum() <= SURPRISING * np.sqrt(excess @ excess) + 1e-4 * len(excess):
        return None
    return Concern(
        "unsupported",
        f"Probability ratios average {1 + excess.mean():.3g} a step, and true propensities give "
        "1. Check that they are those of the policy that acted, or leave them out.",
    )
