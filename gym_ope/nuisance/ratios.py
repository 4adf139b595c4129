"""The ratio of the target's probability to the behaviour's, at every logged step."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gym_ope.batches import Array, is_finite_space
from gym_ope.inference import Concern
from gym_ope.inference.constants import NOTICEABLE_MASS, SURPRISING
from gym_ope.inference.uncertainty import error_of_mean
from gym_ope.inference.weights import Weights, capped_exp
from gym_ope.nuisance import support

if TYPE_CHECKING:
    from gym_ope.nuisance.log import FittedLog
    from gym_ope.nuisance.problem import Problem

_FREQUENCY_DRAWS = 16


@dataclass(frozen=True)
class Ratios:
    """Log-ratios (N,), and `rivals`: others as plausible, which an interval must also span."""

    logs: Array
    rivals: tuple[Array, ...] = ()
    concerns: tuple[Concern, ...] = ()
    diagnostics: dict[str, Any] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        return not (self.concerns or self.rivals)

    def alternatives(self, log: FittedLog) -> list[Array]:
        """The rivals, and the ratios under each rival model of dropout."""
        if not log.is_censored:
            return list(self.rivals)
        best, *others = (x.clip(min=0) for x in (log.censoring.logs, *log.censoring.rivals))
        return [*self.rivals, *(self.logs + other - best for other in others)]

    @property
    def invalid(self) -> bool:
        return any(concern.verdict == "unsupported" for concern in self.concerns)


def step_ratios(problem: Problem) -> Ratios:
    """Raises `UnknownProbabilitiesError` for a target that can only be sampled."""
    target, actions = problem.target, problem.data.actions
    if target.has_density or problem.policy.samples_only:
        return _against_behaviour(problem, Ratios(target.log_prob(actions)))
    bandwidth = _bandwidth(problem)
    wide, narrow = (target.smoothed(bandwidth * share).log_prob(actions) for share in (1, 0.4))
    text = (
        "The target is deterministic, so it was smoothed with a Gaussian kernel; the interval "
        "also spans a narrower one. `ModelRollout` needs no smoothing."
    )
    smoothed = Ratios(wide, (narrow,), (Concern("caution", text),), {"bandwidth": bandwidth})
    return _against_behaviour(problem, smoothed)


def any_ratios(problem: Problem) -> Ratios | None:
    """Ratios to check a model against, from action frequencies if the target only samples."""
    target = problem.target
    if not problem.policy.samples_only:
        return problem.ratios
    if not is_finite_space(problem.data.action_space):
        return None
    actions, weights = target.support(problem.log.rng("frequencies"), _FREQUENCY_DRAWS)
    same = (actions == problem.data.actions[:, None]).reshape(*weights.shape, -1).all(axis=2)
    with np.errstate(divide="ignore"):
        return _against_behaviour(problem, Ratios(np.log((weights * same).sum(axis=1))))


class ActionWeights(NamedTuple):
    """For each row: a weight on its action, and the first-order change from behaviour to target.

    Finite actions have the ratio, and that less 1. Box actions have 1, since models are smooth in
    them, and the ratio's linear part under a Gaussian behaviour, which needs no density.
    """

    ratios: Array
    shifts: Array


def action_weights(problem: Problem) -> ActionWeights:
    data, most = problem.data, np.sqrt(problem.data.n_steps)
    if not is_finite_space(data.action_space):
        logged, wanted = support.standardised_actions(problem)
        shifts = np.einsum("nk,nk->n", logged, wanted).clip(-most, most)
        return ActionWeights(np.ones(data.n_steps), shifts)
    assert problem.any_ratios is not None
    ratios = np.exp(np.minimum(problem.any_ratios.logs, np.log(most)))
    # The weight of the actions that no row takes is spread over all rows.
    return ActionWeights(ratios + max(1 - ratios.mean(), 0), ratios - ratios.mean())


def lacking_mass(problem: Problem) -> float:
    """The chance of an untried action in an episode, where no recorded distribution shows it.

    Ratios average 1 less the target's probability of what the behaviour never does.
    """
    data, known = problem.data, problem.untried_mass
    table = data.behaviour_probabilities
    if not is_finite_space(data.action_space) or (table is not None and not np.isnan(table.sum())):
        return known
    ratios = problem.any_ratios
    assert ratios is not None
    shortfalls = 1 - capped_exp(ratios.logs)
    lack = float(shortfalls.mean())
    if lack < NOTICEABLE_MASS + SURPRISING * error_of_mean(shortfalls):
        return known
    return max(known, float(1 - ((1 - lack) ** data.lengths).mean()))


def step_weights(problem: Problem) -> Weights:
    return weights_from(problem.log, problem.ratios.logs)


def weights_from(log: FittedLog, log_ratios: Array, *, whole_episode: bool = False) -> Weights:
    """Products of ratios up to each step, or over each whole episode at all of its steps."""
    data = log.data
    if log.is_censored:
        log_ratios = log_ratios + log.censoring.logs
    if whole_episode:
        totals = np.add.reduceat(log_ratios, data.offsets[:-1])
        log_ratios = np.zeros(data.n_steps)
        log_ratios[data.offsets[:-1]] = np.where(data.finished, totals, -np.inf)
    return Weights.from_log_ratios(data.offsets, log_ratios, data.finished)


def _against_behaviour(problem: Problem, target: Ratios) -> Ratios:
    logged = problem.data.log_propensities
    if logged is not None and problem.log.has_propensities:
        logs, doubt = target.logs - logged, problem.log.disagreement
        if problem.fitted_behaviour is None:  # One that was fitted favours the logged actions.
            doubt = doubt or support.inflated_ratios(logs)
        concerns = (*target.concerns, *([doubt] if doubt else []))
        rivals = tuple(rival - logged for rival in target.rivals)
        return Ratios(logs, rivals, concerns, target.diagnostics)
    fitted = problem.log.behaviour
    best, other = (
        guess if logged is None else np.where(np.isnan(logged), guess, logged)
        for guess in (fitted.log_propensities, fitted.rival)
    )
    logs, rival = target.logs - best, target.logs - other
    # The rival fits worse, so it may move the weight about, but not say that some is missing.
    totals = [capped_exp(each).sum() + 1e-300 for each in (logs, rival)]
    return Ratios(
        logs,
        (rival + np.log(totals[0] / totals[1]), *(each - best for each in target.rivals)),
        target.concerns,
        {**target.diagnostics, "behaviour_model": fitted.name},
    )


def _bandwidth(problem: Problem) -> Array:
    """Scott's rule on the gap between logged and target actions, in all of an episode's steps."""
    data = problem.data
    gaps = np.sqrt(np.mean((data.actions - problem.target.mode()).astype(float) ** 2, axis=0))
    dimensions = data.actions[0].size * data.n_steps / len(data)
    return np.asarray(np.maximum(0.8 * gaps, 1e-6) * len(data) ** (-1 / (4 + dimensions)))


def pessimistic_scores(problem: Problem) -> Array | None:
    """`floor + w * (return - floor)` for each episode; None without exact, independent weights.

    Whatever the log cannot show, an untried action or an unfinished episode, counts as the floor.
    """
    data, floor = problem.log.given, problem.log.returns.floor
    if not problem.log.has_propensities or data.clusters is not None:
        return None
    if not problem.target.has_density:
        return None
    ratios = problem.ratios
    if not ratios.exact or floor == -np.inf:
        return None
    totals = np.add.reduceat(ratios.logs, data.offsets[:-1])[data.finished]
    scores = np.full(len(data), floor)
    gains = np.maximum(data.returns(problem.gamma) - floor, 0)
    scores[data.finished] += np.exp(np.minimum(totals, 300)) * gains
    return scores
