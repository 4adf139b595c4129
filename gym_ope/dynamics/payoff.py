"""What a step pays and whether it ends the episode, given where it leads."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array
from gym_ope.dynamics.model import (
    Generator,
    Member,
    Model,
    Outcome,
    State,
    advanced,
    each_member,
    take_after,
)
from gym_ope.dynamics.rewards import (
    LastRewards,
    RewardModel,
    examples_at,
    sample_rows,
    views,
    widened,
)
from gym_ope.dynamics.transitions import Transitions
from gym_ope.learners import bases
from gym_ope.learners.bases import Basis
from gym_ope.learners.cross_fitting import Examples, Inputs, Predictor
from gym_ope.learners.scikit import constant, logistic
from gym_ope.learners.selection import Candidate, Chosen, best, viewed
from gym_ope.learners.trees import Tree

_ENDING_ROWS = 2000
_MOSTLY_CHANCE = 0.9  # the share of the variance of endings that the best rule leaves


class PayoffMeans(NamedTuple):
    """Another model's chances of ending, and its mean rewards for steps that go on and that end."""

    endings: Array | None = None
    running: Array | None = None
    final: Array | None = None


LEARNED = PayoffMeans()


class Payoff:
    """Reward and termination. The horizon's last step may have rules of its own."""

    def __init__(self, transitions: Transitions) -> None:
        log = transitions.log
        self._ends, self._last_step = bool(log.data.terminated.any()), log.data.horizon - 1
        masks = [mask | ~mask.any() for mask in log.step_masks[: 2 - log.step_masks[1].all()]]
        self._rules = [
            (_fit_ending(transitions, mask), kind(transitions, mask))
            for mask, kind in zip(masks, (RewardModel, LastRewards), strict=False)
        ]

    def __call__(
        self,
        inputs: Inputs,
        after: Array,
        steps: Array,
        members: Array,
        rng: Generator,
        given: PayoffMeans = LEARNED,
    ) -> tuple[Array, Array]:
        """(N,) rewards and termination flags, for (N, D) next states."""
        wide = widened(inputs, after, 0.0)
        rewards, ended = self._draw(0, wide, members, rng, given)
        if len(self._rules) > 1 and len(last := np.flatnonzero(steps == self._last_step)):
            rewards[last], ended[last] = self._draw(1, wide.take(last), members[last], rng, LEARNED)
        return rewards, ended

    def means(self, inputs: Inputs, after: Array, members: Array) -> PayoffMeans:
        ending, rewards = self._rules[0]
        going, ended = widened(inputs, after, 0.0), widened(inputs, after, 1.0)
        paid = rewards.running(going, members)[:, 0], rewards.final(ended, members)[:, 0]
        return PayoffMeans(ending(going, members).clip(0, 1), *paid)

    def named(
        self, ending: str | None = None, running: str | None = None, final: str | None = None
    ) -> str:
        """What it is, with these models in place of its own."""
        own_ending, rewards = self._rules[0]
        running, final = running or rewards.running.name, final or rewards.final.name
        at_the_end = f", and at an ending {final}" * (running != final and self._ends)
        return f"reward: {running}{at_the_end}; termination: {ending or own_ending.name}"

    def _draw(
        self, kind: int, wide: Inputs, members: Array, rng: Generator, given: PayoffMeans
    ) -> tuple[Array, Array]:
        ending, rewards = self._rules[kind]
        chances = ending(wide, members) if given.endings is None else given.endings
        ended = chances.clip(0, 1) if rng is None else rng.random(len(chances)) < chances
        return rewards(wide, ended, members, rng, given[1:])[:, 0], ended


class WithPayoff(Model):
    """Another model's next states, with the termination learned from the `transitions`.

    So is the reward, unless it `keeps_rewards`.
    """

    def __init__(self, model: Model, transitions: Transitions, keeps_rewards: bool = False) -> None:
        take_after(self, model)
        self._model, self._keeps_rewards = model, keeps_rewards
        self._encoder, self.payoff = transitions.encoder, transitions.shared(Payoff)

    def step(
        self, state: State, actions: Array, rng: Generator, member: Member = 0
    ) -> tuple[State, Outcome]:
        observations, own, _ = self._model.step(state, actions, rng, member)[1]
        inputs, after = (
            self._encoder(state, actions),
            self._encoder.coordinates.encode(observations),
        )
        rewards, ended = self.payoff(inputs, after, state.steps, each_member(state, member), rng)
        return advanced(
            state, Outcome(observations, own if self._keeps_rewards else rewards, ended)
        )


def _fit_ending(transitions: Transitions, train_mask: Array) -> Chosen:
    """The chance of termination, from rows that favour endings and the steps just before them."""
    data = transitions.log.data
    ended = data.terminated
    close_calls = np.roll(ended, -1) | np.roll(ended, -2) | np.roll(ended, -3)
    rows, weights = sample_rows(transitions, train_mask, [ended, close_calls], _ENDING_ROWS)
    examples = examples_at(transitions, rows, weights, ended)
    most = 2 * weights.max() / weights.mean()

    def total(errors: Array) -> float:
        """An episode ends once, so one that lingers near an ending cannot outvote the rest."""
        return float(np.bincount(data.episodes[rows], errors).clip(max=most).sum())

    def deviance(errors: Array) -> float:
        return float(-weights @ np.log1p(-np.sqrt(errors / examples.weights).clip(max=1 - 1e-6)))

    by_name = views(transitions)
    chosen = best(examples, _ending_families(examples, by_name), 0.04, total)[0]
    share = np.average(ended[rows], weights=weights)
    if chosen.loss <= _MOSTLY_CHANCE * share * (1 - share):
        return chosen
    # Squared errors hardly tell one small chance from another, and the likelihood does.
    return best(examples, _hazard_families(chosen, by_name), 0.0, deviance)[0]


def _hazard_families(rival: Chosen, by_name: dict[str, Array]) -> Iterator[Candidate]:
    view, columns = next(iter(by_name.items()))
    yield Candidate("a constant", columns[:0], constant)
    for penalty in (0.3, 3.0, 30.0):
        learner = partial(_logistic_ending, bases.linear, penalty)
        yield Candidate(f"logistic in {view}", columns, learner)
    yield Candidate(rival.name, rival.columns, lambda _: rival.predictor)


def _ending_families(examples: Examples, by_name: dict[str, Array]) -> Iterator[Candidate]:
    yield Candidate("a constant", np.zeros(0, int), constant)
    for view, columns in by_name.items():
        yield Candidate(f"thresholds on {view}", columns, partial(Tree, max_leaf_nodes=32))
    view, columns = next(iter(by_name.items()))
    yield Candidate(f"logistic in {view}", columns, partial(_logistic_ending, bases.linear, 1.0))
    yield Candidate(f"a plane in {view}", columns, partial(_logistic_ending, bases.linear, 1e-4))
    if bases.count_terms(viewed(examples, columns), 2) < 100:
        curved = partial(_logistic_ending, partial(bases.polynomial, degree=2), 1e-4)
        yield Candidate(f"a curved boundary in {view}", columns, curved)
    view, columns = list(by_name.items())[-1]
    smooth = partial(Tree, max_leaf_nodes=8, min_samples_leaf=30)
    yield Candidate(f"a tree on {view}", columns, smooth)


def _logistic_ending(
    basis: Callable[[Examples], Basis], penalty: float, examples: Examples
) -> Predictor:
    return logistic(examples, basis(examples), penalty)
