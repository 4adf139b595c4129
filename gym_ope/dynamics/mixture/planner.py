"""Step functions for `simulate` that pick an expert for each rollout."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, leaves, map_leaves, take
from gym_ope.dynamics import Move, Outcome, Query, act
from gym_ope.dynamics.mixture.bound import StepWeights
from gym_ope.dynamics.mixture.forest import Forest, Sprouts, put
from gym_ope.dynamics.mixture.panel import Panel
from gym_ope.dynamics.mixture.uct import MISSING
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Context

_CONFIRMATIONS = 2


class Situation(NamedTuple):
    """A node: its state, action and step, the policy's memory, and the reward on the way there."""

    observations: Batch
    actions: Array
    steps: Array
    memory: Batch
    rewards: Array


class Greedy:
    """Takes the least transition error; among equals the least reward error, and then the first.

    `is_random` says whether the policy or an expert draws anything at random.
    """

    def __init__(self, problem: Problem, panel: Panel) -> None:
        self._problem, self._panel, self.rng = problem, panel, problem.log.rng("rollouts")
        target, rng = problem.target, problem.log.rng("two draws")
        acts_alike = np.array_equal(target.sample(rng), target.sample(rng))
        self.is_random = problem.policy.samples_only or not acts_alike or panel.is_random

    def __call__(self, move: Move) -> Outcome:
        """One step of the rollouts, noting each one's expert and that expert's errors."""
        errors = self._panel.errors(move.query)
        choices = self._choose(move, errors)
        transition, reward = errors[np.arange(len(choices)), choices].T
        move.notes.update(expert=choices, transition_error=transition, reward_error=reward)
        return self._follow(move.query, choices)

    def _choose(self, move: Move, errors: Array) -> Array:
        return np.asarray(np.lexsort((errors[:, :, 1], errors[:, :, 0]))[:, 0])

    def _follow(self, query: Query, choices: Array) -> Outcome:
        return self._panel.sample(query, choices, self.rng)


class Loyal(Greedy):
    """Always takes one expert."""

    def __init__(self, problem: Problem, panel: Panel, expert: int) -> None:
        super().__init__(problem, panel)
        self._expert = expert

    def _choose(self, move: Move, errors: Array) -> Array:
        return np.full(len(errors), self._expert)


class Planner(Greedy):
    """Searches ahead for the least bound, with each expert's errors times its handicap.

    The search has its own random draws, so a choice cannot depend on the noise or the actions
    that will follow it. A subtree is kept where the rollout then does just what it foresaw.
    Where draws are random, a sacrifice for later gain stands only if further searches agree.
    """

    def __init__(
        self, problem: Problem, panel: Panel, handicaps: Array, budget: int, depth: int
    ) -> None:
        super().__init__(problem, panel)
        self._handicaps, self._budget, self._depth = handicaps[:, None], budget, depth
        self._weights = StepWeights(panel.constants, problem.gamma, problem.data.horizon)
        self._forest, self._search_rng = Forest(self._grow), problem.log.rng("planning")
        self._rollouts = self._choices = np.zeros(0, np.int64)

    def _choose(self, move: Move, errors: Array) -> Array:
        here = Situation(*move.query[:3], move.memory, np.zeros(len(errors)))
        roots = Sprouts(tuple(here), self._costs(errors), np.zeros(len(errors), bool))
        weights = self._weights.window(int(here.steps[0]), self._depth)
        if self._panel.is_slow:
            return self._where_contested(roots, weights)
        self._choices = self._forest.search(roots, self._inherited(move), weights, self._budget)
        self._rollouts = move.rollouts
        for _ in range(_CONFIRMATIONS if self.is_random else 0):
            self._confirm(roots, weights)
        return self._choices

    def _follow(self, query: Query, choices: Array) -> Outcome:
        """An expert that draws nothing at random need not be asked again."""
        if self._panel.is_random or self._panel.is_slow:
            return super()._follow(query, choices)
        nodes, stored = self._forest.foreseen(np.arange(len(choices)), choices)
        foreseen, unseen = Situation(*stored), np.flatnonzero(nodes == MISSING)
        outcome = foreseen.observations, foreseen.rewards, self._forest.ended(nodes)
        if len(unseen):
            put(outcome, unseen, tuple(super()._follow(query.take(unseen), choices[unseen])))
        return Outcome(*outcome)

    def _where_contested(self, roots: Sprouts, weights: Array) -> Array:
        """Search only where another expert costs less than a whole window of the cheapest."""
        costs = roots.errors @ weights[0]
        self._choices = np.asarray(costs.argmin(axis=1))
        rivals = (costs < len(weights) * costs.min(axis=1, keepdims=True)).sum(axis=1)
        if len(rows := np.flatnonzero(rivals > 1)):
            self._choices[rows] = self._afresh(roots, rows, weights)
            for _ in range(_CONFIRMATIONS if self.is_random else 0):
                self._confirm(roots, weights)
        return self._choices

    def _afresh(self, roots: Sprouts, rows: Array, weights: Array) -> Array:
        own = Sprouts(*take(tuple(roots), rows))
        return Forest(self._grow).search(own, np.full(len(rows), MISSING), weights, self._budget)

    def _confirm(self, roots: Sprouts, weights: Array) -> None:
        """Go back to the cheapest step wherever a search with fresh draws chooses otherwise."""
        cheapest = (roots.errors @ weights[0]).argmin(axis=1)
        bold = np.flatnonzero(self._choices != cheapest)
        lucky = bold[self._afresh(roots, bold, weights) != self._choices[bold]]
        self._choices[lucky] = cheapest[lucky]

    def _costs(self, errors: Array) -> Array:
        # The tiny term settles ties in favour of the better record.
        return np.asarray((errors + 1e-200) * self._handicaps)

    def _inherited(self, move: Move) -> Array:
        if move.query.steps[0] == 0:
            return np.full(len(move.rollouts), MISSING)
        trees = np.searchsorted(self._rollouts, move.rollouts)
        nodes, foreseen = self._forest.foreseen(trees, self._choices[trees])
        differs = self._forest.ended(nodes)
        for guess, real in zip(leaves(foreseen[:2]), leaves(move.query[:2]), strict=True):
            differs |= (guess != real).reshape(len(nodes), -1).any(axis=1)
        return np.where(differs, MISSING, nodes)

    def _grow(self, situations: Batch, experts: Array) -> Sprouts:
        before, rng = Situation(*situations), self._search_rng
        after, rewards, ended = self._panel.sample(Query(*before[:3]), experts, rng)
        shown = after
        if ended.any():  # A policy need not be defined in a terminal state.
            shown = map_leaves(np.copy, after)
            put(shown, ended, take(before.observations, ended))
        previous = before.actions if self._problem.policy.uses_memory else None
        context = Context(shown, before.steps + 1, None, before.memory, previous)
        actions, memory = act(self._problem, context, rng)
        errors = self._panel.errors(Query(shown, actions, context.steps))
        situation = Situation(after, actions, context.steps, memory, rewards)
        return Sprouts(tuple(situation), self._costs(errors), ended)
