"""Step functions for `simulate` that pick an expert for each rollout."""

from collections.abc import Callable

import numpy as np

from gym_ope.batches import Array, Batch, leaves, map_leaves, take
from gym_ope.models.dynamics import Move, Outcome, Query, act
from gym_ope.models.mixture.bound import StepWeights
from gym_ope.models.mixture.forest import Forest, Sprouts
from gym_ope.models.mixture.panel import Panel
from gym_ope.models.mixture.uct import MISSING
from gym_ope.models.problem import Problem
from gym_ope.policies import Context

# (a step of the rollouts, the experts' errors there) -> an expert for each rollout
Chooser = Callable[[Move, Array], Array]
_CONFIRMATIONS = 2


def rollouts_vary(problem: Problem, panel: Panel) -> bool:
    """Whether the policy or an expert draws anything at random."""
    target, rng = problem.target, problem.log.rng("two draws")
    acts_alike = np.array_equal(target.sample(rng), target.sample(rng))
    return problem.policy.samples_only or not acts_alike or panel.is_random


def mixed_step(panel: Panel, choose: Chooser, rng: np.random.Generator, move: Move) -> Outcome:
    """One step of the rollouts, noting each one's expert and that expert's errors."""
    errors = panel.errors(move.query)
    choices = choose(move, errors)
    transition, reward = errors[np.arange(len(choices)), choices].T
    move.notes.update(expert=choices, transition_error=transition, reward_error=reward)
    return panel.sample(move.query, choices, rng)


def choose_greedily(move: Move, errors: Array) -> Array:
    """The least transition error; among equals the least reward error, and then the first."""
    return np.asarray(np.lexsort((errors[:, :, 1], errors[:, :, 0]))[:, 0])


class Planner:
    """A `Chooser` that searches ahead for the least bound, with errors times `handicaps`.

    The search has its own random draws, so a choice cannot depend on the noise or the actions
    that will follow it. A subtree is kept where the rollout then does just what it foresaw.
    Where draws are random, a sacrifice for later gain stands only if further searches agree.
    """

    def __init__(
        self, problem: Problem, panel: Panel, handicaps: Array, budget: int, depth: int
    ) -> None:
        self._problem, self._panel, self._handicaps = problem, panel, handicaps[:, None]
        self._budget, self._depth = budget, depth
        self._weights = StepWeights(panel.constants, problem.gamma, problem.data.horizon)
        self._forest, self._rng = Forest(self._grow), problem.log.rng("planning")
        self._confirmations = _CONFIRMATIONS if rollouts_vary(problem, panel) else 0
        self._rollouts = self._choices = np.zeros(0, np.int64)

    def __call__(self, move: Move, errors: Array) -> Array:
        situations = (*move.query[:3], move.memory)
        roots = Sprouts(situations, self._costs(errors), np.zeros(len(errors), bool))
        weights = self._weights.window(int(move.query.steps[0]), self._depth)
        self._choices = self._forest.search(roots, self._inherited(move), weights, self._budget)
        self._rollouts = move.rollouts
        for _ in range(self._confirmations):
            self._confirm(roots, weights)
        return self._choices

    def _confirm(self, roots: Sprouts, weights: Array) -> None:
        """Go back to the cheapest step wherever a search with fresh draws chooses otherwise."""
        cheapest = (roots.errors @ weights[0]).argmin(axis=1)
        bold = np.flatnonzero(self._choices != cheapest)
        fresh = Sprouts(*take(tuple(roots), bold)), np.full(len(bold), MISSING)
        lucky = bold[
            Forest(self._grow).search(*fresh, weights, self._budget) != self._choices[bold]
        ]
        self._choices[lucky] = cheapest[lucky]

    def _costs(self, errors: Array) -> Array:
        # The tiny term settles ties in favour of the better record.
        return np.asarray((errors + 1e-200) * self._handicaps)

    def _inherited(self, move: Move) -> Array:
        if move.query.steps[0] == 0:
            return np.full(len(move.rollouts), MISSING)
        trees = np.searchsorted(self._rollouts, move.rollouts)
        nodes, foreseen = self._forest.foreseen(trees, self._choices[trees])
        for guess, real in zip(leaves(foreseen[:2]), leaves(move.query[:2]), strict=True):
            differs = np.abs(np.subtract(guess, real, dtype=float)) > 1e-10 * np.abs(real * 1.0)
            nodes[differs.reshape(len(nodes), -1).any(axis=1)] = MISSING
        return nodes

    def _grow(self, situations: Batch, experts: Array) -> Sprouts:
        before, actions, steps, memory = situations
        after, _, ended = self._panel.sample(Query(before, actions, steps), experts, self._rng)
        if ended.any():  # A policy need not be defined in a terminal state.
            map_leaves(lambda new, old: new.__setitem__(ended, old[ended]), after, before)
        previous = actions if self._problem.policy.uses_memory else None
        context = Context(after, steps + 1, None, memory, previous)
        actions, memory = act(self._problem, context, self._rng)
        errors = self._panel.errors(Query(after, actions, context.steps))
        return Sprouts((after, actions, context.steps, memory), self._costs(errors), ended)
