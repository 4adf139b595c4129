"""Step functions for `simulate` that pick an expert for each rollout."""

from typing import NamedTuple

import numpy as np

from gym_ope.batches import Array, Batch, leaves, map_leaves, take
from gym_ope.dynamics.mixture.bound import StepWeights
from gym_ope.dynamics.mixture.experts import Experts
from gym_ope.dynamics.mixture.index import Query
from gym_ope.dynamics.mixture.search import MISSING, BatchedUCT, NewNodes, put
from gym_ope.dynamics.model import Outcome, State
from gym_ope.dynamics.simulation import Move, act
from gym_ope.nuisance.problem import Problem
from gym_ope.policies import Context

_CONFIRMATIONS = 2


class NodeState(NamedTuple):
    """A node: the fields of the mixture's state, the policy's action and memory there, and the
    reward on the way."""

    state: tuple[Batch, ...]
    actions: Array
    memory: Batch
    rewards: Array


class Greedy:
    """Takes the least transition error; among equals the least reward error, and then the first.

    `is_random` says whether the policy or an expert draws anything at random.
    """

    def __init__(self, problem: Problem, experts: Experts) -> None:
        self._problem, self._experts, self.rng = problem, experts, problem.log.rng("rollouts")
        target, rng = problem.target, problem.log.rng("two draws")
        acts_alike = np.array_equal(target.sample(rng), target.sample(rng))
        self.is_random = problem.policy.samples_only or not acts_alike or experts.is_random

    def __call__(self, move: Move) -> tuple[State, Outcome]:
        """One step of the rollouts, noting each one's expert and that expert's errors."""
        errors = self._experts.errors(Query(move.state, move.actions))
        choices = self._choose(move, errors)
        transition, reward = errors[np.arange(len(choices)), choices].T
        move.notes.update(expert=choices, transition_error=transition, reward_error=reward)
        return self._follow(move.state, move.actions, choices)

    def _choose(self, move: Move, errors: Array) -> Array:
        return np.asarray(np.lexsort((errors[:, :, 1], errors[:, :, 0]))[:, 0])

    def _follow(self, state: State, actions: Array, choices: Array) -> tuple[State, Outcome]:
        return self._experts.step(state, actions, choices, self.rng)


class SingleExpert(Greedy):
    """Always takes one expert."""

    def __init__(self, problem: Problem, experts: Experts, expert: int) -> None:
        super().__init__(problem, experts)
        self._expert = expert

    def _choose(self, move: Move, errors: Array) -> Array:
        return np.full(len(errors), self._expert)


class Planner(Greedy):
    """Searches ahead for the least bound, with each expert's errors times its penalty.

    The search has its own random draws, so a choice cannot depend on the noise or the actions
    that will follow it. A subtree is kept where the rollout then does just what it foresaw.
    Where draws are random, a step that is not the cheapest stands only if further searches agree.
    """

    def __init__(
        self, problem: Problem, experts: Experts, penalties: Array, budget: int, depth: int
    ) -> None:
        super().__init__(problem, experts)
        self._penalties, self._budget, self._depth = penalties[:, None], budget, depth
        self._weights = StepWeights(experts.constants, problem.gamma, problem.data.horizon)
        self._uct, self._search_rng = BatchedUCT(self._expand), problem.log.rng("planning")
        self._rollouts = self._choices = np.zeros(0, np.int64)

    def _choose(self, move: Move, errors: Array) -> Array:
        here = NodeState(move.state[:3], move.actions, move.memory, np.zeros(len(errors)))
        roots = NewNodes(here, self._penalised(errors), np.zeros(len(errors), bool))
        weights = self._weights.window(int(move.state.steps[0]), self._depth)
        costs = roots.errors @ weights[0]
        cheapest = costs.argmin(axis=1)
        if self._experts.has_ensemble:
            # Networks are slow, so search only where a rival beats a whole window of the cheapest.
            n_close = (costs < len(weights) * costs.min(axis=1, keepdims=True)).sum(axis=1)
            choices, contested = cheapest.copy(), np.flatnonzero(n_close > 1)
            choices[contested] = self._search_afresh(roots, contested, weights)
        else:
            choices = self._uct.search(roots, self._reusable(move), weights, self._budget)
        for _ in range(_CONFIRMATIONS if self.is_random else 0):
            costlier = np.flatnonzero(choices != cheapest)
            lucky = costlier[self._search_afresh(roots, costlier, weights) != choices[costlier]]
            choices[lucky] = cheapest[lucky]
        self._rollouts, self._choices = move.rollouts, choices
        return np.asarray(choices)

    def _follow(self, state: State, actions: Array, choices: Array) -> tuple[State, Outcome]:
        """An expert that draws nothing at random need not be asked again."""
        if self._experts.is_random or self._experts.has_ensemble:
            return super()._follow(state, actions, choices)
        nodes, states, ended = self._uct.children(np.arange(len(choices)), choices)
        foreseen = NodeState(*states)
        after = State(*foreseen.state)
        outcome = Outcome(after.observations, foreseen.rewards, ended)
        if len(unseen := np.flatnonzero(nodes == MISSING)):
            drawn = super()._follow(state.take(unseen), actions[unseen], choices[unseen])
            put((after, outcome), unseen, drawn)
        return after, outcome

    def _search_afresh(self, roots: NewNodes, rows: Array, weights: Array) -> Array:
        own, reused = NewNodes(*take(roots, rows)), np.full(len(rows), MISSING)
        return BatchedUCT(self._expand).search(own, reused, weights, self._budget)

    def _penalised(self, errors: Array) -> Array:
        # The tiny term settles ties in favour of the smaller penalty.
        return np.asarray((errors + 1e-200) * self._penalties)

    def _reusable(self, move: Move) -> Array:
        """The node of the last search that each rollout has reached, or `MISSING`."""
        if move.state.steps[0] == 0:
            return np.full(len(move.rollouts), MISSING)
        trees = np.searchsorted(self._rollouts, move.rollouts)
        nodes, foreseen, differs = self._uct.children(trees, self._choices[trees])
        for guess, real in zip(
            leaves(foreseen[:2]), leaves((move.state[:3], move.actions)), strict=True
        ):
            differs |= (guess != real).reshape(len(nodes), -1).any(axis=1)
        return np.where(differs, MISSING, nodes)

    def _expand(self, states: Batch, choices: Array) -> NewNodes:
        before, rng = NodeState(*states), self._search_rng
        state = State(*before.state)
        after, (shown, rewards, ended) = self._experts.step(state, before.actions, choices, rng)
        if ended.any():  # A policy need not be defined in a terminal state.
            shown = map_leaves(np.copy, shown)
            put(shown, ended, take(state.observations, ended))
        previous = before.actions if self._problem.policy.uses_memory else None
        context = Context(shown, after.steps, None, before.memory, previous)
        actions, memory = act(self._problem, context, rng)
        errors = self._experts.errors(Query(after._replace(observations=shown), actions))
        node = NodeState(after[:3], actions, memory, rewards)
        return NewNodes(node, self._penalised(errors), ended)
